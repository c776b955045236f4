"""Reading in Grain's worker processes.

Grain starts each worker and carries its results back. Grain's workers can only read forward, so a
separate socket tells each worker what to read next. One set of workers can then serve every seek,
epoch and chain.
"""
