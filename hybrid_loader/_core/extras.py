"""Importing a library that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str, user: str) -> Any:
    """Imports `module`, or raises an error that says which extra the feature `user` needs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{user} needs {error.name}, which the {extra!r} extra installs. In a clone of "
            f'hybrid-loader, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
