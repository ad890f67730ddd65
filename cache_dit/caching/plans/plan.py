"""A plan: the computed steps and forecast weights that suit one model, scheduler and step count."""

import dataclasses
import json
import os
import reprlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import torch

from cache_dit import files
from cache_dit.caching.steps.dial import Subject
from cache_dit.caching.steps.forecaster import Forecaster
from cache_dit.caching.steps.prior import WINDOW
from cache_dit.caching.steps.solver import Array, Solver
from cache_dit.logger import Warn
from cache_dit.models.protocols import Scheduler

VERSION = 1
MOST_BYTES = 5_000_000
DIGITS = 6  # of a weight in the file
_LARGEST = 1e9  # a weight beyond this is no fit's, and overflows in float32

Rows = tuple[tuple[float, ...], ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `calibrate` found. Pass it to `enable_cache` as `cache_config`; `docs/calibration.md` gives the format."""

    speedup: float
    model: str
    scheduler: str
    steps: int
    computed: tuple[int, ...]
    sizes: dict[str, int] = dataclasses.field(repr=False, hash=False)  # the whole numbers in the model's config
    levels: tuple[float, ...] = dataclasses.field(repr=False)  # of noise, before each step and after the last
    widths: tuple[float, ...] = dataclasses.field(repr=False)  # how far each step's value moves the final latent
    weights: tuple[Rows, ...] = dataclasses.field(repr=False)  # of each stretch; none leaves that one to the dial

    def __post_init__(self) -> None:
        def require(name: str, what: str, test: Callable[[Any], bool]) -> None:
            if not test(value := getattr(self, name)):
                raise ValueError(f"{name} must be {what}; got {reprlib.repr(value)}")

        require("speedup", "a finite number, 1 or more", lambda value: _finite(value) and value >= 1)
        require("model", "a class's name", lambda value: isinstance(value, str))
        require("scheduler", "a class's name", lambda value: isinstance(value, str))
        require("steps", "a whole number, 1 or more", lambda value: type(value) is int and value >= 1)
        require("sizes", "a table", lambda value: isinstance(value, dict))
        require("levels", f"{self.steps + 1} finite numbers", lambda value: _all(value, self.steps + 1, _finite))
        require("widths", f"{self.steps} finite numbers", lambda value: _all(value, self.steps, _finite))
        require("computed", f"rising steps from 0 to {self.steps - 1} at most", self._is_schedule)
        require("weights", "one list for each computed step", lambda value: _all(value, len(self.computed), _is_list))
        for k, (step, end) in enumerate(zip(self.computed, (*self.computed[1:], self.steps), strict=True)):
            rows, width = self.weights[k], min(k + 1, WINDOW)
            if rows and not (len(rows) == end - step and all(_all(row, width, _finite) for row in rows)):
                raise ValueError(
                    f"the weights of step {step} must be {end - step} rows of {width} finite numbers;"
                    f" got {reprlib.repr(rows)}"
                )
        for name in ("computed", "levels", "widths", "weights"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))

    def _is_schedule(self, steps: object) -> bool:
        if not _is_list(steps) or any(type(step) is not int for step in steps):
            return False
        return list(steps[:1]) == [0] and list(steps) == sorted(set(steps)) and steps[-1] < self.steps

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. The file is replaced whole or not at all."""
        fields = {"version": VERSION, **dataclasses.asdict(self)}
        stretches = ",\n".join(f"    {json.dumps(rows)}" for rows in fields.pop("weights"))
        lines = "".join(f'  "{name}": {json.dumps(value)},\n' for name, value in fields.items())
        target = Path(path).resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(f'{{\n{lines}  "weights": [\n{stretches}\n  ]\n}}\n')
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that this or any earlier release saved. A bad file is a ValueError that gives the cause."""
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        try:
            return cls(**_fields(content))
        except ValueError as error:
            raise ValueError(f"cannot load the plan {path}: {error}") from None

    def forecaster(self, solver: Solver, warn_once: Warn) -> Forecaster:
        return _Planned(solver, self, warn_once)

    def mismatch(self, call: Subject) -> str | None:
        """Why this plan does not suit a loop with that `subject`, if it does not."""
        for name, form in (("model", "a {}"), ("scheduler", "a {}"), ("steps", "{} steps")):
            if getattr(self, name) != call[name]:
                return f"it is for {form.format(getattr(self, name))}, and this call has {form.format(call[name])}"
        for name, size in self.sizes.items():
            if call["sizes"].get(name, size) != size:
                return f"it is for a model with {name}={size}, and this one has {call['sizes'][name]}"
        if not np.allclose(self.levels, call["levels"], rtol=0, atol=1e-4):
            return "it is for other noise levels (in some pipelines they depend on the picture's size)"
        if not np.allclose(self.widths, call["widths"], rtol=1e-3, atol=1e-4):
            return "it is for other settings of the scheduler"
        return None


def subject_of(model: torch.nn.Module, scheduler: Scheduler, solver: Solver) -> Subject:
    """The fields of a plan that say what it was made for."""
    config = getattr(model, "config", None)
    return {
        "model": type(model).__name__,
        "scheduler": type(scheduler).__name__,
        "steps": solver.steps,
        "sizes": {k: v for k, v in config.items() if type(v) is int} if isinstance(config, Mapping) else {},
        "levels": solver.sigmas.round(DIGITS).tolist(),
        "widths": solver.response[-1].round(DIGITS).tolist(),
    }


class _Planned(Forecaster):
    """Gives every sample the plan's weights. A stretch that has none gets the dial's."""

    def __init__(self, solver: Solver, plan: Plan, warn_once: Warn) -> None:
        super().__init__(solver, frozenset(plan.computed))
        self._planned, self._warn_once = dict(zip(plan.computed, plan.weights, strict=True)), warn_once

    def _weights(self, step: int, end: int) -> Array:
        if rows := self._planned.get(step):
            if self._follows(tuple(self._planned), step, end):
                return np.array([rows], dtype=float)
            self._warn_once(
                "plan_bridged",
                "The guidance changed where the plan did not expect it; the dial's weights bridge the change.",
            )
        return super()._weights(step, end)


def _fields(content: bytes) -> dict[str, Any]:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is too large, over {MOST_BYTES // 10**6} MB")
    try:
        data = json.loads(content, object_pairs_hook=files.without_repeats)
    except files.RepeatedKey:
        raise
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated, or not valid JSON ({error})") from None
    version = data.get("version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("it has no format version, so it is not a plan")
    if version > VERSION:
        raise ValueError(f"its format version, {version}, is newer than this release's, {VERSION}; upgrade cache-dit")
    names = [field.name for field in dataclasses.fields(Plan)]
    if missing := [name for name in names if name not in data]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    return {name: data[name] for name in names}


def _finite(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _LARGEST


def _is_list(value: object) -> TypeGuard[Sequence]:
    return isinstance(value, list | tuple)


def _all(values: object, count: int, test: Callable[[object], bool]) -> bool:
    return _is_list(values) and len(values) == count and all(map(test, values))


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if _is_list(value) else value
