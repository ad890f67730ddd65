"""Shorten a block's longest sequence for its trial runs, and stretch the plan back to the real length."""

import dataclasses
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.shards import Layout, Split
from cache_dit.parallel.context.planner.compare import is_mask
from cache_dit.parallel.context.planner.plan import BlockPlan, Splits


class Shortened(NamedTuple):
    arguments: trees.Arguments
    arriving: Splits
    short: int
    real: int

    def stretch(self, plan: BlockPlan) -> BlockPlan:
        def layout(short: Layout | None) -> Layout | None:
            return short and _replaced(short, self.short, self.real)

        inputs, outputs = (_resplit(splits, self.short, self.real) for splits in (plan.inputs, plan.outputs))
        attentions = [each._replace(rows=layout(each.rows), keys=layout(each.keys)) for each in plan.attentions]
        return dataclasses.replace(plan, inputs=inputs, outputs=outputs, attentions=attentions)


def placeholder(x: Tensor, shape: list[int] | None = None) -> Tensor:
    """A tensor like `x` that takes no memory."""
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape if shape is None else shape)


def shorten(arguments: trees.Arguments, arriving: Splits, size: int) -> Shortened | None:
    """None if the sequence is short already, or a number among the arguments might refer to a far token.

    This guesses from shapes. A wrong guess fails its trial, and the block is then tried at its real length.
    """
    tensors = trees.tensors(arguments)
    states = {path: x for path, x in tensors.items() if len(path) == 1 and x.ndim > 1 and not is_mask(x, path)}
    first = next(iter(states.values()), None)
    if first is None:
        return None
    layouts = [
        arriving[p].layout if p in arriving else x.shape[-2:-1] for p, x in states.items() if x.ndim == first.ndim
    ]
    real, *others = sorted([n for layout in layouts for n in layout if n <= _longest(first, states)], reverse=True)
    extras = {sum(part) for n in range(4) for part in itertools.combinations([m for m in others if m < real], n)}
    taken = {n for x in tensors.values() for n in x.shape} | extras
    short = next(n for n in itertools.count(4 * size + 9) if not any(n + extra in taken for extra in extras))
    nested = (leaf for path, leaf in trees.leaves(arguments) if len(path) > 1 and type(leaf) is int)
    if real <= 2 * short or any(n >= short for n in nested):
        return None
    lengths = {real + extra: short + extra for extra in extras}

    def shortened(path: trees.Path, x: Tensor) -> Tensor:
        dims = [dim for dim, n in enumerate(x.shape) if n in lengths]
        dims = dims if is_mask(x, path) else [dim for dim in dims if dim < x.ndim - 1][-1:]  # never the features
        return placeholder(x, [lengths[n] if dim in dims else n for dim, n in enumerate(x.shape)])

    result = trees.map_tensors(shortened, arguments)
    for name, n in arguments.items():
        if type(n) is int and n >= short and n not in others:  # it may count tokens
            result[name] = lengths.get(n, max(2, n * short // real))
    return Shortened(result, _resplit(arriving, real, short), short, real)


def _longest(first: Tensor, states: dict[trees.Path, Tensor]) -> int:
    """The length of the longest stream. A position table may be longer, as it covers several."""
    return max(x.shape[-2] for x in states.values() if x.ndim == first.ndim and x.shape[-1] == first.shape[-1])


def _replaced(layout: Layout, old: int, new: int) -> Layout:
    return tuple(new if n == old else n for n in layout)


def _resplit(splits: Splits, old: int, new: int) -> Splits:
    return {path: Split(dim, _replaced(layout, old, new)) for path, (dim, layout, _) in splits.items()}
