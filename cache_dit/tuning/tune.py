"""`tune`: the fastest settings that hold a floor of fidelity on a user's own pipeline and requests."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from cache_dit import checks, optimize
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.recording import Recorder
from cache_dit.caching.settings import MODEL_SETTINGS
from cache_dit.logger import init_logger
from cache_dit.models.protocols import Pipeline
from cache_dit.tuning import metrics
from cache_dit.tuning import requests as request
from cache_dit.tuning import settings as setting
from cache_dit.tuning.results import Kind, Result, optimizations_in_words
from cache_dit.tuning.runner import Runner, check_pipeline, versions
from cache_dit.tuning.search import LOSSLESS, Floor, Recipe, Search, SearchStopped, is_lossless
from cache_dit.tuning.settings import Keywords

logger = init_logger(__name__)

FITTED_EVERY, MOST_FITTED = 4, 2  # a plan gains little from more requests than two, and the others test it
INTERRUPTED = "it was interrupted"
_OFF = {"compile": False, "attention_backend": "native"}  # `enable_cache` leaves these on unless it is told
_SWITCHES = (*MODEL_SETTINGS, "speedup", "min_computed_steps", "cache_config", "calibrator_config", "offload")
_WITH_ANY_SPEEDUP = ("min_computed_steps", "num_inference_steps", "scheduler")
_BAR = "Tuning: {percentage:3.0f}%|{bar:20}| {elapsed} so far, at most {remaining} left, {desc}"


@dataclass(eq=False, repr=False)
class Tuned(Result):
    """What `tune` has found. `enable_cache(pipe, **settings)` puts it on."""

    floor: str = ""
    lossless: bool = False  # nothing lossy held the floor, so these settings change at most the rounding
    miss_rate: float = 0.0  # the share of new requests that can be expected to miss the floor
    fitted: list[int] = field(default_factory=list)  # the requests that the plan was learnt from
    dropped: dict[str, str] = field(default_factory=dict)  # why, by ingredient
    stopped: str | None = None  # why the search ended early
    untried: list[int] = field(default_factory=list)  # the lower numbers of computed steps that it did not get to
    measured_on: dict[str, Any] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a settings file for `load_configs`, with the figures as comments, and a plan beside it.

        Under torchrun the first rank writes.
        """
        on = self.measured_on
        comments = [
            f"Tuned by cache_dit for {on['model']} ({on['pipeline']}, {on['dtype']}) on {on['device']}"
            + f", {on['ranks']} ranks" * (on["ranks"] > 1),
            ", ".join(f"{name} {version}" for name, version in on["versions"].items()),
            *self._findings(),
        ]
        if on["writes"]:
            setting.save(self.settings, Path(path), comments)

    def _findings(self) -> list[str]:
        count = len(self.samples)
        lines = [f"Nothing lossy was found to hold {self.floor}, so these settings are lossless."] * self.lossless
        if self.miss_rate:  # or else they give the uncached result
            lpips = f", LPIPS {self.lpips:.3f} (worst {self.worst_lpips:.3f})" * (not math.isnan(self.lpips))
            unfitted = f" ({count - len(self.fitted)} of them not used to fit the plan)" * bool(self.fitted)
            lines += [
                f"{self.seconds:.2f} s a request: {self.time_speedup:.2f} times as fast as uncached, with"
                f" {self.work_speedup:.2f} times less work.",
                f"PSNR {self.psnr:.1f} dB (worst {self.worst_psnr:.1f}){lpips}.",
                f"It holds {self.floor} on {'the one request' if count == 1 else f'all {count} requests'}{unfitted}."
                f" Expect about 1 in {1 / self.miss_rate:.0f} new requests of the same kind to miss that.",
            ]
        if words := optimizations_in_words(self.optimizations):  # with a quantisation that the pipeline came with
            lines.append(f"Measured with: {words}.")
        lines += [f"Dropped {ingredient}, {reason}" for ingredient, reason in self.dropped.items()]
        lines += [f"The search stopped early, as {self.stopped}. This is the best so far."] * bool(self.stopped)
        if self.untried:
            lowest, highest = self.untried[0], self.untried[-1]
            lines.append(f"Fewer computed steps may hold too: from {lowest} to {highest}, not all were tried.")
        return lines + self.notes

    def __repr__(self) -> str:
        return "\n".join([self.code, *self._findings()])


