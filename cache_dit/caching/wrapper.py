"""What `wrap_scheduler` and `wrap_sampler` share. They hook no model, and drive the forecaster themselves."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from cache_dit import checks
from cache_dit.caching.plans.sources import overridden, source_of
from cache_dit.caching.runtime import overrides
from cache_dit.caching.runtime.stats import CacheStats, counted
from cache_dit.caching.steps.dial import Source
from cache_dit.logger import Notes


def checked_source(cache_config: object, speedup: float | None, min_computed_steps: int | None) -> Source:
    if source := source_of(cache_config, speedup, min_computed_steps):
        return source
    hint = "; for the dial, write speedup=" if isinstance(cache_config, int | float) else ""
    raise TypeError(f"cache_config must be a Plan or a list of plans; got {cache_config!r:.80}{hint}")


def checked_changes(changes_at: Iterable[float], least: float) -> list[float]:
    if isinstance(changes_at, str) or not isinstance(changes_at, Iterable) or getattr(changes_at, "ndim", 1) != 1:
        raise TypeError(f"changes_at must be a list of numbers; got {changes_at!r:.80}")
    changes = [change.item() if torch.is_tensor(change) else change for change in changes_at]
    for change in changes:
        checks.number("each of changes_at", change, least)
    return changes


class WrapperRun:
    """One generation: its settings, which an override may replace, and its statistics."""

    def __init__(self, name: str, source: Source, earlier_notes: Notes) -> None:
        self.name, self.source, self.notes = name, source, Notes(earlier_notes)
        self.computed: list[bool] = []  # for each step that has been taken
        self.errors: dict[int, float] = {}
        self.held, self.exact = 0, False  # the most bytes, and whether the rest runs uncached
        if override := overrides.in_force(self.notes.warn_once):
            self.source = overridden(source, override.config) or source
            if not source_of(override.config):
                self.notes.warn_once("no_effect", f"{name} takes only speedup= or a plan from an override.")

    def fall_back(self, code: str, reason: str) -> None:
        self.exact = True
        self.notes.warn_once(code, f"Running {self.name} uncached: {reason}.")

    def report(self) -> list[CacheStats]:
        stats = counted(self.name, list(enumerate(map(float, self.computed))), self.notes)
        options = {"name": self.name, "speedup": self.source.speedup}
        return [replace(stats, cache_options=options, forecast_errors=dict(self.errors), bytes_held=self.held)]
