"""The kinds of stream, and how each starts a pass or goes on from a state."""

import abc
import copy
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import grain
import numpy as np


class Opener(abc.ABC):
    repeats: bool
    """True if every pass is the same, and any state restores exactly."""

    @abc.abstractmethod
    def open(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        """An iterator for a pass, at the position where it had this state, if one is given."""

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
        # A dataset may shuffle anew in each `iter`, but all steps must be of one order.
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
        # Hugging Face's keeps a state that was loaded for every later pass, so it gets copies.
        self._is_copied = isinstance(
            source, getattr(sys.modules.get("datasets"), "IterableDataset", ())
        )
        self._first_state = None if self._is_copied else self.state(None)
        self._is_midway = False
        self._after_load: str | None = None
        """Its state one record after the last one that was loaded."""

    def open(self, epoch: int, position: int, state: Any) -> Iterator[Any]:
        iterator = self._begin(epoch, state if position else None)
        if self._first_state is not None and (position or self._after_load):
            return self._watch(iterator, epoch, is_loaded=bool(position))
        return iterator

    def _begin(self, epoch: int, state: Any) -> Iterator[Any]:
        self._source = source = _shallow_copy(self._given) if self._is_copied else self._given
        if self._is_midway and self._first_state is not None:  # It might go on from there.
            source.load_state_dict(copy.deepcopy(self._first_state))
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        if state is not None:
            source.load_state_dict(copy.deepcopy(state))
        self._is_midway = True
        return self._start(source if isinstance(source, Iterable) else _call(source))

    def _watch(self, iterator: Iterator[Any], epoch: int, is_loaded: bool) -> Iterator[Any]:
        """Starts over if a new pass begins at a state that was loaded for an earlier one.

        A wrapper around Hugging Face's does. To reset every source instead would hold back
        those that count their own passes.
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
        # An object that is its own iterator, such as a file, is not ours to close.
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
    """`copy.copy` of a Hugging Face stream has the very same `__dict__` as the original."""
    copied = object.__new__(type(source))
    vars(copied).update(vars(source))
    return copied
