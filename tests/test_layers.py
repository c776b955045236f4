"""Imports run only down the layers, and only into public APIs."""

import ast
import graphlib

import pytest

from tests.helpers import ROOT, run_script

BELOW = {
    "_order": set(),
    "_host": {"_order"},
    "_device": {"_order"},
    "_loader": {"_order", "_host", "_device"},
}
UNKNOWN_TO = {
    "_order": {"jax", "grain", "os", "threading"},
    "_device": {"grain", "array_record", "multiprocessing"},
}


def imports_of(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


IMPORTS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): imports_of(path)
    for path in (ROOT / "hybrid_loader").rglob("*.py")
}


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_what_is_below_it(layer):
    modules = [module for module in IMPORTS if module.split(".")[1] == layer]
    assert modules
    for module in modules:
        for first, *rest in (name.split(".") for name in IMPORTS[module]):
            assert first not in UNKNOWN_TO.get(layer, ()), module
            if first == "hybrid_loader":
                assert rest and rest[0] in {layer, *BELOW[layer]}, module


def test_there_is_no_cycle_and_no_private_api():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) > len(IMPORTS)
    assert not [name for names in IMPORTS.values() for name in names if "._src" in name]


def test_optional_libraries_are_not_imported(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        list(hl.Loader([{"a": [1, 2]}], 1))
        print({"torch", "datasets", "h5py", "PIL", "flax", "tqdm"} & set(sys.modules))
        """,
    )
    assert out.strip() == "set()"
