"""One call of `hl.prepare`: finish the folder if need be, check it, and open it."""

import concurrent.futures
import contextlib
import warnings
from concurrent.futures import Executor, Future
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._core import internals
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._prepare import identity
from hybrid_loader._prepare.calls import Function
from hybrid_loader._prepare.checks import Checker
from hybrid_loader._prepare.layout import CHECK, MANIFEST, OWN_FOLDER, PART, PLAN, Layout, unit_name
from hybrid_loader._prepare.manifest import summaries, write_manifest
from hybrid_loader._prepare.progress import showing_progress
from hybrid_loader._prepare.reading import Supplier
from hybrid_loader._prepare.source import Prepared
from hybrid_loader._prepare.units import unit_edges
from hybrid_loader._prepare.work import UnitSettings, do_unit, start_unit
from hybrid_loader._prepare.workers import LocalWorkers, Sent
from hybrid_loader._sources.source import Source
from hybrid_loader._storage.shared_work import share_work

_MOST_IN_FLIGHT = 1024
"""The most units at a time for an executor that does not tell its size, such as a cluster's."""
_UNITS_CHECKED = 64
_SECONDS_AFTER_ERROR, _SECONDS_AFTER_CTRL_C = 30, 1
"""How long a call that fails waits for the units that it is writing. The storage may be stalled."""


class Run:
    """`skips` is true for `on_error="skip"`."""

    def __init__(self, layout: Layout, source: Source, function: Function, skips: bool) -> None:
        self._layout, self._function, self._skips = layout, function, skips
        self._checker = Checker(layout, source, function)

    def result(self, num_workers: int, executor: Executor | None) -> Prepared:
        layout = self._layout
        if (manifest := layout.read(layout.own, MANIFEST)) is None:
            try:
                pool = LocalWorkers(num_workers) if num_workers else None
                with pool or contextlib.nullcontext():
                    self._finish(pool or executor)
            except BrokenProcessPool as error:
                raise RuntimeError(
                    "a worker process of hl.prepare died, perhaps for lack of memory. The finished "
                    "work is kept, so call it again, with fewer workers if memory is short."
                ) from error
            manifest = layout.require(layout.own, MANIFEST)
        self._checker.check_call(manifest["call"])
        self._checker.check_samples(layout.require(layout.own, CHECK)["samples"])
        if manifest["skipped"]:
            self._refuse_skipped(manifest)
            warnings.warn(
                f"hl.prepare skipped {len(manifest['skipped']):,} records, which `.skipped` lists. "
                f"For example, {manifest['error']}",
                stacklevel=3,
            )
        return Prepared(layout, manifest)

    def _finish(self, executor: Executor | None) -> None:
        layout = self._layout
        # The listing comes first, since another process may write the plan and a part meanwhile.
        names = layout.root.names()
        plan = layout.read(layout.own, PLAN)
        layout.refuse_foreign(
            x for x in names if x != OWN_FOLDER and not (plan and PART.fullmatch(x))
        )
        size = executor and internals.executor_size(executor)
        # With no executor, one unit is being written while the next is computed.
        in_flight = 2 if executor is None else size + 1 if size else _MOST_IN_FLIGHT
        # If no unit is stored yet, make a new plan, so that the user may have corrected `fn`.
        done = [x for x in layout.units.names() if x.endswith(".json")] if plan else []
        if plan and done:
            self._checker.check_call(plan["call"])
            self._check_units(plan, done)
            self._index(executor, in_flight)
        else:
            self._checker.keep_indexes_in_folder()
            self._index(executor, in_flight)
            plan = self._write_plan()
        # Another process may have done some units with a function that differs on later records.
        if theirs := sorted(self._do_units(plan, executor, in_flight).difference(done)):
            self._check_units(plan, theirs)
        share_work(layout.own, [MANIFEST], lambda _: write_manifest(layout, plan))

    def _index(self, executor: Executor | None, in_flight: int) -> None:
        if isinstance(source := self._checker.source, IndexedFiles):
            with showing_progress(len(source.files), "indexed files") as show:
                source.build_indexes(executor, in_flight, show)

    def _write_plan(self) -> dict[str, Any]:
        source = self._checker.source
        if not len(source):
            raise ValueError("the source of hl.prepare is empty.")
        call, edges = self._checker.describe_call(), unit_edges(source, self._function.batched)
        first, form = self._checker.first_sample()
        digest = fingerprint_of([call["source"], call["batched"], first["outcome"], edges])
        plan = {"digest": digest, "call": call, "edges": edges, "first": first, "form": form}
        self._layout.write(self._layout.own, PLAN, plan)
        return plan

    def _check_units(self, plan: dict[str, Any], done: list[str]) -> None:
        """Checks the function against units that other calls have done.

        Each unit's own samples are checked, since the units may come from different functions.
        """
        self._checker.check_samples([plan["first"]])
        for summary in summaries(self._layout, plan, done[:: -(-len(done) // _UNITS_CHECKED)]):
            self._refuse_skipped(summary)
            self._checker.check_samples(sorted(summary["samples"], key=lambda x: x["indices"]))

    def _do_units(
        self, plan: dict[str, Any], executor: Executor | None, in_flight: int
    ) -> set[str]:
        """Returns once all units are done, with the names of those that other calls did."""
        source, edges = self._checker.source, plan["edges"]
        numbers = {unit_name(number): number for number in range(len(edges) - 1)}
        stores_inputs = identity.is_known_by_digest(source)
        planned = plan["digest"], plan["form"], len(numbers)
        settings = UnitSettings(self._layout, self._function, self._skips, stores_inputs, *planned)
        sent = Sent(settings, "fn")
        supplier = Supplier(source) if executor else None
        theirs = set(numbers)
        writing: list[Future[None]] = []

        def start(name: str) -> Future[None]:
            theirs.discard(name)
            number = numbers[name]
            indices = range(*edges[number : number + 2])
            if executor and supplier:
                return executor.submit(do_unit, sent, supplier.inputs_for(indices), number, indices)
            writing[:] = [x for x in writing if not x.done()]
            writing.append(start_unit(settings, self._checker.inputs, number, indices))
            return writing[-1]

        options: dict[str, Any] = {"in_flight": in_flight, "one_by_one": executor is None}
        try:
            with showing_progress(len(numbers), "units") as show:
                share_work(self._layout.units, list(numbers), start, progress=show, **options)
        except BaseException as error:  # Keep the work that is almost stored.
            is_error = isinstance(error, Exception)
            seconds = _SECONDS_AFTER_ERROR if is_error else _SECONDS_AFTER_CTRL_C
            concurrent.futures.wait(writing, seconds)
            raise
        return theirs

    def _refuse_skipped(self, stored: dict[str, Any]) -> None:
        if stored["skipped"] and not self._skips:
            raise ValueError(
                f'{self._layout.root.path} was prepared with on_error="skip", and lacks some '
                f'records: {stored["error"]}. Pass on_error="skip" again, use another folder, or '
                "delete this one."
            )
