"""Which part of a tensor each rank holds. Shards follow from the shapes alone, so no sizes are ever sent."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Layout = tuple[int, ...]  # the lengths of a sequence's segments, such as (text, image); each is sharded by itself
Span = tuple[int, int]  # start, length
Bounds = tuple[int, ...]  # rank r holds the part from bounds[r] up to bounds[r + 1], which is never empty


class Split(NamedTuple):
    """How a tensor is sharded. `dim` counts from the end, as broadcasting does."""

    dim: int
    layout: Layout
    bounds: Bounds = ()  # only for a feature map, whose shards padding and upsampling make uneven


class Shard(NamedTuple):
    """One rank's part of any sequence."""

    rank: int
    size: int

    def owned(self, layout: Layout) -> list[Span]:
        """This rank's part of each segment. Between them, the ranks own each token once."""
        spans, offset = [], 0
        for segment in layout:
            start, stop = self.rank * segment // self.size, (self.rank + 1) * segment // self.size
            spans.append((offset + start, stop - start))
            offset += segment
        return spans

    @functools.lru_cache(1024)  # noqa: B019
    def held(self, layout: Layout) -> list[Span]:
        """Like `owned`, but with a copy of a neighbour's token in place of an empty span, which models cannot take."""
        return [(start, length or min(n, 1)) for (start, length), n in zip(self.owned(layout), layout, strict=True)]

    @functools.lru_cache(1024)  # noqa: B019
    def length(self, layout: Layout) -> int:
        return count(self.held(layout))

    def spans(self, split: Split, with_copies: bool = True) -> list[Span]:
        """`held` or `owned`, for any split."""
        if split.bounds:
            return [(split.bounds[self.rank], split.bounds[self.rank + 1] - split.bounds[self.rank])]
        return self.held(split.layout) if with_copies else self.owned(split.layout)

    def take(self, whole: Tensor, split: Split) -> Tensor:
        return select_spans(whole, split.dim, self.spans(split))

    def without_copies(self, local: Tensor, split: Split) -> Tensor:
        """Drop the tokens that this rank holds but does not own."""
        if min(split.layout) >= self.size:
            return local
        segments = local.split([length for _, length in self.held(split.layout)], split.dim)
        kept = [x.narrow(split.dim, 0, n) for x, (_, n) in zip(segments, self.owned(split.layout), strict=True)]
        return torch.cat(kept, split.dim)


def even_bounds(length: int, size: int) -> Bounds:
    return tuple(rank * length // size for rank in range(size + 1))


def count(spans: Iterable[Span]) -> int:
    return sum(length for _, length in spans)


def select_spans(x: Tensor, dim: int, spans: Iterable[Span]) -> Tensor:
    pieces = [x.narrow(dim, *span) for span in spans]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def unexpanded(x: Tensor, dims: Iterable[int]) -> Tensor:
    """A view without the repeats that `expand` made along `dims`, which any copy would write out."""
    for dim in dims:
        if not x.stride(dim) and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x


def resized(x: Tensor, dim: int, length: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[dim] = length
    return tuple(shape)
