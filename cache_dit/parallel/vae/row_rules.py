"""How torch's functions run on a `RowShard`. A rule returns NotImplemented to have the rows gathered instead.

A convolution first fetches the neighbours' border rows, and a group norm combines its statistics over the ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.shards import resized
from cache_dit.parallel.vae.rows import (
    Function,
    RowShard,
    even_bounds,
    fetch_pieces,
    fetch_rows,
    gathered,
    is_in_place,
    joined,
    spans,
    split_among,
)


def apply(name: str, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    rule = _RULES.get(name)
    if rule is None or not args or kwargs.get("out") is not None or "axis" in kwargs:  # numpy's word for `dim`
        return NotImplemented
    if rule not in _SPLITTING and split_among((args, kwargs)) is None:
        return NotImplemented
    return rule(func, *args, **kwargs)


def _aligned(x: Tensor, lead: RowShard) -> Tensor:
    """The part of `x` that broadcasts with this rank's rows of `lead`."""
    axis = x.ndim - (lead.ndim - lead.axis)
    return gathered(x) if axis < 0 or x.shape[axis] == 1 else fetch_rows(x, lead.group, axis, spans(lead.bounds))


def _pointwise(func: Function, *args: Any, **kwargs: Any) -> object:
    in_place = is_in_place(func, kwargs)
    lead = split_among(args[0] if in_place else (args, kwargs))
    if lead is None:
        return NotImplemented
    local_args, local_kwargs = trees.map_tensors(lambda _, x: _aligned(x, lead), (args, kwargs))
    result = func(*local_args, **local_kwargs)
    return lead if in_place else lead.like(result, lead.axis + result.ndim - lead.ndim)


def _dropout(func: Function, x: RowShard, p: float = 0.5, training: bool = True, inplace: bool = False) -> object:
    return NotImplemented if training and p else x


