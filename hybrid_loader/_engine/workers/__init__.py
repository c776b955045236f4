"""Reading in Grain's worker processes.

Grain starts each worker and carries its results back. Its workers only read forward, so
a socket beside them says what to read next: that is how one set of workers serves every
seek, epoch and chain.
"""
