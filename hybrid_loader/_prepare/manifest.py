"""Joining the summaries of the units into the manifest, which marks a folder as finished."""

from collections.abc import Iterator, Sequence
from typing import Any

from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._prepare import forms
from hybrid_loader._prepare.layout import CHECK, MANIFEST, PART, Layout, unit_name
from hybrid_loader._prepare.samples import SampleMerger
from hybrid_loader._storage.threads import at_once

_AT_ONCE = 32


def summaries(layout: Layout, plan: dict[str, Any], names: Sequence[str]) -> Iterator[Any]:
    """The summaries of these units, a few at a time, since each holds some input records."""
    for start in range(0, len(names), _AT_ONCE):
        some = names[start : start + _AT_ONCE]
        for summary in at_once(
            lambda x: layout.require(layout.units, x), some, layout.root.is_remote
        ):
            if summary["plan"] != plan["digest"]:
                raise layout.refusal("holds the work of a call with another source or function")
            yield summary


def write_manifest(layout: Layout, plan: dict[str, Any]) -> None:
    edges, form, error = plan["edges"], forms.UNKNOWN, None
    names = list(map(unit_name, range(len(edges) - 1)))
    parts, skipped, merger = [], [], SampleMerger(len(names))
    for unit, summary in enumerate(summaries(layout, plan, names)):
        try:
            form = forms.merged(form, summary["form"])
        except MismatchError as mismatch:
            raise ValueError(
                f"a result of the records {edges[unit]} to {edges[unit + 1] - 1} cannot be stored "
                f"with those before: {mismatch}"
            ) from None
        parts += summary["parts"]
        skipped += summary["skipped"]
        error = error or summary["error"]
        merger.add(summary["samples"])
    if not parts:
        why = f"It skipped {len(skipped):,} of them: {error}" if skipped else "It dropped them all"
        raise layout.refusal(f"has nothing to hold, since fn gave no result for any record. {why}")
    # A killed run with another function may have left parts that no unit lists.
    wanted = {part["name"] for part in parts}
    left = [x for x in layout.root.names() if PART.fullmatch(x) and x not in wanted]
    at_once(layout.root.delete, left, layout.root.is_remote)
    layout.write(layout.own, CHECK, {"samples": [plan["first"], *merger.samples()]})
    manifest = {
        "call": plan["call"],
        "fingerprint": fingerprint_of([part["name"] for part in parts]),
        "form": form,
        "skipped": skipped,
        "error": error,
        "parts": parts,
    }
    layout.write(layout.own, MANIFEST, manifest)
