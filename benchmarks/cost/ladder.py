"""One call of enable_cache beside the same ingredients by hand, and beside other caches, on blocks of real width.

python -m benchmarks.cost.ladder [flux] [wan] [--peer /path/to/cache-dit-env/bin/python]

It needs torchao, in both environments, and a quiet machine. It exits with 1 if a target is missed. The peers' settings
come from a sweep of the reference models, which is made on the first run and kept in `--out`.
"""

import argparse
import gc
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

import cache_dit
from benchmarks.cost import peer_steps, wide
from benchmarks.fidelity import curves

SPEEDUP = 3
DIFFUSERS = {"flux": ["first-block", "taylorseer"], "wan": ["first-block", "seacache"]}  # those that run on each
IN_EVERY_BLOCK = ("taylorseer",)  # a skipped step of the others costs the same however deep the model is


def best_type():
    if wide.CUDA:
        return "float8_per_row" if torch.cuda.get_device_capability() >= (8, 9) else "int8_per_row"
    return "int8_per_row" if torch.cpu.get_capabilities().get("avx512_vnni") else "int8_weight_only"


def rungs(name, size, quant_type, backend="inductor", speedup=SPEEDUP, repeats=2):
    """Seconds of a generation on each rung, and of our first one. The rungs take turns, and each one's best counts."""
    base, steps = wide.model(name, size), wide.STEPS[name]
    hand = wide.by_hand(wide.twin(base), quant_type, backend)
    plain = {"eager": base, "compiled": wide.by_hand(wide.twin(base), None, backend), "compiled, quantised": hand}
    if size != "full":  # on a CPU it takes longer to compile than all the rest to run
        del plain["compiled"]
    uncached = {rung: wide.pipeline(net, size)[1] for rung, net in plain.items()}
    nets = {"the dial": base, "all by hand": hand, "one call": wide.twin(base)}
    cached = {rung: wide.pipeline(net, size) for rung, net in nets.items()}
    ours = {"compile": {"backend": backend}, "quantize_config": quant_type, "attention_backend": "auto"}
    for rung, (pipe, _) in cached.items():
        cache_dit.enable_cache(pipe, speedup=speedup, **ours if rung == "one call" else {})
    first = wide.seconds(cached["one call"][1])
    for generate in uncached.values():
        generate(num_inference_steps=1)
    times = {rung: [] for rung in (*uncached, *cached)}
    for _ in range(repeats):
        for rung, generate in uncached.items():
            times[rung].append(steps * statistics.mean(wide.step_seconds(generate, 4)))
        for rung, (_, generate) in cached.items():
            times[rung].append(wide.seconds(generate))
    return {rung: min(each) for rung, each in times.items()}, first


def judged(name, times):
    """Rows of (name, figure, whether it meets its target)."""
    for rung, seconds in times.items():
        yield f"{name}: {rung}", f"{seconds:.2f} s, {times['eager'] / seconds:.2f}x", True
    ratio = times["one call"] / times["all by hand"]
    yield f"{name}: our time over that by hand (at most 1.05)", f"{ratio:.3f}", ratio <= 1.05
    product = times["eager"] / times["compiled, quantised"] * times["eager"] / times["the dial"]
    share = times["eager"] / times["one call"] / product
    yield f"{name}: our gain over the gains multiplied (at least 0.9)", f"{share:.3f}", share >= 0.9


def environment():
    """The checkout must not hide the peer's package, which has the same name."""
    root = Path(cache_dit.__file__).parents[1]
    kept = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and Path(path) != root]
    return os.environ | {"PYTHONPATH": os.pathsep.join(kept)}


def sweep(name, method, python, out):
    """Each setting's work and PSNR on the trained reference model."""
    path = out / f"{name}-{method}.json"
    if not path.exists():
        job = {"model": name, "methods": [method], "steps": None, "samples": 4, "seed": 0}
        path.write_text(json.dumps(curves.run(python, job | {"device": "cpu", "dtype": "float32"})))
    return json.loads(path.read_bytes())


def work_at(psnr, points):
    """The most work that a method saves at this PSNR, interpolated between its settings. No cache counts as 60 dB."""
    best = [{"work": 1, "psnr": 60}, *curves.frontier(points, "work")][::-1]
    return math.exp(np.interp(psnr, [point["psnr"] for point in best], [math.log(point["work"]) for point in best]))


def peers(name, args):
    """Seconds of a generation with each other cache, at the dial's PSNR, and the work that it saves there."""
    dial = next(point for point in sweep(name, "dial", sys.executable, args.out) if point["setting"] == SPEEDUP)
    job = {"model": name, "size": args.size, "quantize": args.quantize, "backend": args.backend, "clock": args.clock}
    runs = [(sys.executable, DIFFUSERS[name], None)] + [(args.peer, ["cache-dit"], environment())] * bool(args.peer)
    for python, methods, env in runs:
        command = [python, peer_steps.__file__, json.dumps(job | {"methods": methods})]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=env).stdout
        for step in (json.loads(line) for line in printed.splitlines() if line.startswith('{"method"')):
            method, steps = step["method"], wide.STEPS[name]
            work = work_at(dial["psnr"], sweep(name, method, python, args.out))
            # A probe block is a third of this model, so it is charged only its share of the real one.
            share = 1 if method in IN_EVERY_BLOCK else 3 / wide.REAL_DEPTH[name]
            yield method, steps / work * step["computed"] + (steps - steps / work) * step["skipped"] * share, work


def measurements(args):
    leads = {}
    for name in args.models:
        others = [] if args.no_peers else list(peers(name, args))  # first, while this process is small
        times, first = rungs(name, args.size, args.quantize, args.backend, repeats=args.repeats)
        gc.collect()
        yield from judged(name, times)
        yield f"{name}: our first generation", f"{first:.1f} s", True
        for method, seconds, work in others:
            lead = seconds / times["one call"]
            yield f"{name}: {method}, saving {work:.2f}x", f"{seconds:.2f} s, {lead:.2f} times ours", True
            best = leads.setdefault("cache-dit" if method == "cache-dit" else "diffusers' best cache", {})
            best[name] = min(lead, best.get(name, math.inf))
    for peer, by_model in leads.items():
        mean = statistics.geometric_mean(by_model.values())
        yield f"our mean lead over {peer} (at least 1.25)", f"{mean:.2f}x", mean >= 1.25


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="*", default=list(wide.STEPS), help="flux, wan")
    add("--peer", metavar="PYTHON", help="the interpreter of an environment that has vipshop's cache-dit")
    add("--no-peers", action="store_true")
    add("--quantize", choices=["float8_per_row", "int8_per_row", "int8_weight_only", "none"], default=best_type())
    add("--size", choices=["shallow", "tiny"], default="shallow", help="tiny only tries the script")
    add("--backend", default="inductor")
    add("--repeats", type=int, default=1)
    add("--clock", choices=["perf_counter", "process_time"], default="perf_counter", help="the second for a busy CPU")
    add("--out", type=Path, default="build/ladder")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    wide.clock = getattr(time, args.clock)
    print(f"{args.quantize}, torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)
    args.quantize, missed = None if args.quantize == "none" else args.quantize, False
    for name, figure, met in measurements(args):
        print(f"{name:60}{figure}{'' if met else '  MISSED'}", flush=True)
        missed |= not met
    return int(missed and args.size != "tiny")


if __name__ == "__main__":
    sys.exit(main())
