"""A tensor that reports the full shape but stores one rank's tokens. The model's `forward` holds it between blocks.

Operations known to be token-wise (ControlNet's additions, joining text to image, the output layers) run on
the shard. Any other all-gathers the tensor first, which is slower but always right.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.shards import Shard, Split, count, resized

# What torch passes to `__torch_function__`.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Tree = TypeVar("_Tree")

_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "numel", "__len__"}
_METADATA |= {"is_floating_point", "is_complex"}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "neg", "clip", "clamp", "sqrt", "rsqrt", "silu", "tanh"}
COPIES = {"to", "type_as", "float", "contiguous", "clone"}
_ON_FEATURES = {"linear", "layer_norm", "rms_norm", "mean"}


class ShardedTensor(Tensor):
    local: Tensor
    sharding: Split
    group: RankGroup
    full_shape: tuple[int, ...]
    _full: Tensor | None
    _view_of: "tuple[ShardedTensor, Any] | None"

    @staticmethod
    def __new__(cls: type, local: Tensor, sharding: Split, group: RankGroup) -> "ShardedTensor":
        shape = resized(local, sharding.dim, sum(sharding.layout))
        self: ShardedTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        vars(self).update(local=local, sharding=sharding, group=group, full_shape=shape, _full=None, _view_of=None)
        return self

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        kwargs = kwargs or {}
        name = function_name(func)
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        args, kwargs = trees.map_tensors(lambda _, x: x if split_of(x) else full_tensor(x), (args, kwargs))
        rule = _RULES.get(name)
        result = rule(func, args, kwargs) if rule and not trees.tensors(kwargs.get("out")) else NotImplemented
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, kwargs = gathered((args, kwargs or {}))
        return func(*args, **kwargs)


def function_name(func: Function) -> str:
    """The name of a torch function, method or property."""
    return getattr(func, "__self__").__name__ if func.__name__ == "__get__" else func.__name__  # noqa: B009


def split_of(x: object) -> Split | None:
    """None for a plain tensor, and for one that was gathered: it may have been written to since."""
    if not isinstance(x, ShardedTensor) or x._full is not None or (x._view_of and not split_of(x._view_of[0])):
        return None
    return x.sharding


def gathered(tree: _Tree) -> _Tree:
    return trees.map_tensors(lambda _, x: full_tensor(x), tree)


def full_tensor(x: Tensor) -> Tensor:
    """All-gather `x`, once. A plain tensor is returned as it is."""
    if not isinstance(x, ShardedTensor):
        return x
    if x._view_of:
        return full_tensor(x._view_of[0])[x._view_of[1]]
    if x._full is None:
        x.group.gathers += 1
        x._full = all_gather_tokens(x.group, x.local, x.sharding)
    return x._full


def all_gather_tokens(group: RankGroup, local: Tensor, split: Split) -> Tensor:
    """The full tensor, from each rank's shard. It is an all-to-all, because the shards may be uneven."""
    owned = [Shard(rank, group.size).owned(split.layout) for rank in range(group.size)]
    mine = group.shard.without_copies(local, split).movedim(split.dim, 0)
    copies = torch.cat([mine] * group.size)
    shards = group.all_to_all(copies, range(group.size), [len(mine)] * group.size, [*map(count, owned)])
    del copies
    pieces, segments = (
        shards.movedim(0, split.dim).split([n for spans in owned for _, n in spans], split.dim),
        len(owned[0]),
    )
    return torch.cat(
        [piece for segment in range(segments) for piece in pieces[segment::segments]], split.dim
    ).contiguous()


def local_shard(x: Tensor, split: Split, shard: Shard) -> Tensor:
    """This rank's shard of any tensor."""
    return x.local if isinstance(x, ShardedTensor) and split_of(x) == split else shard.take(full_tensor(x), split)


def _broadcast(x: Tensor, like: ShardedTensor) -> Tensor:
    spans_tokens = x.ndim >= -like.sharding.dim and x.shape[like.sharding.dim] > 1
    return local_shard(x, like.sharding, like.group.shard) if spans_tokens else full_tensor(x)


def _first(tree: object) -> ShardedTensor | None:
    return next((x for x in trees.tensors(tree).values() if isinstance(x, ShardedTensor)), None)


def _like(x: ShardedTensor, result: Tensor) -> ShardedTensor:
    return x if result is x.local else ShardedTensor(result, x.sharding, x.group)


