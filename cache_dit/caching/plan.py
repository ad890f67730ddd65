"""A plan: the computed steps and forecast weights that suit one model, scheduler and step count."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from cache_dit.caching import samplers
from cache_dit.caching.schedule import Say
from cache_dit.caching.trajectory import Dial, Trajectory

VERSION = 1


@dataclass(frozen=True)
class Plan:
    """What `calibrate` found. Pass it to `enable_cache` as `cache_config`."""

    speedup: float
    model: str
    scheduler: str
    steps: int
    computed: tuple[int, ...]

    def schedule(self, steps: int, say: Say) -> frozenset[int]:
        return frozenset(self.computed) if steps == self.steps else Dial(self.speedup).schedule(steps, say)

    def follow(self, model: torch.nn.Module, scheduler: Any, start: int, steps: int, say: Say, options: Any = None) -> Trajectory:
        return Trajectory(samplers.describe(scheduler, start, steps), self.schedule(steps, say))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"version": VERSION, **asdict(self)}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        data = json.loads(Path(path).read_bytes())
        return cls(data["speedup"], data["model"], data["scheduler"], data["steps"], tuple(data["computed"]))
