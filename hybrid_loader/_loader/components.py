"""What a loader and its iterators work with."""

import dataclasses
from collections.abc import Callable
from typing import Any

from hybrid_loader._device import agreement
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.placement import Placement
from hybrid_loader._engine.reading.indexed import IndexedReader
from hybrid_loader._engine.server import BlockServer, closed_error
from hybrid_loader._loader.checkpoint import Checkpoints
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._schema.loose import NEEDS_ONE_FORM
from hybrid_loader._schema.schema import Schema
from hybrid_loader._streams.stream import Stream


def check_one_form(formless: str | None) -> None:
    if formless:
        raise ValueError(f"collate gives batches with no one form: {formless} {NEEDS_ONE_FORM}")


@dataclasses.dataclass(eq=False)
class Components:
    options: Options
    order: Order
    schema: Schema
    server: BlockServer | None
    """None if the data is resident."""
    indexed: Callable[[], IndexedReader] | None
    """Gives a reader for this process. None for a stream."""
    compiled: Compiled
    checkpoints: Checkpoints
    has_holes: bool
    """Rows other than those after an epoch's last record are known to get masked."""
    stream: Stream | None
    formless: str | None
    """See `Schemas.formless`."""
    _closed: bool = False

    @property
    def placement(self) -> Placement:
        return self.compiled.placement

    @property
    def on_device(self) -> bool:
        """True if the iterators give `jax.Array`s."""
        return bool(not self.server or self.options.device or self.options.sharding is not None)

    def agree_on_position(self, seed: Any, step: Any) -> None:
        """Raises in every process if they are about to take different batches."""
        agreement.require_agreement(self.options.sharding, {"seed": seed, "step": step})

    def check_for_device(self) -> None:
        check_one_form(self.formless)
        self.schema.refuse_host_only("the in-jit view")

    def check_open(self) -> None:
        if self.server:
            self.server.check_open()
        elif self._closed:
            raise closed_error()

    def close(self) -> None:
        self._closed = True
        self.compiled.transfer.close()
        if self.server:
            self.server.close()
