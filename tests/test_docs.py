import dataclasses
import doctest
import importlib
import inspect
import re

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests.forks import ForkedScript
from tests.helpers import ROOT, finish, start_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
API_PAGE = (ROOT / "docs" / "api.md").read_text()
PUBLIC = {f"hl.{name}": getattr(hl, name) for name in hl.__all__ if name != "datasets"} | {
    f"hl.datasets.{name}": getattr(hl.datasets, name) for name in hl.datasets.__all__
}
CLASSES = {"loader": hl.Loader, "Source": hl.Source, "ChunkedSource": hl.ChunkedSource}
MEMBERS = {
    f"{prefix}.{name}": value
    for prefix, owner in CLASSES.items()
    for name, value in vars(owner).items()
    if not name.startswith("_") and not hasattr(owner.__base__, name)
}
ATTRIBUTES = {
    "hl.State": ["step"],
    "hl.Stats": [field.name for field in dataclasses.fields(hl.Stats)],
    "hl.RecordError": ["index", "file"],
    "hl.StorageError": [],
    "hl.Source": [],
    "hl.ChunkedSource": [],
}
"""The classes that users do not call. Their entries explain attributes, not arguments."""


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, snippets in SNIPPETS.items() if snippets])
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(SNIPPETS[page]))
    if page == "README.md":  # One page runs exactly as it does for users.
        finish(start_python("page.py", cwd=tmp_path, devices=4, optimize=True))
    else:
        finish(ForkedScript(tmp_path / "page.py", cwd=tmp_path, devices=4), seconds=280)


def test_the_examples_in_docstrings_hold():
    modules = {importlib.import_module(x.__module__) for x in PUBLIC.values() if callable(x)}
    results = [doctest.testmod(module, extraglobs={"jax": jax, "np": np}) for module in modules]
    assert sum(result.attempted for result in results) >= 5
    assert not any(result.failed for result in results)


def test_every_public_name_has_a_docstring():
    for name, value in (PUBLIC | MEMBERS).items():
        # A dataclass without one gets its signature.
        assert value.__doc__ and not value.__doc__.startswith(f"{name.split('.')[-1]}("), name


def test_the_api_page_has_an_entry_for_each_public_name_with_its_arguments():
    faults = api_page_faults(API_PAGE)
    assert not faults, "In docs/api.md:\n" + "\n".join(faults)


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("### `hl.subset`", "### Subsets", "Add the heading ### `hl.subset`"),
        ("### `hl.subset`", "### `hl.part`", "Remove the entry of hl.part"),
        ("hl.subset(source, which)", "hl.subset(source)", "with hl.subset(source, which)"),
        ("sizes, *, seed=0)", "sizes, *, seed=1)", "with hl.split(source, sizes, *, seed=0)"),
        ("- `which` is", "It is", "Under hl.subset, add a line that starts with - `which`"),
        ("- `which` is", "- `rows` is", "Under hl.subset, remove the line about `rows`"),
        ("- `advice` says", "It says", "Under hl.Stats, add a line that starts with - `advice`"),
    ],
)
def test_a_mistake_in_the_api_page_is_found(old, new, advice):
    assert any(advice in fault for fault in api_page_faults(API_PAGE.replace(old, new)))


def api_page_faults(page):
    """What to change in the page, so that it agrees with the code."""
    entries = dict(re.findall(r"^### `([\w.]+)`\n(.*?)(?=^#|\Z)", page, re.M | re.S))
    public = PUBLIC | MEMBERS | {"ChunkedSource.chunk_sizes": None}
    faults = [f"Remove the entry of {name}." for name in entries if name not in public]
    for name, value in public.items():
        if name not in entries:
            faults.append(f"Add the heading ### `{name}`, with an entry like its neighbours.")
        entry, signature = entries.get(name, ""), signature_of(name, value)
        if signature is not None and signature != shown_signature(name, entry):
            faults.append(f"Under {name}, start a ```text block with {name}{signature}")
        wanted = list(signature.parameters) if signature else ATTRIBUTES.get(name, [])
        explained = re.findall(r"^- `(\w+)` \w", entry, re.M)
        for word in wanted:
            if word not in explained:
                faults.append(f"Under {name}, add a line that starts with - `{word}` is ...")
        for word in explained:
            if word not in wanted:
                faults.append(f"Under {name}, remove the line about `{word}`.")
    return faults


def signature_of(name, value):
    """Without annotations or `self`. None for what users do not call."""
    if name in ATTRIBUTES or not callable(value):
        return None
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature(
        [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    )


def shown_signature(name, entry):
    found = re.search(rf"```text\n{re.escape(name)}\((.*?)\)\n```", entry, re.S)
    return found and inspect.signature(eval(f"(lambda {found[1]}: None)"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
