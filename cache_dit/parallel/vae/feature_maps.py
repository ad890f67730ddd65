"""Operations on a feature map that is sharded along its height, and that need other ranks' rows.

A convolution first fetches its neighbours' border rows, and a group norm combines its statistics over the ranks.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.operations import aligned, rule
from cache_dit.parallel.comm.sharded_tensor import (
    Args,
    Function,
    Kwargs,
    ShardedTensor,
    fetch,
    function_name,
    gathered,
    joined,
    sharded,
    split_of,
)
from cache_dit.parallel.comm.shards import Bounds, Split, even_bounds, resized

_COSTLY = ("conv2d", "conv3d", "scaled_dot_product_attention")


def by_height(x: Tensor, group: RankGroup) -> Tensor:
    """An image or a video, or attention's queries, sharded along the last dimension but one if that is long enough."""
    split = split_of(x)
    if (split and split.dim == -2) or x.ndim < 3 or x.shape[-2] < group.size:
        return x
    return sharded(x, Split(-2, (x.shape[-2],), even_bounds(x.shape[-2], group.size)), group)


class Resharding(TorchFunctionMode):
    """After an operation that had to gather a feature map, the next costly one shards it again."""

    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if args and function_name(func) in _COSTLY:
            args = by_height(args[0], self.group), *args[1:]
        return func(*args, **(kwargs or {}))


def _bounds(x: ShardedTensor) -> Bounds:
    """Empty for a sequence of tokens, to which these rules do not apply."""
    return x.sharding.bounds if x.sharding else ()


