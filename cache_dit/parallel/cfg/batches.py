"""Split a call's batch between the halves of the ranks, where a pipeline puts both guidance branches into one call."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.models.tolerance import allclose
from cache_dit.parallel.cfg.group import CFGGroup
from cache_dit.parallel.structure import SCALARS

PLAIN = (*SCALARS, enum.Enum)


def latents_of(call: Call) -> Tensor | list[Tensor]:
    """The first argument that holds a tensor: a batch, or in some models a list of samples."""
    return next((value for value in call.arguments.values() if trees.tensors(value)), [])


def is_doubled(latents: Tensor | list[Tensor]) -> bool:
    """Whether the batch holds the same samples twice. It syncs the host."""
    count = len(latents) // 2
    return all(map(torch.equal, latents[:count], latents[count:]))


def half_of(call: Call, index: int) -> Call:
    """The call with one half of each tensor or list that is as long as the batch. `agree` tests that guess.

    A list of plain values stays whole: it may as well name layers to skip.
    """
    batch = len(latents_of(call))
    rows = slice(index * batch // 2, (index + 1) * batch // 2)

    def is_batch(x: object) -> bool:
        return isinstance(x, Tensor) and x.shape[:1] == (batch,)

    def half(value: Any) -> Any:
        samples = isinstance(value, list) and len(value) == batch and not _is_flat(value)
        if samples and not all(is_batch(x) for _, x in trees.leaves(value)):
            return value[rows]
        return trees.map_tensors(lambda _, x: x[rows] if is_batch(x) else x, value)

    kwargs = {name: half(value) for name, value in call.kwargs.items()}
    return Call(call.target, tuple(map(half, call.args)), kwargs, call.proceed)


def guesses(call: Call) -> tuple[object, ...]:
    """What `half_of` goes by. A test of its guess holds for the calls that have this in common."""
    batch, found = len(latents_of(call)), list[object]()
    for name, value in call.arguments.items():
        found += ((name, x.shape[:1]) for x in trees.tensors(value).values())
        if isinstance(value, list | tuple) and len(value) == batch:
            found.append((name, repr(value) if _is_flat(value) else None))
    return tuple(found)


def _is_flat(values: Sequence[object]) -> bool:
    return all(isinstance(value, PLAIN) for value in values)


def joined(halves: CFGGroup, output: object, template: object) -> object:
    """The whole batch's output, which is shaped like `template`, from each half's."""
    pairs = [halves.exchange(x) for x in trees.tensors(output).values()]
    if len(pairs) == len(trees.tensors(template)):
        parts = iter([torch.cat(pair) for pair in pairs])
    else:  # a list of samples
        parts = iter([pair[index] for index in range(2) for pair in pairs])
    return trees.map_tensors(lambda _, x: next(parts), template)


def agree(output: object, whole: object, index: int, quantised: bool) -> bool:
    """Whether one half's `output` is its part of the `whole` batch's, up to the rounding of other kernels."""
    ours, expected = list(trees.tensors(output).values()), list(trees.tensors(whole).values())
    if len(expected) == 2 * len(ours):
        expected = expected[index * len(ours) :][: len(ours)]
    else:
        expected = [torch.atleast_1d(x).tensor_split(2)[index] for x in expected]
    dtypes = [torch.int8] * quantised  # a quantiser may take one scale from the whole batch
    return len(ours) == len(expected) and all(allclose(x, y, *dtypes) for x, y in zip(ours, expected, strict=True))
