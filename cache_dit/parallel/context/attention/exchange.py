"""Attention over every rank's keys: Ulysses along a row of the group, and ring down a column.

See DeepSpeed-Ulysses (arXiv:2309.14509), Ring Attention (arXiv:2310.01889) and their combination, USP
(arXiv:2405.07719). Tensors are [batch, tokens, heads, dim], and masks [batch, heads, queries, keys].
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.shards import Layout, Shard, Span, Split, count, resized, select_spans, unexpanded
from cache_dit.parallel.context.attention.kernels import TORCH_BACKENDS, Kernel


class _RowTokens(NamedTuple):
    """The tokens that the ranks of one row hold between them."""

    lengths: list[int]  # on each rank
    spans: list[Span]  # in the sequence's order
    layout: Layout
    arrival: tuple[Span, ...]  # as they arrive: rank by rank


@functools.lru_cache(256)
def _row_tokens(layout: Layout, row: range, size: int, with_copies: bool) -> _RowTokens:
    by_rank = [(Shard.held if with_copies else Shard.owned)(Shard(rank, size), layout) for rank in row]
    arrival = tuple(span for spans in by_rank for span in spans)
    merged: list[Span] = []
    for start, length in sorted(span for span in arrival if span[1]):
        if merged and sum(merged[-1]) == start:
            start, length = merged[-1][0], merged.pop()[1] + length
        merged.append((start, length))
    return _RowTokens([*map(count, by_rank)], merged or [(0, 0)], layout, arrival)


@functools.lru_cache(32)
def _sorting(arrival: tuple[Span, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Indices that put tokens from their order of arrival into the sequence's, and back."""
    order = torch.cat([torch.arange(start, start + n, device=device) for start, n in arrival]).argsort(stable=True)
    return order, order.argsort()


def attend(
    group: RankGroup, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rows: Layout | None, keys: Layout | None,
    kernel: Kernel,
) -> Tensor:  # fmt: skip
    """This rank's rows of the full attention, from its shards of q, k and v and the full mask.

    `rows` and `keys` say how the queries and the keys are sharded. None means that every rank has them all.
    """
    if mask is not None:
        mask = unexpanded(mask, (2,))
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
    if not rows or not keys:  # as in cross-attention
        return kernel(q, k, v, _narrowed(mask, 2, group.shard.held(rows)) if rows else mask)
    row, heads = group.rows[group.row], q.shape[2]
    queries, own_keys = _row_tokens(rows, row, group.size, True), _row_tokens(keys, row, group.size, False)
    if min(keys) < group.size:
        k, v = (group.shard.without_copies(x, Split(1, keys)) for x in (k, v))
    # Plain attention does not care for the order of tokens. A mask does, as may a backend that we do not know.
    in_order = mask is not None or kernel.backend not in TORCH_BACKENDS
    if len(row) > 1:
        k, v = _ungrouped(k, heads), _ungrouped(v, heads)
        if queries == own_keys:
            q, k, v = _tokens_to_heads(group, (q, k, v), queries, in_order)
        else:
            (q,) = _tokens_to_heads(group, (q,), queries, in_order)
            k, v = _tokens_to_heads(group, (k, v), own_keys, in_order)
    if mask is not None:
        first = min(heads, group.column * -(-heads // len(row)))
        mask = _narrowed(_narrowed(mask, 1, [(first, q.shape[2])]), 2, queries.spans)

    if not q.shape[2]:  # more ranks than heads; the rest of this column has none either
        out = q
    elif len(group.rows) > 1:
        out = _ring(group, q, k, v, mask, keys, kernel)
    else:
        out = kernel(q, k, v, mask)
    del q, k, v
    return _heads_to_tokens(group, out, queries, in_order, heads) if len(row) > 1 else out


def _narrowed(mask: Tensor | None, dim: int, spans: Sequence[Span]) -> Tensor | None:
    """Those spans of a mask, unless it broadcasts along `dim`."""
    return mask if mask is None or mask.shape[dim] == 1 else select_spans(mask, dim, spans)


def _tokens_to_heads(
    group: RankGroup, tensors: Sequence[Tensor], tokens: _RowTokens, in_order: bool
) -> Sequence[Tensor]:
    """One all-to-all, from all heads of this rank's tokens to this rank's heads of the row's tokens."""
    ranks, (batch, length, heads, dim) = len(tokens.lengths), tensors[0].shape
    each = -(-heads // ranks)
    if heads % ranks:
        tensors = [F.pad(x, (0, 0, 0, -heads % ranks)) for x in tensors]
    x = torch.stack([x.view(batch, length, ranks, each, dim).transpose(0, 2) for x in tensors], 2)
    # [ranks * tokens, qkv, batch, heads, dim]: what arrives from each rank then lies end to end, with no further copy
    x = group.all_to_all(x.flatten(0, 1), group.rows[group.row], [length] * ranks, tokens.lengths)
    if in_order and len(tokens.layout) > 1:
        x = x.index_select(0, _sorting(tokens.arrival, x.device)[0])
    if heads % ranks:
        x = x.narrow(3, 0, max(0, min(each, heads - group.column * each)))
    return x.transpose(0, 2).unbind(1)


def _heads_to_tokens(group: RankGroup, x: Tensor, tokens: _RowTokens, in_order: bool, heads: int) -> Tensor:
    """The inverse of `_tokens_to_heads`, for attention's output."""
    ranks, length, (batch, _, own, dim) = len(tokens.lengths), tokens.lengths[group.column], x.shape
    each, x = -(-heads // ranks), x.transpose(0, 1)
    if own < each:
        x = F.pad(x, (0, 0, 0, each - own))
    if in_order and len(tokens.layout) > 1:
        x = x.index_select(0, _sorting(tokens.arrival, x.device)[1])
    x = group.all_to_all(x, group.rows[group.row], tokens.lengths, [length] * ranks)
    x = x.view(ranks, length, batch, each, dim).transpose(0, 2).flatten(2, 3)
    return x.narrow(2, 0, heads) if heads % ranks else x


def _ungrouped(x: Tensor, heads: int) -> Tensor:
    """Keys or values with one head for each query head."""
    return x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)


def _ring(
    group: RankGroup, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keys: Layout, kernel: Kernel
) -> Tensor:
    """Attend to each row's keys in turn while the next row's are on their way."""
    kv = torch.stack([k, v])  # not in the caller, where Python 3.10 would keep it alive until we return
    out = torch.zeros_like(q, dtype=torch.promote_types(q.dtype, torch.float32))
    lse, heads = out.new_full(out.shape[:3], -torch.inf), q.shape[2]
    rows = [group.rows[group.row - step] for step in range(len(group.rows))]
    chunks = [_row_tokens(keys, row, group.size, False).spans for row in rows]
    for chunk, following in zip(chunks, [*chunks[1:], None], strict=True):
        arrival = group.ring_send_recv(kv, resized(kv, 2, count(following))) if following else None
        try:
            if count(chunk):
                part, part_lse = kernel.with_lse(
                    q, _ungrouped(kv[0], heads), _ungrouped(kv[1], heads), _narrowed(mask, 3, chunk)
                )
                lse = torch.logaddexp(lse, part_lse.to(lse.dtype))
                weight = (part_lse - lse).exp().masked_fill_(part_lse.isneginf(), 0)
                out.lerp_(part.to(out.dtype), weight.unsqueeze(3))
                del part
        finally:  # a transfer that is dropped would block the next collective
            if arrival:
                kv = arrival()
    return out.to(q.dtype)
