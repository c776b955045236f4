"""Reading in Grain's worker processes.

Grain starts each worker and carries its parts back. Its workers only read forward, so
a socket beside them says which block to read next: that is how one set of workers
serves every seek, epoch and chain.
"""
