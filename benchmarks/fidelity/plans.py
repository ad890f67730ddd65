"""What a plan gains over the dial: on the call that it was fitted to, and on other calls of its model.

python -m benchmarks.fidelity.plans other flux pixart wan   # calibrated at 40 steps; other steps, speeds and shifts
python -m benchmarks.fidelity.plans own pixart wan --old ../cache-dit-2.1.0   # against that checkout's `calibrate`
"""

import argparse
import dataclasses
import functools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import diffusers
import numpy as np
import torch

import cache_dit
from benchmarks.models import enlarged, reference

GUIDANCE = 5.0
FITTED = (40, 4, 1.0)  # steps, speed-up, and a factor on the scheduler's shift, where it has one
OTHERS = ((20, 3, 1.0), (30, 4, 0.6), (36, 3, 1.0), (50, 4, 1.7))
MODELS = ("flux", "flux-cfg", "pixart", "wan", "cifar", *(f"large-{name}" for name in enlarged.STAND_INS))


@functools.cache
def load(name: str, dtype: torch.dtype) -> tuple[object, Callable[[int, int, int], torch.Tensor]]:
    """A pipeline, and a function of the seed, steps and batch that runs it."""
    if name in reference.STEPS:
        pipe = reference.load(name).to(dtype)
        return pipe, functools.partial(reference.generate, pipe, guidance=GUIDANCE)
    if name == "cifar":
        pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
        pipe.set_progress_bar_config(disable=True)
        return pipe, lambda seed, steps, batch: torch.from_numpy(
            pipe(batch, torch.Generator().manual_seed(seed), num_inference_steps=steps, output_type="np").images
        )
    pipe = enlarged.load("flux" if name == "flux-cfg" else name.removeprefix("large-"), dtype)
    if name == "flux-cfg":  # the small network at its own size, under guidance
        large = pipe.transformer
        pipe.transformer, pipe.guidance = (
            enlarged.Enlarged(large.network, large.velocity, (4, 16, 16), 1, 1, 2),
            GUIDANCE,
        )
    return pipe, pipe


def picture(name: str, call: tuple[int, float, float], args: argparse.Namespace, **settings: object) -> torch.Tensor:
    """With no settings it is the uncached one, which is kept on disk."""
    (steps, _, factor), (pipe, generate) = call, load(name, getattr(torch, args.dtype))
    kept = args.keep / f"{name}-{args.dtype}-{steps}-{factor}-{args.seed}-{args.samples}.npy"
    if not settings and kept.exists():
        return torch.from_numpy(np.load(kept))
    usual = pipe.scheduler
    shifts = {key: usual.config[key] * factor for key in ("shift", "flow_shift") if key in usual.config}
    pipe.scheduler = type(usual).from_config(dict(usual.config), **shifts)
    if settings:
        cache_dit.enable_cache(pipe, **settings)
    result = generate(args.seed + steps, steps, args.samples).float()
    cache_dit.disable_cache(pipe)
    pipe.scheduler = usual
    if not settings:
        np.save(kept, result.numpy())
    return result


def calibrated(name: str, seed: int, args: argparse.Namespace) -> cache_dit.Plan:
    """From one batch of two."""
    (pipe, generate), (steps, speedup, _) = load(name, getattr(torch, args.dtype)), FITTED
    return cache_dit.calibrate(pipe, lambda _: generate(seed, steps, 2), speedup, cost=args.cost)


def calibrated_by_old(name: str, seed: int, args: argparse.Namespace) -> cache_dit.Plan:
    """The other checkout has our import name, so it runs this file in a process of its own."""
    path = args.keep / f"{name}-{args.dtype}-{seed}-{args.cost}-old.json"
    if not path.exists():
        script = f"import runpy; runpy.run_path({__file__!r})['calibrated']({name!r}, {seed}, args).save({str(path)!r})"
        given = f"import argparse; args = argparse.Namespace(dtype={args.dtype!r}, cost={args.cost})"
        subprocess.run([sys.executable, "-c", f"{given}; {script}"], cwd=args.old, check=True)
    return cache_dit.Plan.load(path)


def psnr(name: str, call: tuple[int, float, float], args: argparse.Namespace, plan: cache_dit.Plan | None) -> float:
    return reference.psnr(picture(name, call, args), picture(name, call, args, cache_config=plan, speedup=call[1]))


def other_calls(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    plan = calibrated(name, 1000 + args.seed, args)
    plan = dataclasses.replace(
        plan, weights=((),) * len(plan.computed)
    )  # they need every feature; no other call reads them
    plans = {"dial": None, "plan": plan}
    for feature in args.without:
        profile = plan.profile.whole() if feature == "bands" else dataclasses.replace(plan.profile, **{feature: ()})
        plans[f"without {feature}"] = dataclasses.replace(plan, profile=profile)
    return {label: [psnr(name, call, args, plan) for call in OTHERS[: args.calls]] for label, plan in plans.items()}


def own_call(name: str, args: argparse.Namespace) -> dict[str, list[float]]:
    seeds = [1000 + args.seed + k for k in range(args.calls)]
    ways = {"plan": calibrated} | ({"old plan": calibrated_by_old} if args.old else {})
    scores = {label: [psnr(name, FITTED, args, way(name, seed, args)) for seed in seeds] for label, way in ways.items()}
    return {"dial": [psnr(name, FITTED, args, None)]} | scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("call", choices=("own", "other"))
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--calls", type=int, default=4, help="how many other calls, or calibrations for the own call")
    parser.add_argument("--cost", type=float, default=4)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument(
        "--without", nargs="*", default=(), choices=("latents", "guidance", "bands"), help="features to leave out"
    )
    parser.add_argument("--old", type=Path, help="a checkout of another release")
    parser.add_argument(
        "--keep", type=lambda path: Path(path).resolve(), default="build/plans", help="for uncached runs"
    )
    args = parser.parse_args()
    args.keep.mkdir(parents=True, exist_ok=True)
    for name in args.models:
        scores = (own_call if args.call == "own" else other_calls)(name, args)
        for label, values in scores.items():
            lead = np.mean(values) - np.mean(scores["dial"])
            print(f"{name:16}{label:18}{lead:+5.1f} dB  " + " ".join(f"{value:5.1f}" for value in values), flush=True)


if __name__ == "__main__":
    main()
