"""`compare`: run each setting on each request, and score it against the uncached result."""

import functools
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from cache_dit.logger import init_logger
from cache_dit.models.protocols import Pipeline
from cache_dit.optimize.config import plain
from cache_dit.tuning import metrics, report
from cache_dit.tuning import requests as request
from cache_dit.tuning import settings as setting
from cache_dit.tuning.results import Kind, Result, Spool, optimizations_in_words, table
from cache_dit.tuning.runner import Runner, check_pipeline

logger = init_logger(__name__)

PAGE, FIGURES = "index.html", "results.json"


def compare(
    pipe: Pipeline,
    requests: Iterable[Mapping[str, Any]],
    settings: Iterable[Mapping[str, Any]],
    *,
    lpips: bool = False,
) -> "Comparison":
    """Measure the speed and the fidelity of each of `settings`, against `pipe` with none of them.

    A request is a dict of the pipeline's keywords and a `seed`, by default its index. A setting is a dict of
    `enable_cache`'s keywords. There is one result for each, in order; one that fails says why in its `error`.
    The list prints as a table, and has `write_report`. The pipeline is left as it was.
    """
    check_pipeline(pipe)
    seeded, results = request.checked(type(pipe), requests), _results_for(settings)
    with Runner(pipe, seeded, metrics.chosen(lpips), [result.settings for result in results]) as runner:
        runner.check_requests()
        comparison = Comparison(runner, results)
        comparison.measure(runner)
    return comparison


def _results_for(settings: Iterable[Mapping[str, Any]]) -> list[Result]:
    if isinstance(settings, str | Mapping) or not isinstance(settings, Iterable):
        raise TypeError(f"settings must be a list of dicts, such as [{{'speedup': 2}}]; got {settings!r:.80}")
    results = []
    for index, keywords in enumerate(settings):
        if not isinstance(keywords, Mapping):
            raise TypeError(f"settings[{index}] must be a dict of enable_cache's keywords; got {keywords!r:.80}")
        kind = Kind.CACHED if setting.as_typed(keywords).keys() <= {"speedup"} else Kind.CONFIG
        results.append(Result(dict(keywords), setting.spelled(keywords) or "default", kind))
    if not results:
        raise ValueError("settings must hold at least one setting; got an empty list")
    return results


