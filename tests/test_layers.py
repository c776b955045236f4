"""Imports run only down the layers, and only into public APIs."""

import ast
import graphlib
import re

import pytest

from tests.helpers import ROOT

ROWS = [
    {"_core"},
    {"_storage", "_order", "_schema"},
    {"_sources", "_streams", "_transforms"},
    {"_formats"},
    {"_combine"},
    {"_device", "_engine"},
    {"_loader", "_prepare"},
]
BELOW = {layer: set().union(*ROWS[:number]) for number, row in enumerate(ROWS) for layer in row}
BELOW["_device"] = {"_core", "_order"}
BELOW["_engine"] -= {"_formats", "_combine"}
UNKNOWN_TO = {
    "_order": {"jax", "grain", "os", "threading"},
    "_device": {"grain", "array_record", "multiprocessing"},
}


def imports_of(text):
    names = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


TEXTS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in (ROOT / "hybrid_loader").rglob("*.py")
}
IMPORTS = {name: imports_of(text) for name, text in TEXTS.items()}


@pytest.mark.parametrize("layer", sorted(BELOW))
def test_a_layer_imports_only_what_is_below_it(layer):
    modules = [module for module in IMPORTS if module.split(".")[1] == layer]
    assert modules
    for module in modules:
        for first, *rest in (name.split(".") for name in IMPORTS[module]):
            assert first not in UNKNOWN_TO.get(layer, ()), module
            if first == "hybrid_loader":
                assert rest and rest[0] in {layer, *BELOW[layer]}, module


def test_every_folder_is_a_layer():
    assert {name.split(".")[1] for name in TEXTS if name.count(".") > 1} == set(BELOW)


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("hybrid_loader._order.base") < order.index("hybrid_loader._loader.loader")


PUBLIC_WITH_UNDERSCORE = {"_asdict", "_replace", "_exit"}
UNDOCUMENTED = r"multiprocessing\.(util|spawn|process|reduction)\b"


def private_uses(text):
    """The private attributes that it uses and does not define, and its private imports."""
    nodes = list(ast.walk(ast.parse(text)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if getattr(node.value, "id", None) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names = {node.attr for node in attributes if re.fullmatch(r"_[^_].*", node.attr)}
    imports = {x for x in imports_of(text) if not x.startswith("hybrid_loader")}
    private = {x for x in imports if re.search(rf"(^|\.)_[^_]|{UNDOCUMENTED}", x)}
    return names - own - PUBLIC_WITH_UNDERSCORE | private


def test_only_one_file_uses_what_is_private_to_others():
    sample = "from jax._src import core\nimport multiprocessing.util\nprocess._popen.kill()"
    assert private_uses(sample) >= {"jax._src", "multiprocessing.util", "_popen"}
    assert [name for name, text in TEXTS.items() if private_uses(text)] == [
        "hybrid_loader._core.internals"
    ]
