"""The device layer: the state, its cache, the refill callback, sharding and compiled loops.

It reaches the engine only through a `host_supply.Fetch` function.
"""
