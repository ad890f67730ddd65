"""Which tokens each rank holds. Every rank can work out every share from the lengths, so sizes never travel."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Layout = tuple[int, ...]  # the lengths of the runs that a sequence joins, such as (text, image); each is shared out
Span = tuple[int, int]  # start, length


class Split(NamedTuple):
    """How a tensor's tokens are shared out. `dim` counts from the end, as broadcasting does."""

    dim: int
    layout: Layout


class Share(NamedTuple):
    rank: int
    size: int

    def owned(self, layout: Layout) -> list[Span]:
        """This rank's part of each run. Between them, the ranks own each token once."""
        spans, offset = [], 0
        for run in layout:
            start, stop = self.rank * run // self.size, (self.rank + 1) * run // self.size
            spans.append((offset + start, stop - start))
            offset += run
        return spans

    def held(self, layout: Layout) -> list[Span]:
        """What it owns, or a copy of a neighbour's token where it owns none: models cannot take empty sequences."""
        return [(start, length or min(run, 1)) for (start, length), run in zip(self.owned(layout), layout, strict=True)]

    def take(self, whole: Tensor, split: Split) -> Tensor:
        return cut(whole, split.dim, self.held(split.layout))

    def without_copies(self, local: Tensor, split: Split) -> Tensor:
        if min(split.layout) >= self.size:
            return local
        runs = local.split([length for _, length in self.held(split.layout)], split.dim)
        kept = [run.narrow(split.dim, 0, n) for run, (_, n) in zip(runs, self.owned(split.layout), strict=True)]
        return torch.cat(kept, split.dim)


def count(spans: Iterable[Span]) -> int:
    return sum(length for _, length in spans)


def cut(x: Tensor, dim: int, spans: Iterable[Span]) -> Tensor:
    pieces = [x.narrow(dim, *span) for span in spans]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)


def resized(x: Tensor, dim: int, length: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[dim] = length
    return tuple(shape)
