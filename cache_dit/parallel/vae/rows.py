"""A feature map that reports the full shape but stores one rank's rows. A VAE's own `forward` computes with it.

An operation without a rule in `row_rules` gathers the rows, which is slower but always right. The next
convolution splits them again.
"""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import function_name
from cache_dit.parallel.comm.shards import resized

Function = Callable[..., Any]
Bounds = tuple[int, ...]  # rank r holds the rows from bounds[r] to bounds[r + 1], at least one

_METADATA = {"size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "element_size", "is_contiguous"}
_VIEW_PROPERTIES = {"T", "mT", "data", "real", "imag"}


class RowShard(Tensor):
    local: Tensor
    group: RankGroup
    axis: int  # the dimension that is split
    bounds: Bounds  # empty where `local` is the whole tensor

    @staticmethod
    def __new__(cls: type, local: Tensor, group: RankGroup, axis: int = 0, bounds: Bounds = ()) -> "RowShard":
        shape = resized(local, axis, bounds[-1]) if bounds else local.shape
        self: RowShard = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        vars(self).update(local=local, group=group, axis=axis, bounds=bounds)
        return self

    def __init__(self, *_: object) -> None:
        """Does nothing: `__new__` has set the attributes, and `Tensor.__init__` takes other arguments."""

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Any = (), kwargs: Any = None) -> object:
        from cache_dit.parallel.vae import row_rules  # which imports this module

        name, kwargs = function_name(func), kwargs or {}
        is_property = func.__name__ == "__get__" and name not in _VIEW_PROPERTIES
        if name in _METADATA or is_property or (name in ("__eq__", "__ne__") and isinstance(args[1], str)):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        result = row_rules.apply(name, func, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Function, _: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        group = next(x.group for x in trees.tensors((args, kwargs)).values() if isinstance(x, RowShard))
        whole_args, whole_kwargs = gathered((args, kwargs or {}))
        result = func(*whole_args, **whole_kwargs)
        written = (args[0], whole_args[0]) if is_in_place(func, whole_kwargs) else ((kwargs or {}).get("out"), result)
        if (x := split_among(written[0])) is not None:
            x.local.copy_(fetch_rows(written[1], group, x.axis, spans(x.bounds)))
        elif args and split_among(args[0]) is args[0] and _is_view(result, whole_args[0]):
            vars(args[0]).update(local=whole_args[0], bounds=())  # so that a write to the view reaches it
        return trees.map_tensors(lambda _, x: RowShard(x, group), result)

    def like(self, local: Any, axis: int | None = None, bounds: Bounds = ()) -> Any:
        """Each tensor in `local` as a shard of the same rows, or of those given."""
        where = self.group, self.axis if axis is None else axis, bounds or self.bounds
        return trees.map_tensors(lambda _, x: RowShard(x, *where), local)


def split_rows(x: Tensor, group: RankGroup) -> Tensor:
    """An image or video that every rank has, as a shard of its height."""
    if x.ndim < 4 or x.shape[-2] < group.size:
        return RowShard(x, group)
    bounds = even_bounds(x.shape[-2], group.size)
    return RowShard(fetch_rows(x, group, x.ndim - 2, spans(bounds)), group, x.ndim - 2, bounds)


def gathered(tree: Any) -> Any:
    """`tree` with each shard replaced by the whole, plain tensor."""

    def whole(_: trees.Path, x: Tensor) -> Tensor:
        if not isinstance(x, RowShard):
            return x
        if not x.bounds:
            return x.local
        result, everything = x.local.new_empty(x.shape), [(0, x.bounds[-1])] * x.group.size
        sizes = [*resized(x, x.axis, 0), 1]
        across = sizes.index(max(sizes))  # a quarter at a time, so that the messages take little memory
        for part, local in zip(*(each[..., None].chunk(4, across) for each in (result, x.local)), strict=True):
            part.copy_(fetch_rows(x.like(local), x.group, x.axis, everything))
        return result

    return trees.map_tensors(whole, tree)


def split_among(tree: object) -> Any:
    """The largest tensor in `tree` that is really split, or None."""
    found = [x for x in trees.tensors(tree).values() if isinstance(x, RowShard) and x.bounds]
    return max(found, key=lambda x: x.numel()) if len(found) > 1 else found[0] if found else None


def is_in_place(func: Function, kwargs: dict[str, Any]) -> bool:
    name = func.__name__
    return bool(kwargs.get("inplace")) or name.startswith(("__i", "__setitem")) or re.search("[^_]_$", name) is not None


def _is_view(result: object, x: Tensor) -> bool:
    return any(each.untyped_storage() is x.untyped_storage() for each in trees.tensors(result).values())


def even_bounds(rows: int, size: int) -> Bounds:
    return tuple(rank * rows // size for rank in range(size + 1))


def spans(bounds: Bounds) -> list[tuple[int, int]]:
    return list(itertools.pairwise(bounds))


def fetch_rows(x: Tensor, group: RankGroup, axis: int, wanted: Sequence[tuple[int, int]]) -> Tensor:
    """The rows `wanted[rank]` of `x` as a plain tensor, fetched from the ranks that hold them."""
    return joined(fetch_pieces(x, group, axis, wanted), axis)


def joined(pieces: list[Tensor], axis: int) -> Tensor:
    pieces = [piece for piece in pieces if piece.shape[axis]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def fetch_pieces(x: Tensor, group: RankGroup, axis: int, wanted: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Those rows in three parts: from the ranks before this one, its own, and from the ranks after it."""
    me, everyone = group.rank, range(group.size)
    if not isinstance(x, RowShard) or not x.bounds or x.axis != axis:
        own = gathered(x).narrow(axis, wanted[me][0], wanted[me][1] - wanted[me][0])
        return [own.narrow(axis, 0, 0), own, own.narrow(axis, 0, 0)]

    def overlap(holder: int, rank: int) -> tuple[int, int]:
        start, stop = max(x.bounds[holder], wanted[rank][0]), min(x.bounds[holder + 1], wanted[rank][1])
        return (start - x.bounds[holder], stop - start) if start < stop else (0, 0)

    own = x.local.narrow(axis, *overlap(me, me))
    if not any(overlap(holder, rank)[1] for holder in everyone for rank in everyone if holder != rank):
        return [own.narrow(axis, 0, 0), own, own.narrow(axis, 0, 0)]
    rows = x.local.movedim(axis, 0)
    sent = [rows.narrow(0, *overlap(me, rank)) if rank != me else rows[:0] for rank in everyone]
    counts = [overlap(holder, me)[1] if holder != me else 0 for holder in everyone]
    received = group.all_to_all(torch.cat(sent), everyone, [*map(len, sent)], counts).movedim(0, axis)
    before, after = received.split([sum(counts[:me]), sum(counts[me:])], axis)
    return [before, own, after]
