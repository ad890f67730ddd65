"""What a run skipped, as data and as a readable report."""

import asyncio
import enum
import html
import math
import statistics
import textwrap
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.logger import Notes

_NO_RUN = "No cached run yet. The cache sees pipe(...) and model(...), but not their methods, such as forward."


@dataclass
class CacheStats:
    """One model's latest run. Steps count from 0, and run on through a pipeline call's loops."""

    # The fields of cache-dit 1.5.3, in its order. `cfg_` marks the second guidance branch.
    cache_options: dict[str, Any] = field(default_factory=dict)
    cached_steps: list[int] = field(default_factory=list)
    residual_diffs: dict[str, Any] = field(default_factory=dict)
    cfg_cached_steps: list[int] = field(default_factory=list)
    cfg_residual_diffs: dict[str, Any] = field(default_factory=dict)
    accumulated_cached_steps: int = 0
    cfg_accumulated_cached_steps: int = 0
    accumulated_executed_steps: int = 0
    accumulated_transformer_executed_steps: int = 0
    pruned_steps: list[int] = field(default_factory=list)
    pruned_blocks: list[int] = field(default_factory=list)
    actual_blocks: list[int] = field(default_factory=list)
    pruned_ratio: float | None = None
    cfg_pruned_steps: list[int] = field(default_factory=list)
    cfg_pruned_blocks: list[int] = field(default_factory=list)
    cfg_actual_blocks: list[int] = field(default_factory=list)
    cfg_pruned_ratio: float | None = None
    parallelism_config: Any = None
    quantize_config: Any = None

    name: str = ""  # the model's attribute in its pipeline
    stack: str = ""  # set on an entry that describes one stack of that model's blocks
    steps: int = 0
    computed_steps: list[int] = field(default_factory=list)  # those in which nothing was skipped
    calls: int = 0
    work: float = 0.0  # in whole calls; a partial one counts by its share of the blocks, or of a layer cache's weights
    forecast_errors: dict[int, float] = field(default_factory=dict)  # relative, as each computed step revealed it
    bytes_held: int = 0  # the most at any time
    notes: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # each note's stable code
    optimizations: dict[str, Any] = field(default_factory=dict)  # what else is on: compile, quantisation, attention

    @property
    def speedup(self) -> float:
        """The uncached work over the work done. It is counted, not timed."""
        return self.calls / self.work if self.work else 1.0

    def to_dict(self) -> dict[str, object]:
        """The fields and `speedup` as plain JSON: keys are strings, and a number that is not finite is None."""
        return {name: _plain(value) for name, value in (vars(self) | {"speedup": self.speedup}).items()}

    def __str__(self) -> str:
        also = ", ".join(f"{name}={value}" for name, value in self.optimizations.items() if value)
        if not self.calls:
            head = f"{self.name}: not called" if self.name else "No cache has run." if also else _NO_RUN
            return "\n".join([head, *_rows({"also on": also, "note": " ".join(self.notes)})])
        first = min(self.computed_steps[:1] + self.cached_steps[:1])
        computed = set(self.computed_steps)
        rows = {
            "steps": "".join("#" if step in computed else "." for step in range(first, first + self.steps)),
            "computed": " ".join(map(str, self.computed_steps)),
            "forecast error": "  ".join(f"{step}:{error:.1%}" for step, error in self.forecast_errors.items()),
            "distances": _spread([d for _, d in trees.leaves([self.residual_diffs, self.cfg_residual_diffs]) if d > 0]),
            "held": f"{self.bytes_held / 2**20:.2f} MiB",
            "also on": also,
            "note": " ".join(self.notes),
        }
        head = (
            f"{self.name}: computed {len(computed)} of {self.steps} steps,"
            f" {1 - self.work / self.calls:.0%} of the work saved ({self.speedup:.2f}x)"
        )
        return "\n".join([head, *_rows(rows)])


def _rows(texts: dict[str, str]) -> list[str]:
    given = {f"  {label:16}": text for label, text in texts.items() if text}
    return [textwrap.fill(text, 100, initial_indent=label, subsequent_indent=" " * 18) for label, text in given.items()]


def counted(name: str, work: Sequence[tuple[int, float]], notes: Notes) -> CacheStats:
    """The statistics of a run. `work` has each call's step, and the share of that call that was computed."""
    steps, saved = {step for step, _ in work}, {step for step, share in work if share < 1}
    return CacheStats(
        name=name,
        steps=len(steps),
        computed_steps=sorted(steps - saved),
        cached_steps=sorted(saved),
        accumulated_cached_steps=len(saved),
        accumulated_executed_steps=len(steps),
        accumulated_transformer_executed_steps=len(work),
        calls=len(work),
        work=sum(share for _, share in work),
        notes=list(notes.codes),
        reasons=list(notes.codes.values()),
    )


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else getattr(value, "__name__", type(value).__name__)


Report = Callable[[], list[CacheStats]]


def callers() -> list[object]:
    """This thread, and then the task that is running in it, if any."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # no event loop
        task = None
    return [threading.current_thread(), *filter(None, [task])]


class Latest:
    """The latest run of each thread and task. One that has had none gets the latest of all."""

    def __init__(self) -> None:
        self._anyones: Report = list
        self._own: weakref.WeakKeyDictionary[object, Report] = weakref.WeakKeyDictionary()

    def set(self, report: Report, owners: Iterable[object] = ()) -> None:
        """Record a run of the current caller, or of the `owners` that `callers` gave when it began."""
        self._anyones = report
        for owner in owners or callers():
            self._own[owner] = report

    def get(self) -> list[CacheStats]:
        return self._own.get(callers()[-1], self._anyones)()


# Each model's latest runs, also those made through a pipeline. The table leaves the model itself untouched.
by_model: weakref.WeakKeyDictionary[Module, Latest] = weakref.WeakKeyDictionary()


def _spread(values: list[float]) -> str:
    return f"{min(values):.3f} to {max(values):.3f}, median {statistics.median(values):.3f}" if values else ""


class Summary(list[CacheStats]):
    """A list that prints as a report, in a terminal or a notebook."""

    def __repr__(self) -> str:
        return "\n".join(str(stats) for stats in self if not stats.stack)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
