"""Opening the tables whose rows are converted only as they are read."""

from typing import Any

from hybrid_loader._formats import hugging_face
from hybrid_loader._schema.tables import is_arrow_table
from hybrid_loader._sources.source import Source


def open_arrow(value: Any) -> Source | None:
    """A source for an Arrow table, or for a Hugging Face dataset that only reads one. Else None."""
    # These modules import pyarrow, which is slow, and which the user has imported by then.
    if is_arrow_table(value):
        from hybrid_loader._formats.arrow_tables import ArrowTable

        return ArrowTable(value)
    if type(value) is hugging_face.dataset_class():
        from hybrid_loader._formats.arrow_datasets import ArrowDataset, only_reads_its_table

        return ArrowDataset(value) if only_reads_its_table(value) else None
    return None