@rule("pad")
def _pad(
    func: Function, x: ShardedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> object:
    """Only the first and the last rank pad the height."""
    pad, at, bounds = list(pad), 2 * (x.ndim - 1 - x.split_dim), _bounds(x)
    top, bottom = pad[at : at + 2] or (0, 0)
    if not top and not bottom:
        return x.like(func(x.local, pad, mode, value))
    fewest = min((stop - start for start, stop in itertools.pairwise(bounds)), default=0)
    if not bounds or min(top, bottom) < 0 or mode == "circular" or (mode == "reflect" and max(top, bottom) >= fewest):
        return NotImplemented
    pad[at : at + 2] = top * (x.group.rank == 0), bottom * (x.group.rank == x.group.size - 1)
    bounds = 0, *(bound + top for bound in bounds[1:-1]), bounds[-1] + top + bottom
    return x.like(func(x.local, pad, mode, value), bounds=bounds)


@rule("interpolate")
def _interpolate(
    func: Function, x: ShardedTensor, size: Any = None, scale_factor: Any = None, **options: Any
) -> object:
    """Nearest-neighbour upsampling by a whole factor repeats each row."""
    given, at, bounds = scale_factor if size is None else size, x.split_dim - 2, _bounds(x)
    if not bounds or at < 0 or not options.get("mode", "nearest").startswith("nearest"):
        return NotImplemented
    given = list(given) if isinstance(given, Sequence) else [given] * (x.ndim - 2)
    factor = given[at] if size is None else given[at] / bounds[-1]
    if factor % 1:
        return NotImplemented
    if size is not None:
        given[at] = x.local.shape[x.split_dim] * int(factor)
        size = given
    return x.like(func(x.local, size, scale_factor, **options), bounds=tuple(int(factor) * b for b in bounds))


@rule("conv2d", "conv3d")
def _convolution(
    func: Function, x: ShardedTensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> object:  # fmt: skip
    """Each rank computes an even part of the output's rows, from the input rows that those depend on."""
    if not _bounds(x) or x.split_dim != x.ndim - 2 or isinstance(padding, str):
        return NotImplemented
    stride, padding, dilation = (
        list(value) * ((weight.ndim - 2) // len(value)) if isinstance(value, Sequence) else [value] * (weight.ndim - 2)
        for value in (stride, padding, dilation)
    )
    height, step, pad, reach = x.shape[-2], stride[-2], padding[-2], dilation[-2] * (weight.shape[-2] - 1) + 1
    rows, me = (height + 2 * pad - reach) // step + 1, x.group.rank
    if rows < x.group.size or pad >= reach:
        return NotImplemented
    bounds = even_bounds(rows, x.group.size)
    needed = [(start * step - pad, (stop - 1) * step - pad + reach) for start, stop in itertools.pairwise(bounds)]
    pieces = fetch(x, [(max(start, 0), min(stop, height) - max(start, 0)) for start, stop in needed])
    (start, stop), own = needed[me], pieces[me]
    above, below = (own.new_zeros(resized(own, -2, max(n, 0))) for n in (-start, stop - height))
    before, after = [above, *pieces[:me]], [*pieces[me + 1 :], below]

    def convolve(*parts: Tensor, pad: int = 0) -> Tensor:
        padding[-2] = pad
        return func(joined(parts, -2), *gathered((weight, bias)), stride, padding, dilation, groups)

    if step > reach or own.shape[-2] < 4 * reach:
        return x.like(convolve(*before, own, *after), bounds=bounds)
    # Joining would copy the whole shard. So take zeros for the neighbours' rows, and compute the edges again.
    top, bottom = (sum(part.shape[-2] for part in parts) for parts in (before, after))
    extra = max(math.ceil((bottom - top) / step), 0)  # output rows, since the padding is the same on both sides
    local = convolve(own, pad=top + extra * step).narrow(-2, extra, bounds[me + 1] - bounds[me])
    if top > above.shape[-2]:
        edge = convolve(*before, own[..., : reach - 1, :])
        local[..., : edge.shape[-2], :] = edge
    if bottom > below.shape[-2]:
        inside = (math.ceil(bottom / step) - 1) * step + reach - bottom
        edge = convolve(own[..., own.shape[-2] - inside :, :], *after)
        local[..., -edge.shape[-2] :, :] = edge
    return x.like(local, bounds=bounds)


@rule("group_norm")
def _group_norm(
    func: Function, x: ShardedTensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None,
    eps: float = 1e-5, *_: object,
) -> object:  # fmt: skip
    if not _bounds(x) or x.split_dim < 2:
        return NotImplemented
    grouped = x.local.unflatten(1, (num_groups, -1))  # [batch, group, channel, ...]
    dims = tuple(range(2, grouped.ndim))
    moments = [torch.stack(torch.var_mean(part.float(), dims, correction=0)) for part in grouped.chunk(4, 1)]
    variances, means = x.group.all_gather(torch.cat(moments, 2)).unbind(1)  # [rank, batch, group]
    shares = [(stop - start) / _bounds(x)[-1] for start, stop in itertools.pairwise(_bounds(x))]
    mean = sum(share * each for share, each in zip(shares, means, strict=True))
    variance = sum(share * each for share, each in zip(shares, variances + (means - mean) ** 2, strict=True))
    scale, mean = (each.repeat_interleave(grouped.shape[2], 1) for each in ((variance + eps) ** -0.5, mean))  # type: ignore[union-attr]
    scale = scale if weight is None else scale * gathered(weight)
    shift = -mean * scale if bias is None else gathered(bias) - mean * scale
    shape = *scale.shape, *[1] * (x.ndim - 2)
    return x.like(torch.addcmul(shift.view(shape), x.local, scale.view(shape), out=torch.empty_like(x.local)))


@rule("scaled_dot_product_attention")
def _attention(func: Function, query: ShardedTensor, *args: Any, **options: Any) -> object:
    """Each rank has all the keys and values, and its shard of the queries."""
    options = dict(zip(("key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | options
    if query.split_dim != query.ndim - 2 or options.get("is_causal") or options.get("dropout_p"):
        return NotImplemented
    mask = options.pop("attn_mask", None)
    return query.like(func(query.local, attn_mask=None if mask is None else aligned(mask, query), **gathered(options)))
