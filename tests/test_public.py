"""The promise to users: what `public.txt` lists keeps working. It may grow, but no line may lose anything."""

import enum
import inspect
import re
from pathlib import Path

import cache_dit

HERE = Path(__file__).parent
INTERNAL = {
    "budget",
    "forecaster",
    "forecaster_for",
    "mismatch",
    "fits",
}  # methods through which the engine uses a user's settings


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def describe(name):
    value = getattr(cache_dit, name)
    if isinstance(value, enum.EnumMeta):
        yield f"{name}: {' '.join(value.__members__)}"
    elif not callable(value):
        yield f"{name} = {value}"
    else:
        yield name + signature(value)
    ours = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("cache_dit")]
    for member in sorted({member for cls in ours for member in vars(cls) if member[0] != "_"} - INTERNAL):
        if isinstance(getattr(value, member), property):
            yield f"{name}.{member}"
        elif inspect.isroutine(getattr(value, member)):
            yield f"{name}.{member}{signature(getattr(value, member))}"


def test_the_names_and_signatures_are_those_that_were_released():
    lines = [line for name in sorted(cache_dit.__all__) for line in describe(name)]
    assert lines == (HERE / "public.txt").read_text(encoding="utf-8").splitlines()


def test_the_manual_lists_every_name():
    pages = "".join((HERE.parent / "docs" / page).read_text(encoding="utf-8") for page in ("api.md", "migrating.md"))
    assert [name for name in cache_dit.__all__ if not re.search(rf"`{name}\b", pages)] == []
