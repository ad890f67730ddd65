"""`cache-dit compare`: run each setting on each prompt, and score it against the uncached result."""

import argparse
import functools
import inspect
import math
import sys
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import load_image
from tqdm import tqdm

import cache_dit
from cache_dit import checks
from cache_dit.cli import loading, metrics, pictures, report
from cache_dit.cli.errors import CommandError, explained, require
from cache_dit.cli.measure import Generation, generate
from cache_dit.cli.results import Comparison, Kind, Sample, Setting

CALIBRATION_RUNS = 4
_RESERVED = {
    "prompt": "use --prompts",
    "num_inference_steps": "use --steps",
    "generator": "use --seed",
    "output_type": "the pictures are scored as floats",
    "return_dict": "the pictures are scored as floats",
}
_SCHEDULES = ("sigmas", "timesteps")  # either one overrides num_inference_steps


def run(args: argparse.Namespace) -> None:
    # Everything that can be refused comes before the weights are loaded.
    cls = loading.class_of(loading.read_config(args.model, loading.INDEX))
    given, steps = _check_call(cls, args)
    arguments = {key: _opened(key, value) for key, value in given.items()}
    device = loading.choose_device(args.device)
    dtype = loading.choose_dtype(device, args.dtype)
    if args.cpu_offload and device.type == "cpu":
        raise CommandError("--cpu-offload needs an accelerator, and the device is cpu")
    scorers = _scorers(args.lpips)
    with explained(f"cannot write to --out {args.out}"):
        args.out.mkdir(parents=True, exist_ok=True)

    pipe = loading.load_pipeline(args.model, device, dtype, args.cpu_offload)
    pipe.set_progress_bar_config(leave=False, disable=None)
    prompts = args.prompts or [None]
    comparison = Comparison(
        model=args.model,
        pipeline=cls.__name__,
        versions=loading.versions("torch", "diffusers"),
        device=loading.device_name(device),
        dtype=str(dtype).removeprefix("torch."),
        arguments=given,
        prompts=prompts,
        seeds=[args.seed + i for i in range(len(prompts))],
        min_psnr=args.min_psnr,
        settings=_settings(steps, sorted(set(args.speedup)), args.calibrate, args.out),
    )
    job = _Job(pipe, arguments, comparison, scorers)
    with explained(f"{cls.__name__} failed"):
        job.warm_up()
        if args.calibrate:
            job.calibrate()
        try:
            job.score(args.out)
        finally:
            if comparison.settings[0].samples:
                report.write(comparison, args.out)
                print(report.as_text(comparison, args.out))


def _check_call(cls: type, args: argparse.Namespace) -> tuple[dict[str, Any], int]:
    """The arguments that every setting shares, and the uncached number of steps."""
    name = cls.__name__
    parameters = inspect.signature(cls.__call__).parameters
    named = [key for key, p in parameters.items() if p.kind is not p.VAR_KEYWORD and key != "self"]
    sizes = {key: getattr(args, key) for key in ("height", "width") if getattr(args, key)}
    for key in ("num_inference_steps", *sizes, *(["prompt"] if args.prompts else [])):
        if key not in named:
            raise CommandError(f"{name} takes no {key}")
    if "prompt" in named and not args.prompts:
        raise CommandError(f"{name} needs --prompts FILE, with one prompt a line")
    given = sizes | dict(args.set)
    # Many pipelines take **kwargs, and would ignore a misspelt name.
    checks.known(f"argument of {name}: --set", given, named, CommandError)
    for key in given.keys() & _RESERVED:
        raise CommandError(f"--set {key} is not allowed; {_RESERVED[key]}")
    for key in named:
        if parameters[key].default is inspect.Parameter.empty and key not in (*given, *_RESERVED):
            raise CommandError(f"{name} needs --set {key}=VALUE")
    listed = [len(given[key]) for key in _SCHEDULES if isinstance(given.get(key), list | tuple)]
    if listed and args.steps not in (None, listed[0]):
        raise CommandError(f"--steps is {args.steps}, but --set lists {listed[0]} steps")
    steps = listed[0] if listed else args.steps or parameters["num_inference_steps"].default
    if not isinstance(steps, int):
        raise CommandError(f"{name} has no default number of steps; give --steps")
    return given, steps


def _opened(key: str, value: Any) -> Any:
    """An argument such as `image` or `mask_image` names a picture's file."""
    if not isinstance(value, str) or "image" not in key.split("_"):
        return value
    with explained(f"cannot open --set {key}={value}"):
        return load_image(value)


def _scorers(lpips: bool) -> dict[str, metrics.Metric]:
    scorers: dict[str, metrics.Metric] = {"psnr": metrics.psnr, "ssim": metrics.ssim}
    if lpips:
        require("lpips", "lpips")
        with explained("cannot load LPIPS"):
            scorers["lpips"] = metrics.load_lpips()
    return scorers


