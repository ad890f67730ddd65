"""A tensor that has the full shape, but stores one rank's shard. Every operation on it gives one process's result.

One that has a rule in the table runs on the shard. Any other gathers the tensor first, which is slower but always
right. So every rank must do the same with it.
"""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.models import internals
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.shards import Bounds, Shard, Span, Split, count, resized

# What torch passes to `__torch_function__`.
Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Tree = TypeVar("_Tree")

# The table of operations, by name, which `operations` fills. A rule takes the function and its arguments, and may
# return NotImplemented to have them gathered.
RULES: dict[str, Function] = {}
METADATA = {"shape", "dtype", "device", "layout", "ndim", "size", "dim", "numel", "__len__", "element_size", "nbytes"}
METADATA |= {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "get_device", "is_floating_point", "is_complex"}
METADATA |= {"requires_grad", "grad_fn", "is_inference", "is_contiguous", "__hash__"}
_MEMORY = {"data_ptr", "untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}
_IN_PLACE = r".*[^_]_|__(set|setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or|[lr]shift))__"
_writes = functools.cache(lambda name: re.fullmatch(_IN_PLACE, name) is not None)


class ShardedTensor(Tensor):
    local: Tensor
    sharding: Split | None  # None for a view that no rule could make, which is taken from its gathered base
    group: RankGroup
    full_shape: torch.Size
    _view_of: "tuple[ShardedTensor, Callable[[], Tensor]] | None" = None  # of such a view, and how to take it again
    _full: tuple[int, Tensor] | None = None  # as last gathered, and the group's count of writes at that time

    # These are read so often that going through `__torch_function__` would show in the host's time.
    shape = property(operator.attrgetter("full_shape"))
    ndim = property(operator.attrgetter("local.ndim"))

    @staticmethod
    def __new__(cls: type, local: Tensor, sharding: Split | None, group: RankGroup) -> "ShardedTensor":
        shape = torch.Size(resized(local, sharding.dim, sum(sharding.layout))) if sharding else local.shape
        self: ShardedTensor = internals.tensor_without_storage(cls, shape, local)
        vars(self).update(local=local, sharding=sharding, group=group, full_shape=shape)
        return self

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        name, kwargs = function_name(func), kwargs or {}
        if name in METADATA or (name in ("__eq__", "__ne__") and isinstance(args[1], str | None)):
            with internals.as_plain_tensors():
                return func(*args, **kwargs)
        rule = RULES.get(name) if args and kwargs.get("out") is None and "axis" not in kwargs else None
        if rule is None or (result := rule(func, *args, **kwargs)) is NotImplemented:
            return _on_full_tensors(func, args, kwargs)
        if is_in_place(func, kwargs):
            args[0].group.writes += 1
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Function, _: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return _on_full_tensors(func, args, kwargs or {})

    @property
    def split_dim(self) -> int:
        """The sharded dimension, counted from the front."""
        assert self.sharding
        return len(self.full_shape) + self.sharding.dim

    def like(self, local: Any, dim: int | None = None, bounds: Bounds = ()) -> Any:
        """A tensor or several, sharded as this one is, or along `dim` counted from the front, or at `bounds`."""
        assert self.sharding
        own, layout, bounds = (self.sharding.dim, bounds[-1:], bounds) if bounds else self.sharding
        if isinstance(local, tuple | list):
            return type(local)(self.like(x, dim, bounds) for x in local)
        return ShardedTensor(local, Split(own if dim is None else dim - local.ndim, layout, bounds), self.group)


@functools.lru_cache(1024)
def function_name(func: Function) -> str:
    """The name of a torch function, method or property. An operator has none: a library may give it any meaning."""
    if "_ops" in (getattr(func, "__module__", None) or "").split("."):
        return ""
    return getattr(func, "__self__").__name__ if func.__name__ == "__get__" else func.__name__  # noqa: B009


def is_in_place(func: Function, kwargs: Kwargs) -> bool:
    """Whether the call writes into its first argument."""
    return _writes(function_name(func)) or bool(kwargs.get("inplace"))


def split_of(x: object) -> Split | None:
    return x.sharding if isinstance(x, ShardedTensor) else None


def sharded(x: Tensor, split: Split, group: RankGroup) -> ShardedTensor:
    """Any tensor, split in this way."""
    if isinstance(x, ShardedTensor) and x.sharding == split:
        return x
    result = ShardedTensor(local_shard(x, split, group.shard), split, group)
    result._full = None if isinstance(x, ShardedTensor) else (group.writes, x)
    return result


def local_shard(x: Tensor, split: Split, shard: Shard) -> Tensor:
    """This rank's shard of any tensor."""
    if isinstance(x, ShardedTensor) and x.sharding:
        if x.sharding == split:
            return x.local
        if split.bounds and x.sharding.bounds and x.sharding.dim == split.dim:
            wanted = [Shard(rank, shard.size).spans(split)[0] for rank in range(shard.size)]
            return joined(fetch(x, wanted), split.dim)
    return shard.take(full_tensor(x), split)


def gathered(tree: _Tree) -> _Tree:
    return trees.map_tensors(lambda _, x: full_tensor(x), tree)


def full_tensor(x: Tensor) -> Tensor:
    """All of `x`, as a plain tensor. It is gathered again only after a write, which may have gone through any view."""
    if not isinstance(x, ShardedTensor):
        return x
    if x._full is None or x._full[0] != x.group.writes:
        x._full = x.group.writes, x._view_of[1]() if x._view_of else _all_gather(x)
    return x._full[1]


def _all_gather(x: ShardedTensor) -> Tensor:
    """Its dimensions keep their order in memory, which decides whether a later `reshape` copies."""
    sync.keep_in_step(x.group, f"a use of all of a {list(x.shape)} tensor")
    x.group.gathers += 1
    local, pieces = x.local, fetch(x, [(0, x.full_shape[x.split_dim])] * x.group.size)
    order = sorted(range(local.ndim), key=lambda dim: (-local.stride()[dim], local.shape[dim] == 1))
    full = local.new_empty([x.full_shape[dim] for dim in order]).movedim(tuple(range(local.ndim)), order)
    for part, piece in zip(full.split([y.shape[x.split_dim] for y in pieces], x.split_dim), pieces, strict=True):
        part.copy_(piece)
    return full


def fetch(x: ShardedTensor, wanted: Sequence[Span]) -> list[Tensor]:
    """Each rank gets its `wanted` span of `x`, in order, as a piece from each rank for each segment. Some are empty."""
    assert x.sharding
    split, group, dim = x.sharding, x.group, x.split_dim
    me, everyone = group.rank, range(group.size)

    def overlaps(holder: int, rank: int) -> list[Span]:
        """For each segment, the part of the holder's shard that the rank wants."""
        shard, found, offset = Shard(holder, group.size), [], 0
        for (start, owned), (_, held) in zip(shard.spans(split, False), shard.spans(split), strict=True):
            low, high = max(start, wanted[rank][0]), min(start + owned, sum(wanted[rank]))
            found.append((offset + low - start, high - low) if low < high else (0, 0))
            offset += held
        return found

    local = x.local.movedim(dim, 0)
    sent, arriving = (
        [overlaps(*pair) if pair != (me, me) else [(0, 0)] * len(split.layout) for pair in pairs]
        for pairs in ([(me, rank) for rank in everyone], [(holder, me) for holder in everyone])
    )
    message = torch.cat([local.narrow(0, *span) for spans in sent for span in spans])
    if any(count(overlaps(holder, rank)) for holder in everyone for rank in everyone if holder != rank):
        message = group.all_to_all(message, everyone, [*map(count, sent)], [*map(count, arriving)])
    pieces, segments = list(message.split([n for spans in arriving for _, n in spans])), len(split.layout)
    pieces[me * segments : (me + 1) * segments] = [local.narrow(0, *span) for span in overlaps(me, me)]
    return [piece.movedim(0, dim) for segment in range(segments) for piece in pieces[segment::segments]]


def joined(pieces: Iterable[Tensor], dim: int) -> Tensor:
    """`torch.cat`, with no copy if only one piece is not empty."""
    kept = [piece for piece in pieces if piece.shape[dim]]
    return kept[0] if len(kept) == 1 else torch.cat(kept, dim)


def _on_full_tensors(func: Function, args: Args, kwargs: Kwargs) -> object:
    """An operation that has no rule. What it writes goes back into the shards, and its views stay tied to them."""
    name = function_name(func)
    if name in _MEMORY:
        raise Unshardable(f"hands a tensor's memory ({name}) to code outside torch; make that a torch custom operator")

    def run() -> object:
        return func(*gathered(args), **gathered(kwargs))

    def tied(path: trees.Path, y: Tensor) -> Tensor:
        base = next((x for x in given if full_tensor(x).untyped_storage() is y.untyped_storage()), None)
        if base is None or y is full_tensor(base):
            return y if base is None else base
        view = ShardedTensor(y, None, base.group)
        view._view_of, view._full = (base, lambda: trees.tensors(run())[path]), (base.group.writes, y)
        return view

    given = _sharded_in((args, kwargs))
    result = trees.map_tensors(tied, run())
    written = given if not name else _sharded_in((args[:1] if is_in_place(func, kwargs) else (), kwargs.get("out")))
    for x, full in [(x, full_tensor(x)) for x in map(_stored, written)]:
        if x.sharding is None or full.shape != x.full_shape:
            raise Unshardable(f"changes a tensor's shape in place, with {name}")
        x.local.copy_(x.group.shard.take(full, x.sharding))
        x.group.writes += 1
        x._full = x.group.writes, full
    return result


def _sharded_in(tree: object) -> list[ShardedTensor]:
    return [x for x in trees.tensors(tree).values() if isinstance(x, ShardedTensor)]


def _stored(x: ShardedTensor) -> ShardedTensor:
    """The tensor whose shard holds the values of `x`."""
    return _stored(x._view_of[0]) if x._view_of else x
