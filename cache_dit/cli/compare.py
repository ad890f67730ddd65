"""`cache-dit compare`: choose the rows from the flags, have them measured, and write the report as it grows."""

import argparse
import functools
import math
import re
import sys
from pathlib import Path

import cache_dit
from cache_dit import api, optimize
from cache_dit.caching.plans.plan import MOST_BYTES
from cache_dit.cli import call, deployment
from cache_dit.cli.errors import CommandError, explained
from cache_dit.legacy.settings import _sections
from cache_dit.tuning import measure, metrics, requests, settings
from cache_dit.tuning.compare import FIGURES, PAGE, Comparison
from cache_dit.tuning.requests import SeededRequest
from cache_dit.tuning.results import Kind, Result
from cache_dit.tuning.runner import Runner, fewer_steps

SPEEDUPS = (2, 3, 4)
CALIBRATION_RUNS = 4


def run(args: argparse.Namespace) -> int:
    # Everything that can be refused comes before the weights are loaded.
    if args.check and args.min_psnr is None:
        raise CommandError("--check needs --min-psnr DB")
    cls, listed = call.checked(args)
    seeded = requests.checked(cls, listed)
    steps = {request.steps for request in seeded}
    files = [_row_of_file(path, steps) for path in dict.fromkeys(args.config)]
    load = deployment.prepare(cls, args)
    with explained("cannot load LPIPS"):
        scorers = metrics.chosen(args.lpips)
    deployment.check_writable(args.out, args.out)

    speedups = args.speedup or (() if args.check and files else SPEEDUPS)
    rows = _rows(seeded, sorted(set(speedups)), args.out if args.calibrate else None)
    named = files + [row for row in rows if row.kind is not Kind.FEWER_STEPS]
    common = {"compile": True} if args.compile else {}
    runner = Runner(load(), seeded, scorers, [file.settings for file in files], common)
    with explained(f"{cls.__name__} failed"), runner:
        for file in files:
            with explained(f"cannot use --config {file.name}"):
                api.cache_policy(runner.pipe, **file.settings)
        _announce("Warming up")
        runner.check_requests()
        comparison = Comparison(runner, rows + files, args.min_psnr)
        comparison.described |= {"model": args.model, "loras": args.lora}
        if args.calibrate:
            comparison.described["calibration_seeds"] = _calibrate(runner, rows)
        _measure(runner, comparison, files, args.out)
    missed = [row.name for row in named if not row.holds(args.min_psnr)] if args.check else []
    if missed:
        _announce(f"cache-dit: {args.min_psnr:g} dB is missed by {', '.join(missed)}")
        return 1
    if failed := [row for row in comparison if row.error and not row.refused]:
        raise CommandError(f"{failed[0].name} failed: {failed[0].error}")
    return 0


def _announce(text: str) -> None:
    if deployment.is_first_rank():
        print(text, file=sys.stderr)


def _row_of_file(path: Path, steps: set[int | None]) -> Result:
    """That of a settings file or a plan, in a comparison whose requests have these numbers of steps."""
    name = path.as_posix()
    with explained(f"cannot use --config {name}"):
        with path.open("rb") as file:
            is_plan = re.search(rb'"version"\s*:', file.read(MOST_BYTES))
        if is_plan:
            return Result({"cache_config": cache_dit.Plan.load(path)}, name, plan=name)
        sections = _sections(path)
        needs_ranks = deployment.rank_count() == 1 and sections.pop("parallelism_config", None)
        result = Result(settings.as_typed(cache_dit.load_configs(sections)) if sections else {}, name, config=name)
        optimize.check(**settings.switched_on(result.settings, settings.OPTIMIZATIONS))
    if not result.settings:
        raise CommandError(f"--config {name} has nothing to compare" + " without torchrun" * bool(needs_ranks))
    if needs_ranks:
        result.notes.append(f"The parallelism_config of {name} is left out: there is one rank. Start with torchrun.")
    else:
        result.loaded_by = f"**cache_dit.load_configs({name!r})"
    own = getattr(result.settings.get("cache_config"), "num_inference_steps", None)
    if own is not None and (others := steps - {own}):
        result.notes.append(f"{name} is written for {own} steps, and this comparison has {others.pop()}.")
    return result