class Comparison(list[Result]):
    """The result of each setting. `uncached` is the one that they were scored against."""

    def __init__(self, runner: Runner, results: Sequence[Result], min_psnr: float | None = None) -> None:
        super().__init__(results)
        self.uncached, self.min_psnr = runner.uncached, min_psnr
        listed = [plain(each.arguments) for each in runner.requests]
        shared = {key: value for key, value in listed[0].items() if all(each.get(key) == value for each in listed)}
        self.described: dict[str, Any] = runner.described() | {
            "arguments": setting.without(shared, ["prompt", "num_inference_steps"]),
            "requests": listed,
            "prompts": [each.get("prompt") for each in listed],
            "seeds": [each.seed for each in runner.requests],
            "loras": [],
            "compiled": bool(runner.common.get("compile")),
            "calibration_seeds": [],
        }
        self._pictures = Spool()  # by result and request
        self._writes = runner.ranks.is_first
        self._said: set[str] = set()

    def measure(self, runner: Runner, after_each: Callable[[bool], object] = lambda _: None) -> None:
        """Run what has not been run yet. `after_each` run, it is told whether that ended a round of the settings.

        Switching optimisations is slow, so settings that share them run together. Among those the runs go request by
        request, so that a machine that slows down slows all alike, and an early stop still compares.
        """
        left = [result for result in (self.uncached, *self) if not result.samples and not result.error]
        for result in left:
            result.steps = result.steps or self.uncached.steps
            self._attempt(runner, result, functools.partial(runner.check_settings, result.settings))
            result.refused = bool(result.error)
        groups = _by_optimizations(left)
        total = len(left) * len(runner.requests)
        with tqdm(total=total, unit="run", disable=not (total and runner.ranks.is_first)) as progress:
            for group in groups:
                for index in range(len(runner.requests)):
                    room = self._pictures.nbytes * len(left) < report.MOST_BYTES * len(groups[0])
                    for result in group:
                        progress.set_description(result.name[:40])
                        self._attempt(runner, result, functools.partial(self._run, runner, result, index, room))
                        progress.update()
                        with runner.ranks.together():
                            after_each(result is group[-1])

    def _attempt(self, runner: Runner, result: Result, action: Callable[[], None]) -> None:
        """Nothing can be scored without the uncached result, so only its failure is raised."""
        if result is self.uncached:
            action()
        elif not result.error and (error := runner.failure_of(action)):
            result.error, result.samples = error, []
        for text in [*result.notes, *([f"{result.name} failed: {result.error}"] if result.error else [])]:
            if text not in self._said:
                self._said.add(text)
                with tqdm.external_write_mode(sys.stderr):  # on a line of its own
                    logger.warning("%s", text)

    def _run(self, runner: Runner, result: Result, index: int, room: bool) -> None:
        is_uncached = result is self.uncached
        pixels = runner.run_uncached(index) if is_uncached else runner.run(result, index)
        with runner.ranks.together():
            if self._writes and (room if is_uncached else (self.uncached, index) in self._pictures):
                pictures = report.encode(pixels, None if is_uncached else runner.uncached_pixels(index))
                self._pictures[result, index] = json.dumps(pictures).encode()

    @property
    def complete(self) -> bool:
        return all(each.error or len(each.samples) == len(self.described["seeds"]) for each in (self.uncached, *self))

    def fastest(self, min_psnr: float) -> Result:
        """The fastest result that holds `min_psnr` on every request, which may be the uncached one.

        Among settings with the same optimisations the work decides, which unlike time is the same on every run. At
        equal work the closer result wins.
        """
        holding = [each for each in self if each.holds(min_psnr) and (each.work_speedup > 1 or _on_model(each))]
        winners = [
            max(group, key=lambda each: (each.work_speedup, each.worst_psnr)) for group in _by_optimizations(holding)
        ]
        if all(map(_on_model, winners)):
            winners.append(self.uncached)
        return min(winners, key=lambda each: each.seconds)

    def verdict(self) -> tuple[str, str]:
        """A sentence, and the line of code that goes with it. Either may be empty."""
        if not self.complete:
            return "This comparison is unfinished. It holds the results so far.", ""
        if self.min_psnr is None:
            return "", ""
        best, goal = self.fastest(self.min_psnr), f"{self.min_psnr:g} dB on every prompt"
        if best is self.uncached:
            return f"No faster setting holds {goal}.", ""
        return f"The fastest setting that holds {goal} is {best.name} (worst {best.worst_psnr:.1f} dB):", best.code

    def _started(self) -> list[Result]:
        return [result for result in (self.uncached, *self) if result.samples or result.error]

    def figures(self) -> dict[str, Any]:
        """Plain data: what results.json holds."""
        prompts, seeds = self.described["prompts"], self.described["seeds"]
        rows = []
        for result in self._started():
            samples = [
                {"prompt": prompts[s.index], "seed": seeds[s.index], "seconds": s.seconds, "calls": s.calls, **s.scores}
                for s in result.samples
            ]
            rows.append(result.figures() | {"samples": samples})
        fastest = self.fastest(self.min_psnr).name if self.complete and self.min_psnr is not None else None
        judged = {"min_psnr": self.min_psnr, "complete": self.complete, "fastest": fastest}
        return self.described | judged | {"settings": rows}

    def write_figures(self, folder: Path) -> None:
        setting.replace_file(folder / FIGURES, json.dumps(self.figures(), indent=2, default=repr) + "\n")

    def write_report(self, folder: str | os.PathLike[str]) -> Path:
        """Write index.html, which needs no other file, and results.json. Gives the page's path.

        Under torchrun only the first rank has the pictures, and the others write nothing.
        """
        folder = Path(folder)
        if self._writes:
            folder.mkdir(parents=True, exist_ok=True)
            self.write_figures(folder)
            figures = self.figures()
            for row, result in zip(figures["settings"], self._started(), strict=True):
                keys = [(result, sample.index) for sample in result.samples]
                row["pictures"] = [json.loads(self._pictures[key]) if key in self._pictures else None for key in keys]
                row["optimized"] = optimizations_in_words(result.optimizations)
            setting.replace_file(folder / PAGE, report.page(figures, self.verdict()))
        return folder / PAGE

    def __repr__(self) -> str:
        return table(self._started())


def _on_model(result: Result) -> setting.Keywords:
    return setting.on_model(result.settings)


def _by_optimizations(results: list[Result]) -> list[list[Result]]:
    kinds = list(map(_on_model, results))
    distinct = [kind for i, kind in enumerate(kinds) if kind not in kinds[:i]]
    return [[result for result in results if _on_model(result) == kind] for kind in distinct]
