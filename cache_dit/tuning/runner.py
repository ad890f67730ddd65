"""Run requests on a user's pipeline under one setting after another, score them, and leave it as it was."""

import gc
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import metadata
from typing import Any

import numpy as np
import torch

from cache_dit import api, optimize, parallel
from cache_dit.caching import session
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.steps.dial import Dial
from cache_dit.logger import init_logger
from cache_dit.models import attention, internals, pipelines
from cache_dit.models.protocols import Pipeline
from cache_dit.tuning import measure, settings
from cache_dit.tuning.agreement import Agreement
from cache_dit.tuning.measure import Measurement
from cache_dit.tuning.metrics import Metric
from cache_dit.tuning.requests import SeededRequest
from cache_dit.tuning.results import Kind, Result, Sample, Spool
from cache_dit.tuning.settings import Keywords

logger = init_logger(__name__)


def check_pipeline(pipe: object) -> None:
    pipelines.denoisers(pipe)
    if not pipelines.is_pipeline(pipe):
        raise TypeError(f"pipe must be a pipeline, which makes whole pictures; got a bare {type(pipe).__name__}")


class Runner(ExitStack):
    """A context manager. The `common` keywords hold for every run, the uncached ones too.

    Under torchrun every rank has one, and all of them get the same figures and the same failures.
    """

    def __init__(
        self,
        pipe: Pipeline,
        requests: list[SeededRequest],
        metrics: dict[str, Metric],
        all_settings: Sequence[Keywords] = (),
        common: Keywords | None = None,
    ) -> None:
        super().__init__()
        self.pipe, self.requests, self.metrics, self.common = pipe, requests, metrics, common or {}
        self.ranks = Agreement(pipe, any(each.get("parallelism_config") for each in all_settings))
        self.uncached = Result({}, "uncached", Kind.UNCACHED, requests[0].steps)
        self.steps: list[int] = []  # that each request runs
        self.pipeline_calls, self.work = 0, 0.0  # spent so far; the work is in whole steps
        self.warm_up_work = 1.0  # of the latest warm-up
        self.cannot_skip: str | None = None  # why, if no warm-up has skipped a step
        self._shapes: list[object] = []  # of each request's inputs to the model
        self._uncached_pixels = Spool()
        self._model_stack = ExitStack()
        self._on: Keywords | None = None  # the settings that `_model_stack` holds
        self._warm: set[object] = set()  # the shapes that have run under them
        self._warnings: list[str] = []  # given under them
        self._thread = threading.get_ident()

    def __enter__(self) -> "Runner":
        bars = vars(self.pipe).get(internals.PROGRESS_BAR_CONFIG, {})
        shown = self.ranks.is_first and not bars.get("disable")
        bars = {"leave": False, "disable": None if shown else True}  # None shows it in a terminal only
        with ExitStack() as stack:
            stack.callback(self._uncached_pixels.close)
            stack.enter_context(self.ranks.interrupts_deferred())
            stack.enter_context(attention.set_on([self.pipe], internals.PROGRESS_BAR_CONFIG, bars))
            stack.enter_context(session.temporarily(self.pipe, None))
            init_logger("cache_dit").addFilter(self._hold_back)
            stack.callback(init_logger("cache_dit").removeFilter, self._hold_back)
            stack.callback(self._model_stack.close)
            self.push(stack.pop_all())
        return self

    def _hold_back(self, record: logging.LogRecord) -> bool:
        """The warnings of a run become the notes of its result. Most runs of a search are poor on purpose."""
        held = record.levelno == logging.WARNING and record.thread == self._thread
        if held:
            self._warnings.append(record.getMessage())
        return not held

    def check_requests(self) -> None:
        """Have the pipeline check each request, and then the model one of each shape. That also warms them up."""
        api.cache_policy(self.pipe, speedup=1)  # refuses a model with diffusers' own cache, which we cannot switch off
        self._switch_to({})
        for index in range(len(self.requests)):
            with _blamed_on(index), self._calling(self.requests[index]) as request:
                self._shapes.append(measure.input_shapes(self.pipe, request))
            self.steps.append(self._steps_run(request))
        stats = []
        for index in range(len(self.requests)):
            with _blamed_on(index):
                stats += self._warm_up(index)
        if not self.ranks.largest(any(entry.work < entry.calls for entry in stats))[0]:
            self.cannot_skip = " ".join(stats[0].notes[-1:] if stats else []) or "no step can be skipped"

    def check_settings(self, keywords: Keywords) -> None:
        """Raise what `enable_cache` would, with nothing changed."""
        self._switch_to({})
        with self.ranks.together():
            api.cache_policy(self.pipe, **keywords)
            optimize.prepare(self.pipe, **settings.switched_on(keywords, settings.OPTIMIZATIONS))

    def failure_of(self, action: Callable[[], object], lead: str = "") -> str | None:
        """Run `action`. If it fails, free what it held, and say why in one line: "not installed", or after `lead`."""
        try:
            action()
        except parallel.RanksLost:
            raise
        except Exception as error:
            logger.debug("A setting failed.", exc_info=True)
            kind = "not installed" if isinstance(error, ImportError) else lead + type(error).__name__
            reason = " ".join(f"{kind}: {error}".split())
        else:
            return None
        gc.collect()  # first, as the original weights need room to come back
        self._switch_off()
        getattr(torch.get_device_module(internals.execution_device(self.pipe)), "empty_cache", lambda: None)()
        return reason

    def run_uncached(self, index: int, within: AbstractContextManager[object] | None = None) -> torch.Tensor:
        """Make the result that a request's others are scored against. The requests must come in their order."""
        self._switch_to({})
        self._warm_up(index)
        with within or nullcontext():
            made, stats = self._generate(self.requests[index], None)
        with self.ranks.together():
            if not made.pixels.isfinite().all():
                raise ValueError(f"the uncached result of requests[{index}] holds NaN; try another dtype")
            data = io.BytesIO()
            np.save(data, made.pixels.numpy())
            self._uncached_pixels[index] = data.getvalue()
        self._record(self.uncached, index, made, stats, {})
        return made.pixels

    def uncached_pixels(self, index: int) -> torch.Tensor:
        return torch.from_numpy(np.load(io.BytesIO(self._uncached_pixels[index])))

    def run(self, result: Result, index: int) -> torch.Tensor:
        """Add one request's sample to `result`, and give its pixels."""
        request = self.requests[index]
        if result.fewer_steps:
            request = request.with_steps(fewer_steps(request.steps or self.steps[index], result.fewer_steps))
        self._switch_to(result.settings)
        self._warm_up(index)
        made, stats = self._generate(request, None if result.fewer_steps else result.settings)
        with self.ranks.together():
            pixels, uncached = made.pixels.nan_to_num(0, 1, 0), self.uncached_pixels(index)
            scores = {name: metric(uncached, pixels) for name, metric in self.metrics.items()}
        self._record(result, index, made, stats, scores)
        return pixels

    def step_seconds(self, keywords: Keywords, index: int, count: int) -> list[float]:
        """The times of `count` uncached steps of a request, after one that warms up."""
        self._switch_to(keywords)
        times: list[float] = []
        while len(times) <= count:
            with self._calling(self.requests[index]) as request:
                times += measure.step_seconds(self.pipe, request, count + 1 - len(times))
        self.work += len(times)
        return self.ranks.largest(*times[1:])

    def is_warm(self, keywords: Keywords, index: int) -> bool:
        return self._on == self._model_keywords(keywords) and self._shapes[index] in self._warm

    def _model_keywords(self, keywords: Keywords) -> Keywords:
        return settings.on_model(self.common | settings.as_typed(keywords))

    def _switch_to(self, keywords: Keywords) -> None:
        """Put on exactly the optimisations that `keywords` name."""
        wanted = self._model_keywords(keywords)
        if wanted == self._on:
            return
        self._switch_off()
        with self.ranks.together():
            optimizations = settings.switched_on(wanted, settings.OPTIMIZATIONS)
            self._model_stack.enter_context(optimize.temporarily(self.pipe, **optimizations))
        if "parallelism_config" in wanted:
            with self.ranks.together():
                self._model_stack.enter_context(parallel.temporarily(self.pipe, wanted["parallelism_config"]))
        self._on = wanted

    def _switch_off(self) -> None:
        self._on, self._warm, self._warnings = None, set(), []
        self._model_stack.close()

    def _warm_up(self, index: int) -> list[CacheStats]:
        """A generation of one computed step runs every kernel that will be timed, and compiles them."""
        if self._shapes[index] in self._warm:
            return []
        before = self.work
        _, stats = self._generate(self.requests[index], {"speedup": self.steps[index]})
        self.warm_up_work = self.work - before
        self._warm.add(self._shapes[index])
        return stats

    @contextmanager
    def _calling(self, request: SeededRequest) -> Iterator[SeededRequest]:
        """The ranks start the call together, so that none waits for one that has failed, or is timed waiting."""
        with self.ranks.together():
            request = request.opened()
        self.pipeline_calls += 1
        with self.ranks.together():
            yield request

    def _generate(self, request: SeededRequest, keywords: Keywords | None) -> tuple[Measurement, list[CacheStats]]:
        """With the cache that `keywords` ask for, or with none."""
        policy = None if keywords is None else api.cache_policy(self.pipe, **keywords)
        with self._calling(request) as opened, session.temporarily(self.pipe, policy) if policy else nullcontext():
            made = measure.generate(self.pipe, opened)
            stats = [entry for entry in session.latest(self.pipe) if not entry.stack] if policy else []
        own = [note for entry in stats for note in entry.notes]
        self._warnings = [warning for warning in self._warnings if warning not in own]
        self.work += self._work(request, stats)
        return made, stats

    def _steps_run(self, request: SeededRequest) -> int:
        """Of the latest call. img2img runs only some of its steps, and Heun's method takes two for one."""
        timesteps = getattr(getattr(self.pipe, "scheduler", None), "timesteps", None)
        return internals.num_timesteps(self.pipe) or (request.steps or 1 if timesteps is None else len(timesteps))

    def _work(self, request: SeededRequest, stats: list[CacheStats]) -> float:
        """In whole steps. A rank may have counted only its own guidance branch."""
        work, calls = self.ranks.total(sum(entry.work for entry in stats), sum(entry.calls for entry in stats))
        return self._steps_run(request) * work / calls if calls else self._steps_run(request)

    def _record(
        self, result: Result, index: int, made: Measurement, stats: list[CacheStats], scores: dict[str, float]
    ) -> None:
        """The slowest rank's time counts, and the worst rank's scores."""
        request, signs = self.requests[index], {name: 1 if name == "lpips" else -1 for name in scores}
        own = [made.seconds, not made.pixels.isfinite().all(), *made.stages.values()]
        seconds, broken, *times = self.ranks.largest(*own)
        worst = self.ranks.largest(*(signs[name] * score for name, score in scores.items())) if scores else []
        sample = Sample(
            index=index,
            seconds=seconds,
            stages=dict(zip(made.stages, times, strict=True)),
            calls=made.calls,
            work=self._work(request, stats),
            peak_bytes=made.peak_bytes,
            cache_bytes=sum(entry.bytes_held for entry in stats),
            scores={name: signs[name] * score for name, score in zip(scores, worst, strict=True)},
            is_finite=not broken,
            uncached=None if result is self.uncached else self.uncached.samples[index],
        )
        notes = [*result.notes, *self._warnings, *(note for entry in stats for note in entry.notes)]
        if broken:
            notes.append("A result held NaN, which is scored as black.")
        computed = {step for entry in stats for step in entry.computed_steps}
        result.computed_steps = sorted(computed or range(self._steps_run(request)))
        result.skipped_steps = sorted({step for entry in stats for step in entry.cached_steps} - computed)
        result.notes, result.optimizations = list(dict.fromkeys(notes)), optimize.applied(self.pipe)
        result.samples = sorted([*result.samples, sample], key=lambda each: each.index)

    def described(self) -> dict[str, Any]:
        """What the figures were measured on."""
        model = pipelines.models_of(self.pipe)[0]
        return {
            "model": str(getattr(self.pipe, "name_or_path", None) or type(self.pipe).__name__),
            "pipeline": type(self.pipe).__name__,
            "versions": versions("torch", "diffusers"),
            "device": device_name(internals.execution_device(self.pipe)),
            "dtype": str(getattr(model, "dtype", next(model.parameters()).dtype)).removeprefix("torch."),
            "ranks": self.ranks.size,
        }


@contextmanager
def _blamed_on(index: int) -> Iterator[None]:
    try:
        yield
    except (parallel.RanksLost, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"the pipeline rejects requests[{index}]: {type(error).__name__}: {error}") from error


def fewer_steps(steps: int, speedup: float) -> int:
    """How many of `steps` the dial computes."""
    return Dial(speedup).budget(steps, lambda *_: None)


def versions(*packages: str) -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in packages}
    ours = {"cache_dit": sys.modules["cache_dit"].__version__}
    return ours | {name: each.version if each else "not installed" for name, each in found.items()}


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device}, {name(device)}" if name else str(device)