def _rows(seeded: list[SeededRequest], speedups: list[float], plans_folder: Path | None) -> list[Result]:
    """Each speed-up stands beside plain fewer steps at the same cost."""
    rows, counts = [], [[request.steps or 1 for request in seeded]]
    for speedup in speedups:
        rows.append(_dial(speedup))
        if plans_folder:
            plan = (plans_folder / f"plan-{speedup:g}x.json").as_posix()
            rows.append(Result({"speedup": speedup}, f"{speedup:g}x calibrated", Kind.CALIBRATED, plan=plan))
        if (fewer := [fewer_steps(steps, speedup) for steps in counts[0]]) not in counts:
            counts.append(fewer)
            name = f"{fewer[0]} step{'s' * (fewer[0] > 1)}" if len(set(fewer)) == 1 else f"{speedup:g}x fewer steps"
            rows.append(Result({}, name, Kind.FEWER_STEPS, steps=fewer[0], fewer_steps=speedup))
    return rows


def _dial(speedup: float) -> Result:
    return Result({"speedup": speedup}, f"{speedup:g}x cached", Kind.CACHED)


def _calibrate(runner: Runner, rows: list[Result]) -> list[int]:
    """Give each calibrated row its plan, fitted on other seeds than those that are scored. Returns those seeds."""
    seeded = runner.requests
    seeds = [max(request.seed for request in seeded) + 1 + i for i in range(CALIBRATION_RUNS)]
    # A plan's weights are fitted for one call, and its other knowledge serves the rest.
    alike = [each for each in seeded if _call_of(each) == _call_of(seeded[0])]
    calls = [SeededRequest(alike[i % len(alike)].arguments, seed).opened() for i, seed in enumerate(seeds)]
    runs = [functools.partial(measure.generate, request=each) for each in calls]
    for row in rows:
        if row.kind is Kind.CALIBRATED and row.plan:
            _announce(f"Calibrating {row.plan}")
            row.settings["cache_config"] = cache_dit.calibrate(runner.pipe, runs, speedup=row.settings["speedup"])
            if deployment.is_first_rank():
                row.settings["cache_config"].save(row.plan)
    return seeds


def _call_of(request: SeededRequest) -> dict[str, object]:
    return {key: value for key, value in request.arguments.items() if "prompt" not in key}


def _measure(runner: Runner, comparison: Comparison, files: list[Result], out: Path) -> None:
    """Ctrl-C or a failure keeps what has been measured."""
    reports = deployment.is_first_rank()

    def write(ends_a_round: bool) -> None:
        if reports:
            (comparison.write_report if ends_a_round else comparison.write_figures)(out)

    try:
        comparison.measure(runner, write)
        for file in files:
            _put_beside_dial(file, comparison, max(runner.steps))
        comparison.measure(runner, write)
    finally:
        if reports and comparison.uncached.samples:
            comparison.write_report(out)
            lines = [comparison, "", *filter(None, comparison.verdict()), f"Wrote {out / PAGE} and {out / FIGURES}"]
            print(*lines, sep="\n")


def _put_beside_dial(file: Result, comparison: Comparison, steps: int) -> None:
    """The dial that does the nearest amount of work, with the file's optimisations. It is added if there is none."""
    optimizations = settings.on_model(file.settings)
    if file.error or (optimizations and "cache_config" not in file.settings):  # it would stand beside itself
        return
    count = max(1, round(steps / file.work_speedup))
    dial = _dial(math.floor(100 * steps / count) / 100)
    if optimizations:
        dial = Result(dial.settings | optimizations, f"{dial.name}, as {file.name}")
    else:
        dials = (row for row in comparison if row.kind is Kind.CACHED)
        dial = next((row for row in dials if fewer_steps(steps, row.settings["speedup"]) == count), dial)
    if dial not in comparison:
        comparison.append(dial)
    file.beside = dial.name
    comparison.remove(file)
    comparison.insert(comparison.index(dial), file)
