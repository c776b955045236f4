"""The limits that the manual states."""

MAX_RECORDS = 2**48
MAX_STEPS = 2**31 - 1
MAX_NARROW_RECORDS = 2**31 - 1
"""The most records for which all the arithmetic of an order fits 32-bit words."""
MAX_ORIGINS = 4096
"""The most origins (passes and restored checkpoints) that states can have for one stream."""
SEARCH_LIMIT = 100_000
"""How many consecutive records may fail or be filtered out before the loader gives up."""
CHUNK_LIMIT = 4 * 2**30
"""The most bytes of one decoded chunk."""
RECORD_LIMIT = 2**30
"""The most bytes of one record in a file."""
BLOCK_LIMIT = 4 * 2**30
"""The most bytes in a block."""


def step_limit_error(step: int) -> OverflowError:
    """The error for a step that the counter cannot hold."""
    return OverflowError(
        f"step {step} is outside the limit of 2^31 - 1 steps. Start again from step 0 "
        "with a new seed, or use a larger batch_size."
    )
