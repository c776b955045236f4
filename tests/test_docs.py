import doctest
import importlib
import inspect
import re

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests.helpers import ROOT, finish, start_python

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}
MEMBERS = {name: x for name, x in vars(hl.Loader).items() if not name.startswith("_")}
PUBLIC = {name: getattr(hl, name) for name in hl.__all__} | {"mnist": hl.datasets.mnist}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, snippets in SNIPPETS.items() if snippets])
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(SNIPPETS[page]))
    finish(start_python("page.py", cwd=tmp_path, devices=4))


def test_the_examples_in_docstrings_hold():
    modules = {importlib.import_module(x.__module__) for x in PUBLIC.values() if callable(x)}
    results = [doctest.testmod(module, extraglobs={"jax": jax, "np": np}) for module in modules]
    assert sum(result.attempted for result in results) >= 5
    assert not any(result.failed for result in results)


def test_every_public_name_has_a_docstring_and_is_in_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text()
    for name, value in (PUBLIC | MEMBERS).items():
        # A dataclass without one gets its signature.
        assert value.__doc__ and not value.__doc__.startswith(f"{name}("), name
    names = [*PUBLIC, *MEMBERS, *inspect.signature(hl.Loader).parameters]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
