"""The table of operations that run on a shard: those that treat each token, or each row of a feature map, by itself.

`vae.feature_maps` adds those that also need the neighbouring rows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.sharded_tensor import (
    RULES,
    Function,
    ShardedTensor,
    full_tensor,
    gathered,
    is_in_place,
    local_shard,
    split_of,
)
from cache_dit.parallel.comm.shards import Split, count


def rule(*names: str) -> Callable[[Function], Function]:
    """Enter a rule in the table, for calls whose first argument is sharded."""

    def enter(apply: Function) -> Function:
        def checked(func: Function, x: object, *args: object, **kwargs: object) -> object:
            return apply(func, x, *args, **kwargs) if split_of(x) else NotImplemented

        RULES.update(dict.fromkeys(names, checked))
        return apply

    return enter


def aligned(x: Tensor, lead: ShardedTensor) -> Tensor:
    """The part of `x` that broadcasts with this rank's shard of `lead`."""
    assert lead.sharding
    shape, dim = x.shape, lead.sharding.dim
    spans_it = len(shape) >= -dim and shape[dim] == lead.shape[dim]
    return local_shard(x, lead.sharding, lead.group.shard) if spans_it else full_tensor(x)


def _largest(operands: Sequence[object]) -> ShardedTensor | None:
    found = [x for x in operands if isinstance(x, ShardedTensor) and x.sharding]
    return found[0] if len(found) == 1 else max(found, key=lambda x: x.shape.numel(), default=None)


def _pointwise(func: Function, *args: object, **kwargs: object) -> object:
    in_place = is_in_place(func, kwargs)
    lead = _largest(args[:1] if in_place else (*args, *kwargs.values()))
    if lead is None or lead.shape[lead.split_dim] == 1:  # one token may be broadcast to many
        return NotImplemented
    local = [aligned(x, lead) if isinstance(x, Tensor) else x for x in args]
    result = func(*local, **{name: aligned(x, lead) if isinstance(x, Tensor) else x for name, x in kwargs.items()})
    if result is NotImplemented:
        return result
    return lead if in_place else ShardedTensor(result, lead.sharding, lead.group)


def _where(func: Function, *args: object, **kwargs: object) -> object:
    return _pointwise(func, *args, **kwargs) if args[1:] else NotImplemented  # of a condition alone, it is `nonzero`


def _cast(func: Function, x: Tensor, *args: object, **kwargs: object) -> object:
    """Another tensor among the arguments gives only its dtype and device."""
    others = [y.local if isinstance(y, ShardedTensor) else y for y in args]
    if not isinstance(x, ShardedTensor):
        return func(x, *others, **gathered(kwargs))
    return ShardedTensor(func(x.local, *others, **kwargs), x.sharding, x.group) if x.sharding else NotImplemented


@rule("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
def _new(func: Function, x: ShardedTensor, *args: object, **kwargs: object) -> object:
    return func(x.local, *gathered(args), **kwargs)


@rule("dropout")
def _dropout(func: Function, x: ShardedTensor, p: float = 0.5, training: bool = True, **_: object) -> object:
    return NotImplemented if training and p else x


@rule("linear", "avg_pool1d", "view_as_complex", "view_as_real", "layer_norm", "rms_norm", "matmul", "__matmul__")
def _on_features(func: Function, x: ShardedTensor, *args: Any, **kwargs: Any) -> object:
    """An operation on the last dimension, or for a norm the last few. Any other tensor is needed whole."""
    if not args and func.__name__ not in ("view_as_complex", "view_as_real"):
        return NotImplemented
    dims = len(args[0]) if func.__name__.endswith("norm") else func.__name__ != "view_as_real"
    if x.split_dim >= x.ndim - dims:
        return NotImplemented
    if "matmul" in func.__name__ and args[0].ndim > 2 and (x.split_dim, args[0].ndim) != (x.ndim - 2, x.ndim):
        return NotImplemented
    whole = {name: full_tensor(value) for name, value in kwargs.items()}
    return x.like(func(x.local, *map(full_tensor, args), **whole), x.split_dim)


def _along(position: int, default: int | None, func: Function, x: Any, *args: object, **kwargs: object) -> object:
    """An operation along the dimensions that its argument `dim` names, of one tensor or of a list of them."""
    parts = x if isinstance(x, list | tuple) else [x]
    given, lead = kwargs.get("dim", args[position] if len(args) > position else default), _largest(parts)
    dims: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if lead is None or not dims or any(type(dim) is not int for dim in dims) or trees.tensors((args, kwargs)):
        return NotImplemented
    ndim, ours, stacks = lead.ndim, lead.split_dim, func is torch.stack
    dims = [dim % (ndim + stacks) for dim in dims]
    if any(part.ndim != ndim for part in parts):
        return NotImplemented
    if ours in dims and not stacks:
        return _by_segments(func, x, lead, *args)
    result = func(trees.map_tensors(lambda _, part: aligned(part, lead), x), *args, **kwargs)
    added = next(iter(trees.tensors(result).values())).ndim - ndim
    earlier = sum(dim <= ours for dim in dims)
    return lead.like(result, ours + (earlier if added > 0 else -earlier if added else 0))


def _by_segments(func: Function, x: Any, lead: ShardedTensor, *args: object) -> object:
    """Joining sequences, such as the text's and the image's, and taking them apart again."""
    assert lead.sharding
    dim = lead.sharding.dim
    if "cat" in func.__name__ and not lead.sharding.bounds and all(y.shape[dim] for y in x):
        splits = [s if (s := split_of(y)) and s.dim == dim else Split(dim, (y.shape[dim],)) for y in x]
        local = torch.cat([local_shard(y, split, lead.group.shard) for y, split in zip(x, splits, strict=True)], dim)
        return ShardedTensor(local, Split(dim, sum((split.layout for split in splits), ())), lead.group)
    if "split" in func.__name__ and args and isinstance(args[0], list | tuple):
        views = [_segments(lead, slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(args[0])])]
        return NotImplemented if any(view is None for view in views) else tuple(views)
    return NotImplemented


