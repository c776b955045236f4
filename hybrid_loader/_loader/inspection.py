"""What a loader needs to know of a source and all that it wraps, asked once."""

from typing import Any


def is_endless(source: Any) -> bool:
    return source.num_records is None


def is_in_memory(source: Any) -> bool:
    """True if a read neither waits on a file nor runs the user's code."""
    return source.in_memory


def needs_whole_batches(source: Any) -> bool:
    """True if each call of `read` should get the indices of exactly one batch."""
    return source.reads_batches


def may_filter(source: Any) -> bool:
    return source.filters


def decodes_chunks(source: Any) -> bool:
    """True if to read one record costs as much as to read its whole chunk."""
    return source.decodes_chunks


def describe(source: Any) -> dict[str, str]:
    """The digests of its subsets and packings, for a checkpoint."""
    return source.describe()
