"""Check the fields of a plan, which may come from a damaged file."""

import reprlib
from collections.abc import Sequence
from typing import TypeGuard

Rows = tuple[tuple[float, ...], ...]

_LARGEST = 1e9  # a number beyond this is no fit's, and overflows in float32


def require(name: str, value: object, what: str, valid: bool) -> None:
    if not valid:
        raise ValueError(f"{name} must be {what}; got {reprlib.repr(value)}")


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


def is_list(value: object) -> TypeGuard[Sequence]:
    return isinstance(value, list | tuple)


def is_table(rows: object, count: int, width: int) -> bool:
    """Whether these are `count` lists of `width` finite numbers."""
    if not (is_list(rows) and len(rows) == count):
        return False
    return all(is_list(row) and len(row) == width and all(map(is_finite, row)) for row in rows)


def frozen(value: object) -> object:
    return tuple(map(frozen, value)) if is_list(value) else value
