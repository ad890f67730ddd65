"""What the model's own `forward` holds between blocks: a tensor of the whole shape that stores one rank's tokens.

Operations known to treat each token alone (ControlNet's additions, joining text to image, the output layers) run on
the share. Anything else gathers the whole tensor first, so it is slower but cannot be wrong.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.mesh import Mesh
from cache_dit.parallel.shares import Share, Split, count, resized

_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "numel", "__len__"}
_METADATA |= {"is_floating_point", "is_complex"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "neg", "clip", "clamp", "sqrt", "rsqrt", "silu", "tanh"}
_COPIES = {"to", "type_as", "float", "contiguous", "clone"}
_ON_FEATURES = {"linear", "layer_norm", "rms_norm", "mean"}


class Sharded(Tensor):
    local: Tensor
    cut: Split
    mesh: Mesh
    _whole: Tensor | None
    _view_of: "tuple[Sharded, Any] | None"

    @staticmethod
    def __new__(cls: type, local: Tensor, cut: Split, mesh: Mesh) -> "Sharded":
        shape = resized(local, cut.dim, sum(cut.layout))
        self: Sharded = Tensor._make_wrapper_subclass(cls, shape, dtype=local.dtype, device=local.device)
        vars(self).update(local=local, cut=cut, mesh=mesh, _whole=None, _view_of=None)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        args, kwargs = trees.map_tensors(lambda _, x: x if split_of(x) else whole(x), (args, kwargs))
        rule = _RULES.get(name)
        result = rule(func, args, kwargs) if rule and not trees.tensors(kwargs.get("out")) else NotImplemented
        return cls.__torch_dispatch__(func, types, args, kwargs) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = gathered((args, kwargs or {}))
        return func(*args, **kwargs)


def split_of(x: Any) -> Split | None:
    """None for a plain tensor, and for one that was gathered: it may have been written to since."""
    if not isinstance(x, Sharded) or x._whole is not None or (x._view_of and not split_of(x._view_of[0])):
        return None
    return x.cut


def gathered(tree: Any) -> Any:
    return trees.map_tensors(lambda _, x: whole(x), tree)


def whole(x: Tensor) -> Tensor:
    if not isinstance(x, Sharded):
        return x
    if x._view_of:
        return whole(x._view_of[0])[x._view_of[1]]
    if x._whole is None:
        mesh, (dim, layout) = x.mesh, x.cut
        mesh.gathers += 1
        owned = [Share(rank, mesh.size).owned(layout) for rank in range(mesh.size)]
        mine = mesh.share.without_copies(x.local, x.cut)
        shapes = [resized(mine, dim, count(spans)) for spans in owned]
        shares = mesh.trade(mine.expand(mesh.size, *mine.shape), dict.fromkeys(range(mesh.size), 1), shapes)
        runs = [share.split([n for _, n in spans], dim) for share, spans in zip(shares, owned, strict=True)]
        x._whole = torch.cat([piece for run in zip(*runs, strict=True) for piece in run], dim)
    return x._whole


def local(x: Tensor, split: Split, share: Share) -> Tensor:
    """This rank's share of any tensor."""
    return x.local if isinstance(x, Sharded) and split_of(x) == split else share.take(whole(x), split)


def _broadcast(x: Tensor, like: Sharded) -> Tensor:
    spans_tokens = x.ndim >= -like.cut.dim and x.shape[like.cut.dim] > 1
    return local(x, like.cut, like.mesh.share) if spans_tokens else whole(x)


def _first(tree: Any) -> Sharded | None:
    return next((x for x in trees.tensors(tree).values() if isinstance(x, Sharded)), None)


def _like(x: Sharded, result: Tensor) -> Sharded:
    return x if result is x.local else Sharded(result, x.cut, x.mesh)


def _arithmetic(func: Any, args: Any, kwargs: Any, in_place: bool = False) -> Any:
    x = _first(args[:1] if in_place or kwargs.get("inplace") else args)
    operands = trees.tensors((args, kwargs)).values()
    if x is None or any(y.shape[x.cut.dim] not in (1, sum(x.cut.layout)) for y in operands if y.ndim >= -x.cut.dim):
        return NotImplemented
    args, kwargs = trees.map_tensors(lambda _, y: y.local if y is x else _broadcast(y, x), (args, kwargs))
    return _like(x, func(*args, **kwargs))


