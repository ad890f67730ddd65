"""The dial on small models enlarged to full-size latents, beside published schedules and plain fewer steps.

python -m benchmarks.fidelity.stand_ins [NAME ...]
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
import torch

import cache_dit
from benchmarks.models import enlarged, reference

# Computed steps, and steps. The other stand-ins get the default.
CASES = {"flux": [(25, 50), (17, 50), (10, 50), (14, 28), (9, 28)], "wan": [(25, 50), (17, 50), (12, 50)]}
DEFAULT_CASES = [(17, 50), (10, 40), (14, 28)]
# Searched on full-size models by the authors of LeMiCa and MeanCache, or solved from the error tables of DPCache.
PUBLISHED = Path(enlarged.__file__).with_name("schedules.jsonl")


def published_schedules(count, steps):
    """Those with `count` computed steps, scaled to `steps`."""
    found = set()
    for row in map(json.loads, PUBLISHED.read_text().splitlines()):
        if len(row["computed"]) == count and row["steps"] >= steps:
            computed = []
            for k, step in enumerate(row["computed"]):
                scaled = min(round(step * (steps - 1) / (row["steps"] - 1)), steps - count + k)
                computed.append(max(scaled, computed[-1] + 1) if computed else scaled)
            found.add(tuple(computed))
    return sorted(found)


def with_schedule(pipe, computed, slope, seed, steps, batch):
    """A generation in which each branch's output is reused, or with `slope` 1 extended along a line."""
    model, calls, history = pipe.transformer, itertools.count(), ([], [])

    def transformer(*args):
        step, branch = divmod(next(calls), 2)
        known = history[branch]
        if step in computed:
            known[:] = [*known[-1:], (step, model(*args))]
        (a, before), (b, last) = known[0], known[-1]
        return last + slope * (step - b) / max(b - a, 1) * (last - before)

    transformer.shape = model.shape
    return enlarged.Pipeline(transformer, pipe.scheduler, pipe.guidance, pipe.dtype)(seed, steps, batch)


def best_published(pipe, exact, count, seed, steps):
    """The best in hindsight of the two schedules that suit one sample best, with reuse or a line."""
    one = pipe(seed, steps, 1)
    ranked = sorted(
        published_schedules(count, steps), key=lambda c: -reference.psnr(one, with_schedule(pipe, c, 1, seed, steps, 1))
    )
    results = (with_schedule(pipe, c, slope, seed, steps, len(exact)) for c in ranked[:2] for slope in (0, 1))
    return max(reference.psnr(exact, result) for result in results)


def cached(pipe, seed, steps, batch, **settings):
    try:
        return cache_dit.enable_cache(pipe, **settings)(seed, steps, batch)
    finally:
        cache_dit.disable_cache(pipe)


def measure(name, seed, dtype, calibrate):
    """A row of PSNRs for each case."""
    pipe, batch = enlarged.load(name, dtype), 3 if name.startswith("wan") else 6
    cases = CASES.get(name, DEFAULT_CASES)
    exact = {steps: pipe(seed, steps, batch) for steps in {steps for _, steps in cases}}
    for count, steps in cases:
        row = {"model": name, "count": count, "steps": steps}
        row["fewer-steps"] = reference.psnr(exact[steps], pipe(seed, count, batch))
        row["published"] = best_published(pipe, exact[steps], count, seed, steps)
        row["dial"] = reference.psnr(exact[steps], cached(pipe, seed, steps, batch, speedup=steps / count))
        if calibrate and name in CASES and steps >= 3 * count:
            plan = cache_dit.calibrate(pipe, lambda pipe, steps=steps: pipe(seed + 1000, steps, 2), steps / count)
            row["calibrated"] = reference.psnr(exact[steps], cached(pipe, seed, steps, batch, cache_config=plan))
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="*", help=", ".join(enlarged.STAND_INS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--calibrate", action="store_true", help="also score a plan on flux and wan, from 3x up")
    parser.add_argument("--out", type=Path, default="build/curves", help="where `curves` finds the figures")
    args = parser.parse_args()
    print("| Enlarged model | Computed steps | Fewer steps | Published | The dial | Calibrated |\n" + "|---" * 6 + "|")
    rows = []
    for name in args.names or enlarged.STAND_INS:
        for row in measure(name, args.seed, getattr(torch, args.dtype), args.calibrate):
            cells = (
                f"{row[key]:.1f}" if key in row else "" for key in ("fewer-steps", "published", "dial", "calibrated")
            )
            print(f"| {name} | {row['count']} of {row['steps']} | {' | '.join(cells)} |", flush=True)
            rows.append(row)
    for name, group in itertools.groupby(rows, lambda row: row["model"]):
        leads = [row["dial"] - row["published"] for row in group]
        print(
            f"{name}: the dial leads the published methods by {np.mean(leads):+.1f} dB, and {min(leads):+.1f} at least"
        )
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "stand_ins.json").write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
