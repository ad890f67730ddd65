"""Notice a user's processors and hooks that count the model's calls, and so fall behind when calls are skipped."""

import argparse
import dis
import functools
import gc
import inspect
import io
import itertools
import sys
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType, SimpleNamespace

import numpy as np
import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.logger import Warn
from cache_dit.models import internals, user_code

_LIBRARIES = {*sys.stdlib_module_names, "numpy", *user_code.LIBRARIES}
_HOLDERS = (SimpleNamespace, argparse.Namespace, threading.local)  # a library's objects that users keep their state in
_DEEPEST, _MOST_ITEMS = 5, 64  # how far the search goes from a processor or hook, and into one container


def watching(call: Call, warn_once: Warn) -> Call:
    """`call`, with a warning if a processor or hook of the user's holds a number that the call changes."""

    def proceed(*args: object, **kwargs: object) -> object:
        found = foreign_code(call.target)
        before = _counts(found)
        output = call.proceed(*args, **kwargs)
        for (code, _), earlier, now in zip(found, before, _counts(found), strict=True):
            if earlier != now:
                name = getattr(_function(code), "__qualname__", type(code).__name__)
                warn_once(
                    "counts_calls",
                    f"{name} seems to count its calls, and skipped calls do not reach it. If it tells the step by that"
                    " count, it acts at the wrong steps: have it read the timestep, or use speedup=1.",
                )
                break
        return output

    return replace(call, proceed=proceed)


def foreign_code(model: Module) -> list[tuple[object, Module]]:
    """The user's processors, hooks and replaced `forward`s in `model`, each with the module that it is on."""
    found = [(hook, model) for table in internals.hook_tables(None) for hook in table.values()]
    for part in trees.submodules(model):
        before, after = internals.hook_tables(part)
        own = vars(part)
        if processor := own.get("processor") or internals.child_table(part).get("processor"):
            found.append((processor, part))
        if before or after or "forward" in own:
            found += [(code, part) for code in (*before.values(), *after.values(), *internals.wrapped_forwards(part))]
    return [(code, part) for code, part in found if _is_foreign(code) and not _only_records(code)]


def _counts(found: list[tuple[object, Module]]) -> list[list[object]]:
    """For each, the numbers and the lengths of the lists that it or its module holds, directly or not."""
    seen: set[int] = set()
    return [[*_numbers(code, seen, _DEEPEST), *_numbers(part, seen, 1)] for code, part in found]


def _numbers(value: object, seen: set[int], depth: int) -> Iterator[object]:
    if isinstance(value, int | float | np.number) and not isinstance(value, bool):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.size <= _MOST_ITEMS and value.tobytes()
    elif isinstance(value, torch.Tensor):  # by its identity and its edits, since reading it would wait for the device
        yield value.numel() == 1 and id(value), value.numel() <= _MOST_ITEMS and internals.write_count(value)
    elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        yield object()  # its place cannot be read, so it is taken to have moved
    elif depth and id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, list | deque | dict | set):
            yield len(value)
        for item in _held(value):
            yield from _numbers(item, seen, depth - 1)


def _held(value: object) -> list[object]:
    """What a container, a function or an object refers to. A library's objects are not entered."""
    if isinstance(value, list | tuple | deque | dict):
        return list(itertools.islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, Module):
        own = [item for name, item in vars(value).items() if name[0] != "_" or isinstance(item, int | float)]
        return [*own, *value.buffers(recurse=False), *value.children(), type(value)]
    if inspect.isfunction(value) and _is_foreign(value):
        names = value.__code__.co_names
        cells = gc.get_referents(*value.__closure__ or ())  # `cell_contents` raises for an empty one
        held = [*cells, *map(value.__globals__.get, names), *(value.__defaults__ or ()), *vars(value).values()]
        files = [vars(item) for item in held if inspect.ismodule(item) and _is_foreign(item)]
        return [*held, *(file.get(name) for file in files for name in names)]
    if isinstance(value, type):
        return [item for cls in filter(_is_foreign, value.__mro__) for item in list(vars(cls).values())]
    if inspect.ismodule(value) or not (_is_foreign(value) or isinstance(value, _HOLDERS)):
        return []
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, type(value)]


def _function(code: object) -> object:
    return code.func if isinstance(code, functools.partial) else getattr(code, "__func__", code)


def _is_foreign(code: object) -> bool:
    code = _function(code) if callable(code) else code
    if inspect.isfunction(code):  # `functools.wraps` copies another's `__module__`
        name = code.__globals__.get("__name__", "")
    else:
        name = code.__name__ if inspect.ismodule(code) else (code if isinstance(code, type) else type(code)).__module__
    return name.partition(".")[0] not in _LIBRARIES


def _only_records(code: object) -> bool:
    """Whether it is a meter or a log, which adds to a count or a list and cannot act on it."""
    return inspect.isfunction(function := _function(code)) and _only_adds(function.__code__)


@functools.lru_cache(256)
def _only_adds(code: CodeType) -> bool:
    """Whether it adds to something, and neither branches, returns a value nor writes anywhere else."""
    steps = list(dis.get_instructions(code))
    sums = sum(step.opname == "INPLACE_ADD" or step.argrepr == "+=" for step in steps)
    writes = sum(step.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE") for step in steps)
    given = code.co_varnames[: code.co_argcount]
    acts = any("JUMP" in step.opname or (step.opname == "STORE_FAST" and step.argval in given) for step in steps)
    acts = acts or writes > sums or any(name.endswith("_") for name in code.co_names)  # as `mul_`
    silent = code.co_name == "<lambda>" or any(step.opname.endswith("_CONST") for step in steps[-2:])
    return (sums > 0 or "append" in code.co_names) and silent and not acts
