"""PyTensor's rarer Ops, found by name, so that one that moves costs speed and not the import."""

from contextlib import suppress
from pkgutil import resolve_name
from typing import Any


def op_classes(module: str, *names: str) -> tuple[Any, ...]:
    """Return those of the classes that a module of PyTensor still has."""
    found = []
    for name in names:
        with suppress(ImportError, AttributeError):
            found.append(resolve_name(f"pytensor.{module}:{name}"))
    return tuple(found)
