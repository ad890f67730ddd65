"""A call's timestep and a few numbers from each of its tensors, brought to the host in one sync."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from cache_dit import ranks, trees
from cache_dit.caching.runtime.conditions import time_names
from cache_dit.hooks import Call
from cache_dit.models import registry
from cache_dit.models.conventions import matches

KEPT = 2048  # numbers from each tensor, and from each sample of the latents
FULL_BATCH = 32  # the samples of a larger batch share as many numbers as this many get
MOST_SAMPLES = 1024  # more rows than this are tokens, and are read as one sample
RELATED = 0.7  # a `distance` below this is one trajectory; independent noise gives 1
TIE = 0.05  # where two steps' timesteps round to one value, the latents' `distance` is less

Sample = tuple[torch.Size, np.ndarray]  # a tensor's shape, and rows of some of its values
_T = TypeVar("_T")
_NOTHING: Sample = torch.Size(), np.zeros((1, 0))


def _remembered(compare: Callable[["Fingerprint", "Fingerprint"], _T]) -> Callable[["Fingerprint", "Fingerprint"], _T]:
    """A call is compared with each earlier one several times over."""

    @functools.wraps(compare)
    def method(self: "Fingerprint", other: "Fingerprint") -> _T:
        if (key := (compare, weakref.ref(other))) not in self.compared:
            self.compared[key] = compare(self, other)
        return self.compared[key]

    return method


@dataclass(frozen=True, eq=False)
class Fingerprint:
    time: float | None  # None if the call has no timestep, or no single one
    mixed_times: bool  # as in diffusion forcing, where each frame has a noise level of its own
    mixed_samples: bool  # as where a server batches requests that are at different steps
    latents: Sample
    conditioning: dict[trees.Path, Sample]
    compared: dict[object, Any] = field(default_factory=dict)

    @_remembered
    def distance(self, other: "Fingerprint") -> float:
        """How far apart the latents are, relative to their size."""
        return _distance(self.latents, other.latents)

    def moves(self, other: "Fingerprint") -> np.ndarray:
        """The `distance` of each sample. The latents must have one shape."""
        return _relative(self.latents[1], other.latents[1], axis=1)

    @_remembered
    def related(self, other: "Fingerprint") -> np.ndarray:
        """Whether each sample can have come from the other's by a step of a solver. Batched CFG may start or stop."""
        (shape, ours), (other_shape, theirs) = self.latents, other.latents
        if shape == other_shape:
            return _related(ours, theirs)
        resized = shape[1:] == other_shape[1:] and len(ours) != len(theirs) and ours[0].shape == theirs[0].shape
        return np.full(len(ours), resized and _related(ours[:1], theirs[:1])[0])

    def continues(self, other: "Fingerprint", edited: np.ndarray | bool = False) -> bool:
        """Whether all samples are `related`, but for those that are known to have been `edited`."""
        return bool((self.related(other) | (edited if self.latents[0] == other.latents[0] else False)).all())

    def shares_a_sample(self, other: "Fingerprint") -> bool:
        """Whether any sample is related to one of the other's, wherever it stands in the batch."""
        ours, theirs = self.latents[1], other.latents[1]
        if ours.shape[1] != theirs.shape[1]:  # a large batch keeps fewer numbers of each sample, so we cannot tell
            return self.latents[0][1:] == other.latents[0][1:]
        return any(_related(row[None], theirs).any() for row in ours)

    @property
    def samples(self) -> int:
        """The size of the batch, if the rows are copies of it for guidance."""
        rows = self.latents[1]
        sizes = (len(rows) // copies for copies in (3, 2) if len(rows) % copies == 0)
        return next((size for size in sizes if np.array_equal(rows[size:], rows[:-size])), len(rows))

    def repeats(self, other: "Fingerprint") -> bool:
        return not self.distance(other) and not self.conditioning_distance(other)

    @_remembered
    def conditioning_distance(self, other: "Fingerprint") -> float:
        ours, theirs = self.conditioning, other.conditioning
        return sum(_distance(ours[path], theirs[path]) for path in ours) if ours.keys() == theirs.keys() else math.inf


def fingerprint(call: Call) -> Fingerprint:
    roles = registry.lookup(trees.unwrapped(call.target)).arguments
    times = time_names(call.target, call.arguments)
    given = call.arguments[times[0]] if times else None
    time = next(
        (leaf for _, leaf in trees.leaves(given) if isinstance(leaf, torch.Tensor | np.number | int | float)), ()
    )
    others = {
        name: v for name, v in call.arguments.items() if name not in times and not matches("control", name, roles)
    }
    if is_sharded_by_caller(call):  # ranks must decide alike, and each has other tokens
        others = {}
    tensors = trees.tensors(others)
    first = next(iter(tensors), ())
    listed = sum(path[:-1] == first[:-1] for path in tensors) if first[1:] else 0  # Wan's own code lists its samples
    time, batches = torch.as_tensor(time), [(listed,), tensors[first].shape[:1]] if tensors else []
    samples = _samples({(): time, **tensors}, {first, ()} if time.shape[:1] in batches else {first})
    levels = samples.pop((), _NOTHING)[1]
    latents = samples.pop(first, _NOTHING)
    each = {_level(row) for row in levels if len(row)}
    mixed = any(len(np.unique(row)) > 2 for row in levels if len(row) > 2)
    return Fingerprint(None if mixed else max(each, default=None), mixed, len(each - {0}) > 1, latents, samples)


def is_sharded_by_caller(call: Call) -> bool:
    """Whether a server may have split the tokens over its ranks before the call."""
    return bool(getattr(trees.unwrapped(call.target), "_is_parallelized", False) or list(ranks.server_groups()))


def _level(levels: np.ndarray) -> float:
    """The noisy tokens' timestep. Those that hold a given frame stay at 0, or at 1 where time rises."""
    if len(levels) == 1:
        return float(levels[0])
    noisy = levels[(levels != 0) & (levels != 1)]
    return float(noisy.max() if len(noisy) else np.sort(levels)[len(levels) // 2])


def _samples(tensors: dict[trees.Path, torch.Tensor], batched: set[trees.Path]) -> dict[trees.Path, Sample]:
    readable = {p: t for p, t in tensors.items() if type(t) is torch.Tensor and not (t.is_complex() or t.is_meta)}
    parts = {path: _rows(t.detach(), path in batched and t.ndim > (2 if path else 0)) for path, t in readable.items()}
    found: dict[trees.Path, Sample] = {}
    for device in {part.device for part in parts.values()}:
        there = {path: part for path, part in parts.items() if part.device == device}
        values = torch.cat([part.flatten() for part in there.values()]).cpu().nan_to_num().double().numpy()
        for path, part in there.items():
            found[path] = tensors[path].shape, values[: part.numel()].reshape(part.shape)
            values = values[part.numel() :]
    return found


def _rows(tensor: torch.Tensor, by_sample: bool) -> torch.Tensor:
    count = tensor.shape[0] if by_sample and 0 < tensor.shape[0] <= MOST_SAMPLES else 1
    size, kept = tensor.numel() // count, KEPT * FULL_BATCH // max(count, FULL_BATCH)
    rows = tensor.reshape(count, size)
    return (rows[:, :: size // kept | 1] if size >= 2 * kept else rows).float()


def _related(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean is left out, and so are equal values: image-to-video and editing models get a constant input there."""
    differ = a != b
    count = differ.sum(1, keepdims=True).clip(1)
    a, b = ((x - (x * differ).sum(1, keepdims=True) / count) * differ for x in (a, b))
    return _relative(a, b, axis=1) < RELATED


def _distance(a: Sample, b: Sample) -> float:
    return float(_relative(a[1], b[1])) if a[0] == b[0] else math.inf


def _relative(a: np.ndarray, b: np.ndarray, axis: int | None = None) -> np.ndarray:
    return np.sqrt(np.square(a - b).sum(axis) / np.maximum((np.square(a) + np.square(b)).sum(axis), 1e-300))