def _arithmetic(func: Function, args: Args, kwargs: Kwargs, in_place: bool = False) -> Tensor:
    x = _first(args[:1] if in_place or kwargs.get("inplace") else args)
    operands = trees.tensors((args, kwargs)).values()
    if x is None or any(
        y.shape[x.sharding.dim] not in (1, sum(x.sharding.layout)) for y in operands if y.ndim >= -x.sharding.dim
    ):
        return NotImplemented
    args, kwargs = trees.map_tensors(lambda _, y: y.local if y is x else _broadcast(y, x), (args, kwargs))
    return _like(x, func(*args, **kwargs))


def _unary(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    x = _first(args[:1])
    return NotImplemented if x is None else _like(x, func(x.local, *gathered(args[1:]), **gathered(kwargs)))


def _copy(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """Any other tensor only lends its dtype and device."""
    others = trees.map_tensors(lambda _, y: y.local if isinstance(y, ShardedTensor) else y, args[1:])
    return _unary(func, (args[0], *others), kwargs) if split_of(args[0]) else func(args[0], *others, **kwargs)


def _on_features(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    if func.__name__ == "mean" and (args[1:], kwargs) != ((-1,), {"keepdim": True}):
        return NotImplemented
    if func.__name__.endswith("norm") and (len(args) < 2 or len(args[1]) > 1):
        return NotImplemented
    if func.__name__ == "linear" and (len(args) < 2 or args[1].ndim != 2):
        return NotImplemented
    return _unary(func, args, kwargs)


def _cat(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    x = _first(args[:1])
    if x is None or any(y.ndim != x.ndim for y in args[0]):
        return NotImplemented
    dim: int = (args[1] if len(args) > 1 else kwargs.get("dim") or kwargs.get("axis") or 0) % x.ndim - x.ndim
    splits = [x.sharding] * len(args[0])
    if dim == x.sharding.dim:
        splits = [y.sharding if split_of(y) and y.sharding.dim == dim else Split(dim, (y.shape[dim],)) for y in args[0]]
    layout = sum((sharding.layout for sharding in splits), ()) if dim == x.sharding.dim else x.sharding.layout
    joined = torch.cat(
        [local_shard(y, sharding, x.group.shard) for y, sharding in zip(args[0], splits, strict=True)], dim
    )
    return ShardedTensor(joined, Split(x.sharding.dim, layout), x.group)


def _slice(func: Function, args: Args, kwargs: Kwargs) -> Tensor:
    """A view, where the slices take whole segments of the sequence."""
    x, index = _first(args[:1]), list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    if x is None or not all(isinstance(part, slice) or part is ... for part in index):
        return NotImplemented
    gap = index.index(...) if ... in index else len(index)
    index = [*index[:gap], *[slice(None)] * (x.ndim - len(index) + (... in index)), *index[gap + 1 :]]
    dim, layout = x.sharding
    edges = [0, *itertools.accumulate(layout)]
    start, stop, step = index[dim].indices(edges[-1])
    if step != 1 or start >= stop or start not in edges or stop not in edges:
        return NotImplemented
    first, last = edges.index(start), edges.index(stop)
    held = x.group.shard.held(layout)
    index[dim] = slice(count(held[:first]), count(held[:last]))
    view = ShardedTensor(x.local[tuple(index)], Split(dim, layout[first:last]), x.group)
    view._view_of = x, args[1]
    return view


def _assign(func: Function, args: Args, kwargs: Kwargs) -> object:
    view = _slice(func, args, kwargs)
    if view is NotImplemented or not isinstance(args[2], Tensor) or args[2].ndim > view.ndim:
        return NotImplemented
    return NotImplemented if _arithmetic(Tensor.copy_, (view, args[2]), {}, True) is NotImplemented else None


_RULES: dict[str, Callable[..., Any]] = {
    **{form.format(name): _arithmetic for name in ARITHMETIC for form in ("{}", "__{}__", "__r{}__")},
    **{
        form.format(name): functools.partial(_arithmetic, in_place=True)
        for name in ARITHMETIC
        for form in ("{}_", "__i{}__")
    },
    **dict.fromkeys(COPIES, _copy),
    **dict.fromkeys(_ON_FEATURES, _on_features),
    **{"cat": _cat, "concat": _cat, "__getitem__": _slice, "__setitem__": _assign},
}
