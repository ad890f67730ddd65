"""Tensors inside nested arguments and results: tuples, lists, dicts and diffusers' output classes."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from cache_dit.models.internals import submodules as submodules
from cache_dit.models.internals import unwrapped as unwrapped

Path = tuple[Any, ...]  # the keys that lead to a leaf
Arguments = dict[Any, Any]  # of a call, by parameter name, or by position under `*args`
_SEQUENCES = (tuple, list)
_LEAVES = (torch.Tensor, type(None), int, float, str)


def _children(tree: Any) -> dict[Any, Any] | None:
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, _SEQUENCES):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return vars(tree) if hasattr(tree, "__dict__") else None
    return None


def leaves(tree: object, path: Path = ()) -> list[tuple[Path, Any]]:
    """Everything in `tree` that is not a container, with the keys that lead to it."""
    children = _children(tree)
    if children is None:
        return [(path, tree)]
    found: list[tuple[Path, Any]] = []
    for key, child in children.items():
        if isinstance(child, _LEAVES):
            found.append(((*path, key), child))
        else:
            found += leaves(child, (*path, key))
    return found


def tensors(tree: object) -> dict[Path, torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return {(): tree}
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)}


def map_tensors(change: Callable[[Path, torch.Tensor], Any], tree: Any, path: Path = ()) -> Any:
    """A copy of `tree` with `change(path, tensor)` in place of each tensor."""
    if isinstance(tree, torch.Tensor):
        return change(path, tree)
    children = _children(tree)
    if children is None:
        return tree
    changed = {key: map_tensors(change, child, (*path, key)) for key, child in children.items()}
    if isinstance(tree, _SEQUENCES):
        return getattr(tree, "_make", type(tree))(changed.values())
    result = copy.copy(tree)
    for key, child in changed.items():
        if isinstance(result, dict):
            result[key] = child
        else:
            vars(result)[key] = child
    return result


@functools.cache
def positional_names(method: Callable[..., object]) -> tuple[str, ...]:
    """The names of a class's method's positional parameters, after `self`."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))


def by_name(method: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
    """Arguments keyed by parameter name (by position under `*args`), in the order that `method` declares."""
    names = positional_names(method)
    named: Arguments = dict(zip(names, args, strict=False))
    if len(args) > len(names):
        named.update(enumerate(args[len(names) :], len(names)))
    return named | {name: kwargs[name] for name in names if name in kwargs} | kwargs if kwargs else named
