"""The dial under strong guidance, beside plain fewer steps at equal cost, and how often it warns.

python -m benchmarks.fidelity.guidance
"""

import argparse
import itertools
import logging

import numpy as np
import torch

import cache_dit
from benchmarks.models import reference

SPEEDUPS = (None, 3)


def measure(name, guidance, steps, speedups=SPEEDUPS, seed=0, batch=4, dtype=torch.float32):
    """For each speed-up: computed steps, the dial's PSNR, that of as many plain steps, and whether the dial warned."""
    pipe = reference.load(name).to(dtype)
    exact = reference.generate(pipe, seed, steps, batch, guidance)
    for speedup in speedups:
        result = reference.generate(cache_dit.enable_cache(pipe, speedup=speedup), seed, steps, batch, guidance)
        stats = cache_dit.summary(pipe, logging=False)[0]
        cache_dit.disable_cache(pipe)
        count = len(stats.computed_steps)
        fewer = reference.generate(pipe, seed, count, batch, guidance)
        yield count, reference.psnr(exact, result), reference.psnr(exact, fewer), bool(stats.notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--guidance", type=float, nargs="+", default=[3, 5, 7, 10])
    parser.add_argument("--steps", type=int, nargs="+", default=[12, 20, 30, 40])
    parser.add_argument("--speedups", type=float, nargs="+", default=SPEEDUPS, help="default: none given, and 3")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    args = parser.parse_args()
    logging.getLogger("cache_dit").setLevel(logging.ERROR)
    print("Each cell is the dial's PSNR (its lead), for each speed-up; ! marks a warning.\n")
    head = ["Model", "Guidance", *(f"{steps} steps" for steps in args.steps)]
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    runs = []
    for name, guidance in itertools.product(("pixart", "wan"), args.guidance):
        cells = []
        for steps in args.steps:
            found = list(measure(name, guidance, steps, args.speedups, args.seed, dtype=getattr(torch, args.dtype)))
            cells.append(
                " / ".join(f"{ours:.1f} ({ours - fewer:+.1f}){'!' * warned}" for _, ours, fewer, warned in found)
            )
            runs += [(ours - fewer, warned) for _, ours, fewer, warned in found]
        print(f"| {name} | {guidance:g} | {' | '.join(cells)} |", flush=True)
    leads, warned = map(np.array, zip(*runs, strict=True))
    print(f"\nMean lead {leads.mean():+.1f} dB; over 1 dB behind in {(leads < -1).sum()} of {len(leads)}.")
    for label, chosen in (("over 3 dB behind", leads < -3), ("8 dB or more ahead", leads >= 8)):
        print(f"It warned in {warned[chosen].sum()} of the {chosen.sum()} runs that are {label}.")


if __name__ == "__main__":
    main()
