"""The form that all the stored records share: their structure, dtypes and numbers of axes.

A form is a dict that JSON can hold, and the manifest stores it as it is. Its "kind" is one of:

- "array", with "dtype" and "ndim". A number or a string has no axes.
- "list", with the form of its "item".
- "dict" or "tuple", with the forms of its "fields".
- "none", if only None has been seen, and "unknown", for the item of lists that were all empty.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._core.errors import MismatchError

Form = dict[str, Any]

NONE: Form = {"kind": "none"}
UNKNOWN: Form = {"kind": "unknown"}
SMALL_INT = "int"
"""The dtype of Python integers that any float can hold. Among Python floats they become floats."""
TEXT = {"str": pa.string(), "bytes": pa.binary()}
BARE_COLUMN = "value"
"""The name of the column for records that are neither dicts nor tuples."""


def array_form(dtype: str, ndim: int = 0) -> Form:
    return {"kind": "array", "dtype": dtype, "ndim": ndim}


def name_of(path: str) -> str:
    """How a message names the value at a path such as `['box'][0]`."""
    return f"its value at {path}" if path else "it"


def merged(known: Form, new: Form, path: str = "") -> Form:
    """The form that covers both. Raises `MismatchError` if there is none."""
    if known == new or new == UNKNOWN:
        return known
    if known in (NONE, UNKNOWN) or new == NONE:
        return new if known in (NONE, UNKNOWN) else known
    for one, other in (known, new), (new, known):
        if one.get("item") == UNKNOWN and other.get("ndim") == 1:
            return other
        if one.get("dtype") == SMALL_INT and other in map(array_form, ["int64", "float64"]):
            return other
    if known["kind"] == new["kind"] == "list":
        return {"kind": "list", "item": merged(known["item"], new["item"], f"{path}[...]")}
    if (
        known["kind"] == new["kind"]
        and "fields" in new
        and set(known["fields"]) == set(new["fields"])
    ):
        fields = {
            key: merged(form, new["fields"][key], field_path(path, known, key))
            for key, form in known["fields"].items()
        }
        return {"kind": known["kind"], "fields": fields}
    raise MismatchError(
        f"{name_of(path)} is {_described(new)}, but an earlier value there is {_described(known)}. "
        "Make fn return the same keys, dtypes and numbers of axes for every record."
    )


def field_path(path: str, form: Form, key: str) -> str:
    return f"{path}[{key if form['kind'] == 'tuple' else repr(key)}]"


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype("int64" if name == SMALL_INT else object if name in TEXT else name)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype that Parquet has, and that holds every value of this one."""
    if dtype.kind in "mM":
        is_native = np.datetime_data(dtype) in [("ms", 1), ("us", 1), ("ns", 1)]
        return dtype if is_native else np.dtype(f"{dtype.kind}8[ms]")
    # JAX's own dtypes, such as bfloat16 and the floats of 8 bits, are not built into NumPy.
    return np.dtype("float32") if dtype.isbuiltin == 2 else dtype


def arrow_type(form: Form) -> Any:
    if "fields" in form:
        return pa.struct({key: arrow_type(field) for key, field in form["fields"].items()})
    if form["kind"] == "list":
        return pa.list_(arrow_type(form["item"]))
    if form["kind"] != "array":
        return pa.null()
    if form["ndim"]:
        return pa.list_(arrow_type(array_form(form["dtype"], form["ndim"] - 1)))
    if form["dtype"] in TEXT:
        return TEXT[form["dtype"]]
    dtype = stored_dtype(numpy_dtype(form["dtype"]))
    if dtype.kind == "c":
        half = pa.from_numpy_dtype(np.finfo(dtype).dtype)
        return pa.struct({"real": half, "imag": half})
    return pa.from_numpy_dtype(dtype)


def cast(array: Any, form: Form) -> Any:
    """The array in the Arrow type of a form that covers its own."""
    kind = arrow_type(form)
    return array if array.type == kind else array.cast(kind)


def column_forms(form: Form) -> dict[str, Form]:
    """The columns of the Parquet files."""
    return dict(form.get("fields") or {BARE_COLUMN: form})


def _described(form: Form) -> str:
    if form["kind"] == "dict":
        return f"a dict with the keys {list(form['fields'])}"
    if form["kind"] == "tuple":
        return f"a tuple of {len(form['fields'])} values"
    if form["kind"] == "list":
        return "a list"
    axes = f"an array with {form['ndim']} {'axis' if form['ndim'] == 1 else 'axes'} of "
    return f"{axes if form['ndim'] else 'of type '}{form['dtype']}"
