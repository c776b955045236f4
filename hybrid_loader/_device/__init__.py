"""The device layer: state, cache, the refill callback, sharding and compiled loops.

It sees the host only through `cache.Fetch`.
"""
