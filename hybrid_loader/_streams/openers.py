"""How each kind of stream starts a pass, or continues from a saved state."""

import abc
import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grain
import numpy as np


class Opener(abc.ABC):
    """Makes the iterators of a stream, and gets their states."""

    repeats: bool
    """True if every pass is the same, and any state restores exactly."""

    @abc.abstractmethod
    def open(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        """An iterator for pass `epoch`. If `state` is given, it continues from `position`."""

    @abc.abstractmethod
    def state(self, iterator: Any) -> Any:
        """A copy of the state of the iterator that was opened last, or None if it has none."""

    def close(self, iterator: Any, has_ended: bool) -> None:
        if hasattr(iterator, "close"):
            iterator.close()


class GrainOpener(Opener):
    repeats = True

    def __init__(self, dataset: grain.IterDataset[Any]) -> None:
        self._dataset = dataset

    def open(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        iterator = iter(self._dataset)
        # Restore even at position 0: a dataset may reshuffle in each `iter`, but all steps must
        # come from one order.
        with np.printoptions(threshold=sys.maxsize):
            if state is not None and (position or repr(iterator.get_state()) != repr(state)):
                iterator.set_state(copy.deepcopy(state))
        return iterator

    def state(self, iterator: Any) -> Any:
        return copy.deepcopy(iterator.get_state())


class IterableOpener(Opener):
    """An object that can be iterated again, or a function that gives an iterable."""

    repeats = False

    def __init__(self, source: Any, start: Callable[[Any], Iterator[Any]] = iter) -> None:
        self._given = self._source = source
        self._start = start
        self._has_state = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        # A Hugging Face stream applies a loaded state to all later passes, so each gets a copy.
        self._is_copied = isinstance(
            source, getattr(sys.modules.get("datasets"), "IterableDataset", ())
        )
        self._first_state = None if self._is_copied else self.state(None)
        self._is_midway = False
        """True if the latest pass has begun and has not reached its end."""
        self._after_load: str | None = None
        """The source's state one record after the most recent `load_state_dict`."""

    def open(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        iterator = self._begin(epoch, state if position else None)
        if self._first_state is not None and (position or self._after_load):
            return self._watch(iterator, epoch, is_loaded=bool(position))
        return iterator

    def _begin(self, epoch: int, state: Any) -> Iterator[Any]:
        self._source = source = _shallow_copy(self._given) if self._is_copied else self._given
        # Rewind the source, or it might continue from where the last pass stopped.
        if self._is_midway and self._first_state is not None:
            source.load_state_dict(copy.deepcopy(self._first_state))
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        if state is not None:
            source.load_state_dict(copy.deepcopy(state))
        self._is_midway = True
        return self._start(source if isinstance(source, Iterable) else _call(source))

    def _watch(self, iterator: Iterator[Any], epoch: int, is_loaded: bool) -> Iterator[Any]:
        """Restarts a new pass if it begins at a state that was loaded for an earlier pass.

        This happens with a wrapper around a Hugging Face stream. Resetting every source instead
        would break the sources that count their own passes.
        """
        head = list(itertools.islice(iterator, 1))
        state = repr(self.state(iterator))
        if is_loaded:
            self._after_load = state
        elif state == self._after_load:
            self.close(iterator, has_ended=False)
            head, iterator, self._after_load = [], self._begin(epoch, None), None
        yield from head
        yield from iterator

    def state(self, iterator: Any) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._has_state else None

    def close(self, iterator: Any, has_ended: bool) -> None:
        self._is_midway = not has_ended
        # Do not close a source that is its own iterator, such as a file. The user owns it.
        if iterator is not self._source:
            super().close(iterator, has_ended)


def _call(function: Callable[[], Any]) -> Any:
    given = function()
    if not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
        raise TypeError(
            f"the source is a function, which returned a {type(given).__name__}. It must yield "
            "records, or return an iterable of them."
        )
    return given


def _shallow_copy(source: Any) -> Any:
    """A shallow copy. With `copy.copy`, a Hugging Face stream would share its `__dict__`."""
    copied = object.__new__(type(source))
    vars(copied).update(vars(source))
    return copied