def _settings(steps: int, speedups: list[float], calibrate: bool, out: Path) -> list[Setting]:
    settings = [Setting("uncached", Kind.UNCACHED, steps)]
    for speedup in speedups:
        settings.append(Setting(f"{speedup:g}x cached", Kind.CACHED, steps, speedup))
        if calibrate:
            plan = (out / f"plan-{speedup:g}x.json").as_posix()
            settings.append(Setting(f"{speedup:g}x calibrated", Kind.CALIBRATED, steps, speedup, plan))
        fewer = max(1, math.floor(steps / speedup + 1e-9))
        if all(setting.steps != fewer for setting in settings):
            settings.append(Setting(f"{fewer} step{'s' * (fewer > 1)}", Kind.FEWER_STEPS, fewer))
    return settings


class _Job:
    """Fills in a comparison."""

    def __init__(
        self, pipe: Any, arguments: dict[str, Any], comparison: Comparison, scorers: dict[str, metrics.Metric]
    ):
        self.pipe, self.arguments, self.comparison, self.scorers = pipe, arguments, comparison, scorers

    def warm_up(self) -> None:
        """The fastest cached setting runs every kernel that will be timed, and soon shows a bad argument."""
        print("Warming up", file=sys.stderr)
        cached = [setting for setting in self.comparison.settings if setting.kind is Kind.CACHED]
        self._generate(cached[-1], self.comparison.prompts[0], self.comparison.seeds[0])

    def calibrate(self) -> None:
        prompts, seeds = self.comparison.prompts, self.comparison.calibration_seeds
        seeds += [max(self.comparison.seeds) + 1 + i for i in range(CALIBRATION_RUNS)]
        for setting in self.comparison.settings:
            if setting.plan:
                print(f"Calibrating {setting.plan}", file=sys.stderr)
                calls = [self._call(setting, prompts[i % len(prompts)]) for i in range(len(seeds))]
                runs = [functools.partial(generate, arguments=c, seed=s) for c, s in zip(calls, seeds, strict=True)]
                cache_dit.calibrate(self.pipe, runs, speedup=setting.speedup).save(setting.plan)

    def score(self, out: Path) -> None:
        """Prompt by prompt, so that one uncached result is held at a time, and an early stop still compares."""
        comparison = self.comparison
        with tqdm(total=len(comparison.prompts) * len(comparison.settings), unit="run") as progress:
            for prompt, seed in zip(comparison.prompts, comparison.seeds, strict=True):
                exact = None
                for setting in comparison.settings:
                    progress.set_description(setting.name)
                    made = self._generate(setting, prompt, seed)
                    self._record(setting, made, exact)
                    exact = made.pixels if exact is None else exact
                    report.write_figures(comparison, out)
                    progress.update()
                report.write(comparison, out)

    def _call(self, setting: Setting, prompt: str | None) -> dict[str, Any]:
        call = self.arguments | {"num_inference_steps": setting.steps} | ({"prompt": prompt} if prompt else {})
        for key in _SCHEDULES:
            if levels := call.get(key):
                call[key] = [levels[i * len(levels) // setting.steps] for i in range(setting.steps)]
        return call

    def _generate(self, setting: Setting, prompt: str | None, seed: int) -> Generation:
        cache_dit.disable_cache(self.pipe)
        if setting.plan:
            cache_dit.enable_cache(self.pipe, cache_config=cache_dit.Plan.load(setting.plan))
        elif setting.speedup:
            cache_dit.enable_cache(self.pipe, speedup=setting.speedup)
        return generate(self.pipe, self._call(setting, prompt), seed)

    def _record(self, setting: Setting, made: Generation, exact: torch.Tensor | None) -> None:
        stats = cache_dit.summary(self.pipe, logging=False)
        notes = [note for entry in stats for note in entry.notes]
        if made.pixels.isnan().any():
            if exact is None:
                raise CommandError("the uncached result holds NaN; try another --dtype")
            notes.append("A result held NaN, which is scored as black.")
        pixels = made.pixels.nan_to_num()
        scores = {} if exact is None else {name: score(exact, pixels) for name, score in self.scorers.items()}
        room = self.comparison.picture_bytes < pictures.MOST_BYTES
        # img2img runs only some of its steps, and Heun's method takes two for one.
        ran = getattr(self.pipe, "_num_timesteps", setting.steps)
        computed = {step for entry in stats for step in entry.computed_steps}
        setting.computed_steps = sorted(computed or range(ran))
        setting.skipped_steps = sorted({step for entry in stats for step in entry.cached_steps} - computed)
        setting.notes = list(dict.fromkeys(setting.notes + notes))
        setting.samples.append(
            Sample(
                seconds=made.seconds,
                calls=made.calls,
                peak_bytes=made.peak_bytes,
                cache_bytes=sum(entry.bytes_held for entry in stats),
                scores=scores,
                pictures=pictures.encode(pixels, exact) if room else None,
            )
        )