def _segments(x: ShardedTensor, part: slice) -> ShardedTensor | None:
    """A view of part of the sharded dimension, if that is made of whole segments."""
    assert x.sharding
    dim, layout, bounds = x.sharding
    edges = [0, *itertools.accumulate(layout)]
    start, stop, step = part.indices(edges[-1])
    if step != 1 or start >= stop or start not in edges or stop not in edges:
        return None
    first, last, held = edges.index(start), edges.index(stop), x.group.shard.spans(x.sharding)
    local = x.local.narrow(dim, count(held[:first]), count(held[first:last]))
    return ShardedTensor(local, Split(dim, layout[first:last], bounds), x.group)


@rule("__getitem__")
def _index(func: Function, x: ShardedTensor, given: object) -> object:
    index: list[Any] = list(given) if isinstance(given, tuple) else [given]
    if not all(item is None or item is ... or type(item) in (int, slice) for item in index):
        return NotImplemented
    index += [] if ... in index else [...]
    at, named = index.index(...), sum(type(item) in (int, slice) for item in index)
    index[at : at + 1] = [slice(None)] * (x.ndim - named)
    ours = [at for at, item in enumerate(index) if item is not None][x.split_dim]
    part, index[ours] = index[ours], slice(None)
    view = x if part == slice(None) else _segments(x, part) if type(part) is slice else None
    if view is None:
        return NotImplemented
    return view.like(view.local[tuple(index)], sum(type(item) is not int for item in index[:ours]))


@rule("__setitem__")
def _assign(func: Function, x: ShardedTensor, index: object, value: object) -> object:
    view = _index(func, x, index)
    if view is NotImplemented or getattr(value, "ndim", 0) > view.ndim:
        return NotImplemented
    done = _pointwise(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, view, value)
    return done if done is NotImplemented else None


@rule("permute", "transpose", "movedim", "swapaxes", "mT")
def _permute(func: Function, x: ShardedTensor, *args: object, **kwargs: object) -> object:
    marked = torch.empty([1 + (dim == x.split_dim) for dim in range(x.ndim)], device="meta")
    return x.like(func(x.local, *args, **kwargs), func(marked, *args, **kwargs).shape.index(2))


@rule("repeat")
def _repeat(func: Function, x: ShardedTensor, *given: Any, **kwargs: object) -> object:
    counts = tuple(given[0]) if given and isinstance(given[0], Sequence) else given
    return x.like(x.local.repeat(counts)) if len(counts) == x.ndim and counts[x.split_dim] == 1 else NotImplemented


@rule("view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze")
def _reshape(func: Function, x: ShardedTensor, *args: object, **kwargs: object) -> object:
    """The sharded dimension must stay as it is. A feature map's may also stay the outermost part of a dimension."""
    assert x.sharding
    if any(isinstance(arg, Tensor | torch.dtype) for arg in (*args, *kwargs.values())):
        return NotImplemented
    old, ours = x.shape, x.split_dim
    shape, outer = list(func(torch.empty(old, device="meta"), *args, **kwargs).shape), math.prod(old[:ours])
    dim = next((at for at, size in enumerate(shape) if size > 1 and math.prod(shape[:at]) == outer), None)
    if dim is None:
        return NotImplemented
    length, shape[dim] = shape[dim], -1
    if length == old[ours]:
        return x.like(x.local.reshape(shape), dim)
    together = old[ours] // math.gcd(old[ours], length)  # so many rows must lie on one rank
    bounds = tuple(bound - bound % together for bound in x.sharding.bounds)
    if len(set(bounds)) <= x.group.size:
        return NotImplemented
    local = local_shard(x, x.sharding._replace(bounds=bounds), x.group.shard)
    return x.like(local.reshape(shape), dim, tuple(bound * length // old[ours] for bound in bounds))


def _pointwise_names() -> set[str]:
    """Those that torch tags so, and those that it does not, or not in every release."""
    names = {"pow", "truediv", "clip", "square", "invert", "and", "or", "copy", "fill", "zero", "masked_fill"}
    names |= {"silu", "gelu", "leaky_relu", "elu", "mish", "relu6"}
    for name in {name.strip("_") for name in dir(Tensor)} - {"equal"}:  # which returns a bool
        overloads = getattr(torch.ops.aten, name, None)
        plain = getattr(overloads, "Tensor", None) or getattr(overloads, "default", None)
        if torch.Tag.pointwise in getattr(plain, "tags", ()):
            names.add(name)
    return names


_FORMS = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
_CASTS = ["to", "type_as", "float", "double", "half", "bfloat16", "bool", "contiguous", "clone", "detach", "data"]
_DIM_AT = {  # where `dim` stands among the arguments after the first, and its default
    (0, 0): ["cat", "concat", "concatenate", "stack", "unbind"],
    (1, 0): ["chunk", "split", "split_with_sizes"],
    (0, None): ["mean", "sum", "var", "std", "amax", "amin", "softmax"],
    (1, None): ["repeat_interleave", "norm", "linalg_vector_norm"],
    (1, 1): ["normalize"],
}
RULES |= {form.format(name): _pointwise for name in _pointwise_names() for form in _FORMS} | {"where": _where}
RULES |= dict.fromkeys([*_CASTS, "empty_like", "zeros_like", "ones_like"], _cast)
RULES |= {name: functools.partial(_along, *dim) for dim, names in _DIM_AT.items() for name in names}