def _unary(func: Any, args: Any, kwargs: Any) -> Any:
    x = _first(args[:1])
    return NotImplemented if x is None else _like(x, func(x.local, *gathered(args[1:]), **gathered(kwargs)))


def _copy(func: Any, args: Any, kwargs: Any) -> Any:
    """Any other tensor only lends its dtype and device."""
    others = trees.map_tensors(lambda _, y: y.local if isinstance(y, Sharded) else y, args[1:])
    return _unary(func, (args[0], *others), kwargs) if split_of(args[0]) else func(args[0], *others, **kwargs)


def _on_features(func: Any, args: Any, kwargs: Any) -> Any:
    if func.__name__ == "mean" and (args[1:], kwargs) != ((-1,), {"keepdim": True}):
        return NotImplemented
    if func.__name__.endswith("norm") and (len(args) < 2 or len(args[1]) > 1):
        return NotImplemented
    if func.__name__ == "linear" and (len(args) < 2 or args[1].ndim != 2):
        return NotImplemented
    return _unary(func, args, kwargs)


def _cat(func: Any, args: Any, kwargs: Any) -> Any:
    x = _first(args[:1])
    if x is None or any(y.ndim != x.ndim for y in args[0]):
        return NotImplemented
    dim = (args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))) % x.ndim - x.ndim
    cuts = [x.cut] * len(args[0])
    if dim == x.cut.dim:
        cuts = [y.cut if split_of(y) and y.cut.dim == dim else Split(dim, (y.shape[dim],)) for y in args[0]]
    layout = sum((cut.layout for cut in cuts), ()) if dim == x.cut.dim else x.cut.layout
    joined = torch.cat([local(y, cut, x.mesh.share) for y, cut in zip(args[0], cuts, strict=True)], dim)
    return Sharded(joined, Split(x.cut.dim, layout), x.mesh)


def _slice(func: Any, args: Any, kwargs: Any) -> Any:
    """A view, where the slices take whole runs of tokens."""
    x, index = _first(args[:1]), list(args[1]) if isinstance(args[1], tuple) else [args[1]]
    if x is None or not all(isinstance(part, slice) or part is ... for part in index):
        return NotImplemented
    gap = index.index(...) if ... in index else len(index)
    index = [*index[:gap], *[slice(None)] * (x.ndim - len(index) + (... in index)), *index[gap + 1 :]]
    dim, layout = x.cut
    edges = [0, *itertools.accumulate(layout)]
    start, stop, step = index[dim].indices(edges[-1])
    if step != 1 or start >= stop or start not in edges or stop not in edges:
        return NotImplemented
    first, last = edges.index(start), edges.index(stop)
    held = x.mesh.share.held(layout)
    index[dim] = slice(count(held[:first]), count(held[:last]))
    view = Sharded(x.local[tuple(index)], Split(dim, layout[first:last]), x.mesh)
    view._view_of = x, args[1]
    return view


def _assign(func: Any, args: Any, kwargs: Any) -> Any:
    view = _slice(func, args, kwargs)
    if view is NotImplemented or not isinstance(args[2], Tensor) or args[2].ndim > view.ndim:
        return NotImplemented
    return NotImplemented if _arithmetic(Tensor.copy_, (view, args[2]), {}, True) is NotImplemented else None


_RULES: dict[str, Callable[..., Any]] = {
    **{form.format(name): _arithmetic for name in _ARITHMETIC for form in ("{}", "__{}__", "__r{}__")},
    **{
        form.format(name): functools.partial(_arithmetic, in_place=True)
        for name in _ARITHMETIC
        for form in ("{}_", "__i{}__")
    },
    **dict.fromkeys(_COPIES, _copy),
    **dict.fromkeys(_ON_FEATURES, _on_features),
    **{"cat": _cat, "concat": _cat, "__getitem__": _slice, "__setitem__": _assign},
}