def _cast(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> object:
    """Another tensor among the arguments gives only its dtype and device."""
    args, kwargs = trees.map_tensors(lambda _, other: getattr(other, "local", other), (args, kwargs))
    return x.like(func(x.local, *args, **kwargs)) if isinstance(x, RowShard) else func(x, *args, **kwargs)


def _along(position: int, default: int | None) -> Function:
    """The rule for an operation along the dimensions that its argument `dim` names. The rows must not be among them."""

    def rule(func: Function, x: Any, *args: Any, **kwargs: Any) -> object:
        dim, lead = kwargs.get("dim", args[position] if len(args) > position else default), split_among(x)
        if dim is None or lead is None or trees.tensors((args, kwargs)):
            return NotImplemented
        stacks = func is torch.stack
        dims = [each % (lead.ndim + stacks) for each in ([dim] if isinstance(dim, int) else dim)]
        if not dims or (lead.axis in dims and not stacks):
            return NotImplemented
        result = func(trees.map_tensors(lambda _, part: _aligned(part, lead), x), *args, **kwargs)
        moved = next(iter(trees.tensors(result).values())).ndim - lead.ndim
        earlier = sum(each <= lead.axis for each in dims)
        return lead.like(result, lead.axis + (earlier if moved > 0 else -earlier if moved else 0))

    return rule


def _on_last(dims: Callable[..., int]) -> Function:
    """The rule for an operation on the last few dimensions."""

    def rule(func: Function, x: Tensor, *args: Any, **kwargs: Any) -> object:
        if split_among(x) is None or not isinstance(x, RowShard) or x.axis >= x.ndim - dims(*args):
            return NotImplemented
        return x.like(func(x.local, *gathered(args), **gathered(kwargs)))

    return rule


def _permute(func: Function, x: RowShard, *args: Any, **kwargs: Any) -> object:
    marked = torch.empty([1 + (axis == x.axis) for axis in range(x.ndim)], device="meta")
    return x.like(func(x.local, *args, **kwargs), func(marked, *args, **kwargs).shape.index(2))


def _repeat(func: Function, x: RowShard, *counts: Any) -> object:
    counts = tuple(counts[0]) if isinstance(counts[0], Sequence) else counts
    return x.like(x.local.repeat(counts)) if len(counts) == x.ndim and counts[x.axis] == 1 else NotImplemented


def _reshape(func: Function, x: RowShard, *args: Any, **kwargs: Any) -> object:
    """The rows stay split if they remain the outermost part of one dimension."""
    if trees.tensors((args, kwargs)) or any(isinstance(arg, torch.dtype) for arg in args):
        return NotImplemented
    shape = list(func(torch.empty(x.shape, device="meta"), *args, **kwargs).shape)
    outer, inner = math.prod(x.shape[: x.axis]), math.prod(x.shape[x.axis + 1 :])
    axis = next((at for at, size in enumerate(shape) if size > 1 and math.prod(shape[:at]) == outer), None)
    if axis is None:
        return NotImplemented
    new_inner = math.prod(shape[axis + 1 :])
    step = new_inner // math.gcd(inner, new_inner)  # this many rows must stay together
    bounds = tuple(bound - bound % step for bound in x.bounds)
    if len(set(bounds)) < len(bounds):
        return NotImplemented
    shape[axis] = -1
    local = fetch_rows(x, x.group, x.axis, spans(bounds)).reshape(shape)
    return x.like(local, axis, tuple(bound * inner // new_inner for bound in bounds))


def _index(func: Function, x: Tensor, index: Any) -> object:
    index = list(index) if isinstance(index, tuple) else [index]
    basic = all(item is None or item is ... or type(item) in (int, slice) for item in index)
    if not basic or not isinstance(x, RowShard):
        return NotImplemented
    index += [] if ... in index else [...]
    at, named = index.index(...), sum(type(item) in (int, slice) for item in index)
    index[at : at + 1] = [slice(None)] * (x.ndim - named)
    ours = [at for at, item in enumerate(index) if item is not None][x.axis]
    if index[ours] != slice(None):
        return NotImplemented
    return x.like(x.local[tuple(index)], sum(type(item) is not int for item in index[:ours]))


def _pad(func: Function, x: RowShard, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> object:
    """Only the first and the last rank pad the rows."""
    pad, at = list(pad), 2 * (x.ndim - 1 - x.axis)
    top, bottom = pad[at : at + 2] or (0, 0)
    fewest = min(stop - start for start, stop in spans(x.bounds))
    if min(top, bottom) < 0 or mode == "circular" or (mode == "reflect" and max(top, bottom) >= fewest):
        return NotImplemented
    if top or bottom:
        pad[at : at + 2] = top * (x.group.rank == 0), bottom * (x.group.rank == x.group.size - 1)
    bounds = 0, *(bound + top for bound in x.bounds[1:-1]), x.bounds[-1] + top + bottom
    return x.like(func(x.local, pad, mode, value), bounds=bounds)


def _interpolate(func: Function, x: RowShard, size: Any = None, scale_factor: Any = None, **options: Any) -> object:
    """Nearest-neighbour upsampling by a whole factor repeats each row."""
    given, at = scale_factor if size is None else size, x.axis - 2
    given = list(given) if isinstance(given, Sequence) else [given] * (x.ndim - 2)
    factor = given[at] if size is None else given[at] / x.bounds[-1]
    if at < 0 or factor % 1 or not options.get("mode", "nearest").startswith("nearest"):
        return NotImplemented
    if size is not None:
        given[at] = x.local.shape[x.axis] * int(factor)
        size = given
    return x.like(func(x.local, size, scale_factor, **options), bounds=tuple(int(factor) * b for b in x.bounds))


def _convolution(
    func: Function, x: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> object:  # fmt: skip
    """Each rank computes an even share of the output's rows, from the input rows that those depend on."""
    if not isinstance(x, RowShard) or isinstance(padding, str) or split_among((weight, bias)) is not None:
        return NotImplemented
    stride, padding, dilation = (
        list(value) * ((weight.ndim - 2) // len(value)) if isinstance(value, Sequence) else [value] * (weight.ndim - 2)
        for value in (stride, padding, dilation)
    )
    height, step, pad, reach = x.shape[-2], stride[-2], padding[-2], dilation[-2] * (weight.shape[-2] - 1) + 1
    rows, axis, group = (height + 2 * pad - reach) // step + 1, x.ndim - 2, x.group
    if rows < group.size or pad >= reach:
        return NotImplemented
    bounds = even_bounds(rows, group.size)
    needed = [(start * step - pad, (stop - 1) * step - pad + reach) for start, stop in spans(bounds)]
    before, own, after = fetch_pieces(x, group, axis, [(max(start, 0), min(stop, height)) for start, stop in needed])
    start, stop = needed[group.rank]
    above, below = (own.new_zeros(resized(own, axis, max(n, 0))) for n in (-start, stop - height))

    def convolve(*pieces: Tensor, pad: int = 0) -> Tensor:
        padding[-2] = pad
        return func(joined([*pieces], axis), *gathered((weight, bias)), stride, padding, dilation, groups)

    if step > reach or own.shape[-2] < 4 * reach:
        return RowShard(convolve(above, before, own, after, below), group, axis, bounds)
    # Joining would copy the whole shard. So take zeros for the neighbours' rows, and compute the edges again.
    top, bottom = above.shape[-2] + before.shape[-2], after.shape[-2] + below.shape[-2]
    extra = max(math.ceil((bottom - top) / step), 0)  # output rows, since the padding is the same on both sides
    local = convolve(own, pad=top + extra * step).narrow(axis, extra, bounds[group.rank + 1] - bounds[group.rank])
    if before.shape[-2]:
        edge = convolve(above, before, own[..., : reach - 1, :])
        local[..., : edge.shape[-2], :] = edge
    if after.shape[-2]:
        inside = (math.ceil(bottom / step) - 1) * step + reach - bottom
        edge = convolve(own[..., own.shape[-2] - inside :, :], after, below)
        local[..., -edge.shape[-2] :, :] = edge
    return RowShard(local, group, axis, bounds)


def _group_norm(
    func: Function, x: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> object:
    if func is not F.group_norm or split_among(x) is None or not isinstance(x, RowShard) or x.axis < 2:
        return NotImplemented
    grouped = x.local.unflatten(1, (num_groups, -1))  # [batch, group, channel, ...]
    dims = tuple(range(2, grouped.ndim))
    moments = [torch.stack(torch.var_mean(part.float(), dims, correction=0)) for part in grouped.chunk(4, 1)]
    variances, means = x.group.all_gather(torch.cat(moments, 2)).unbind(1)  # [rank, batch, group]
    shares = [(stop - start) / x.bounds[-1] for start, stop in spans(x.bounds)]
    mean = sum(share * each for share, each in zip(shares, means, strict=True))
    variance = sum(share * each for share, each in zip(shares, variances + (means - mean) ** 2, strict=True))
    scale, mean = (each.repeat_interleave(grouped.shape[2], 1) for each in ((variance + eps) ** -0.5, mean))  # type: ignore[union-attr]
    scale = scale if weight is None else scale * gathered(weight)
    shift = -mean * scale if bias is None else gathered(bias) - mean * scale
    shape = *scale.shape, *[1] * (x.ndim - 2)
    return x.like(torch.addcmul(shift.view(shape), x.local, scale.view(shape), out=torch.empty_like(x.local)))


def _attention(func: Function, *args: Any, **options: Any) -> object:
    """Each rank has all keys and values, and a share of the queries."""
    options = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | options
    query, mask = options.pop("query"), options.pop("attn_mask", None)
    if not isinstance(query, RowShard) or query.shape[-2] < query.group.size or options.get("is_causal"):
        return NotImplemented
    axis, group = query.ndim - 2, query.group
    bounds = query.bounds if query.bounds and query.axis == axis else even_bounds(query.shape[-2], group.size)
    lead = RowShard(fetch_rows(query, group, axis, spans(bounds)), group, axis, bounds)
    return lead.like(func(lead.local, attn_mask=None if mask is None else _aligned(mask, lead), **gathered(options)))


_ARITHMETIC = ["add", "sub", "mul", "div", "truediv", "pow", "neg", "clamp", "clip", "sqrt", "rsqrt", "exp", "abs"]
_ARITHMETIC += ["square", "tanh", "sigmoid", "silu", "relu", "gelu", "leaky_relu", "elu", "mish", "relu6"]
_CASTS = ["to", "type_as", "float", "half", "bfloat16", "contiguous", "clone", "detach", "zeros_like", "ones_like"]
_RULES: dict[str, Function] = {
    **{form.format(name): _pointwise for name in _ARITHMETIC for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")},
    **dict.fromkeys(_CASTS, _cast),
    **dict.fromkeys(["view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze"], _reshape),
    **dict.fromkeys(["permute", "transpose", "movedim"], _permute),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack", "unbind"], _along(0, 0)),
    **dict.fromkeys(["chunk", "split"], _along(1, 0)),
    **dict.fromkeys(["mean", "sum"], _along(0, None)),
    **dict.fromkeys(["layer_norm", "rms_norm"], _on_last(lambda shape, *_: len(shape))),
    **dict.fromkeys(["linear", "avg_pool1d"], _on_last(lambda *_: 1)),
    "repeat_interleave": _along(1, None),
    "normalize": _along(1, 1),
    "repeat": _repeat,
    "__getitem__": _index,
    "dropout": _dropout,
    "pad": _pad,
    "interpolate": _interpolate,
    "group_norm": _group_norm,
    "conv2d": _convolution,
    "conv3d": _convolution,
    "scaled_dot_product_attention": _attention,
}
_SPLITTING = (_convolution, _attention)  # these also split a tensor that every rank has whole