def tune(
    pipe: Pipeline,
    requests: Iterable[Mapping[str, Any]],
    min_psnr: float | None = None,
    *,
    max_lpips: float | None = None,
    max_seconds: float | None = None,
    calibrate: bool = False,
    **fixed: Any,
) -> Tuned:
    """Find the fastest settings that keep every request within `min_psnr` or `max_lpips` of its uncached result.

    It searches `speedup`, `compile`, `quantize_config` and `attention_backend`. A keyword of `enable_cache` that is
    given here is fixed, and None or False turns it off. The requests are those of `compare`. `calibrate` also learns
    a plan from some of them. After `max_seconds` or Ctrl-C it returns the best so far. The pipeline is left as it was.
    """
    for name, value in (("min_psnr", min_psnr), ("max_lpips", max_lpips), ("max_seconds", max_seconds)):
        if value is not None:
            checks.number(name, value, 0)
    if min_psnr is None and max_lpips is None:
        raise TypeError("tune needs a floor: min_psnr, such as 30, or max_lpips, such as 0.1; got None for both")
    deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
    check_pipeline(pipe)
    seeded = request.checked(type(pipe), requests)
    settings, searches_steps = _starting_point(fixed)
    fitted = _to_fit(calibrate, len(seeded), searches_steps and "cache_config" not in settings)
    scorers = {"psnr": metrics.psnr} | ({} if max_lpips is None else {"lpips": metrics.load_lpips()})
    switched_off = {name: _OFF[name] for name in setting.switched_on(optimize.applied(pipe), _OFF)}
    stopped = None
    with (
        Runner(pipe, seeded, scorers, [settings]) as runner,
        tqdm(total=1, bar_format=_BAR, smoothing=0, disable=not runner.ranks.is_first) as progress,
    ):
        search = Search(runner, Floor(min_psnr, max_lpips), deadline, progress)
        try:
            unset = {name: None for name, value in fixed.items() if value is None}  # it may be misspelt
            runner.check_settings(unset | (LOSSLESS if searches_steps else {}) | settings)
            runner.check_requests()
            search.searches_steps = searches_steps and not runner.cannot_skip
            if searches_steps and runner.cannot_skip:
                search.dropped["speedup"] = f"cannot run here: {runner.cannot_skip}"
                settings, fitted = LOSSLESS | setting.on_model(settings), []
            settings |= _run_uncached(search, fitted)
            search.run(settings, [name for name in setting.OPTIMIZATIONS if name not in fixed])
            if fitted:
                _try_without_plan(search)
        except SearchStopped as reason:
            stopped = str(reason)
        except KeyboardInterrupt:
            stopped = INTERRUPTED
        progress.update(progress.total - progress.n)
        best = _tuned(search, fitted, stopped)
    best.settings = best.settings | setting.without(switched_off, best.settings)
    if best.lossless:
        logger.warning("%s", best._findings()[0])
    return best


def _starting_point(fixed: Keywords) -> tuple[Keywords, bool]:
    """The fixed keywords that are on, and whether they leave the number of computed steps open. A plan does."""
    typed = setting.as_typed(fixed)
    settings = {name: value for name, value in typed.items() if value is not False or name not in _SWITCHES}
    off = fixed.keys() & {"speedup", "cache_config"} - setting.switched_on(fixed, fixed).keys()
    of_cache = settings.keys() - {*MODEL_SETTINGS, *_WITH_ANY_SPEEDUP}
    if not of_cache:
        return (LOSSLESS | setting.on_model(settings), False) if off else (settings, True)
    if "speedup" in off:
        raise ValueError(f"speedup={fixed['speedup']} turns the cache off, but {setting.spelled(settings)} is given")
    return settings, of_cache == {"cache_config"} and isinstance(settings["cache_config"], Plan | list | tuple)


def _to_fit(calibrate: bool, requests: int, has_room_for_plan: bool) -> list[int]:
    checks.one_of("calibrate", calibrate, (True, False, None))
    if calibrate and requests < 2:
        raise ValueError("calibrate=True needs at least two requests: one to learn from, and one to check on; got one")
    if calibrate and not has_room_for_plan:
        raise ValueError("calibrate=True chooses the cache itself; leave out speedup and the other cache settings")
    return list(range(0, requests, FITTED_EVERY)[:MOST_FITTED]) if calibrate else []


def _run_uncached(search: Search, fitted: list[int]) -> Keywords:
    """Make the results to score against. Gives the plan that the `fitted` ones taught, as a setting."""
    runner, recorder, learnt = search.runner, Recorder(), {}
    for index in range(len(runner.requests)):
        search.start("uncached")
        runner.run_uncached(index, recorder.recording(runner.pipe) if index in fitted else None)

    def learn() -> None:
        with runner.ranks.together():
            learnt["cache_config"] = recorder.plan(2)  # the search sets the speed

    if fitted and (error := runner.failure_of(learn)):
        search.dropped["calibrate=True"] = f"failed: {error}"
        return {}
    return learnt


def _try_without_plan(search: Search) -> None:
    """The plan was asked for, so it stays unless the dial saves two steps more. One step is within chance."""
    planned, count = search.best, search.count
    if "cache_config" in planned.settings:
        dial = Recipe(setting.without(planned.settings, ["cache_config"]), planned.ingredients)
        search.bisect(dial, count - 2, likely=count - 2)
        if search.best is dial:
            search.dropped["calibrate=True"] = f"slower: the plan needs {count} computed steps, and the dial fewer"
            search.descend(search.steps)


def _tuned(search: Search, fitted: list[int], stopped: str | None) -> Tuned:
    """The search's best, or else the uncached result."""
    runner, recipe, count = search.runner, search.best, search.count
    found = recipe.results.get(count)
    dropped = dict(search.dropped)
    for faster in search.faster:
        lossy = setting.switched_on(faster.ingredients, ["quantize_config"])
        dropped[setting.each_spelled(lossy or faster.ingredients)[-1]] = search.why_not(faster)
    if search.searches_steps and count == search.steps and not stopped:
        dropped["speedup"] = search.why_not(recipe)
    if found and recipe.error:
        stopped = stopped or f"a run failed ({recipe.error})"
    fitted = fitted if found and "cache_config" in found.settings else []
    identical = {"psnr": metrics.IDENTICAL} | dict.fromkeys(runner.metrics.keys() - {"psnr"}, 0.0)
    samples = [replace(sample, scores=identical) for sample in runner.uncached.samples]
    measured = found or replace(runner.uncached, settings=LOSSLESS, name="speedup=1", kind=Kind.CACHED, samples=samples)
    described = runner.described() | {"versions": versions("torch", "diffusers", "torchao")}
    return Tuned(
        **vars(measured),
        floor=str(search.floor),
        lossless=is_lossless(measured.settings),
        miss_rate=1 / (len(runner.requests) - len(fitted) + 1) if found else 0.0,
        fitted=fitted,
        dropped=setting.without(dropped, setting.each_spelled(recipe.ingredients)),
        stopped=stopped,
        untried=search.untried() if stopped else [],
        measured_on=described | {"writes": runner.ranks.is_first},
    )
