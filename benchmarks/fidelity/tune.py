"""What `tune` promises: its floor holds on new requests, it computes nearly the fewest steps, and it is cheap.

python -m benchmarks.fidelity.tune [flux pixart wan] [--requests 19] [--new 40] [--floors 25 30 35] [--calibrate]

Only the steps are searched. The result is then scored without `tune`'s code: by `enable_cache`, on other seeds, and at
every lower count of steps.
"""

import argparse
import functools
import time
from statistics import fmean

import torch

import cache_dit
from benchmarks.models import reference

STEPS_ONLY = {"compile": False, "quantize_config": None, "attention_backend": None}
FIRST_NEW_SEED = 10_000


class Scorer:
    def __init__(self, name, steps):
        self.pipe, self.steps = reference.load(name), steps or reference.STEPS[name]
        self.uncached = functools.cache(lambda seed: self.picture({"speedup": 1}, seed))

    def request(self, seed):
        return reference.arguments(self.pipe, seed, self.steps)

    def picture(self, settings, seed):
        call = self.request(seed)
        made = cache_dit.enable_cache(self.pipe, **settings)(**call, generator=torch.Generator().manual_seed(seed))[0]
        cache_dit.disable_cache(self.pipe)
        return made / 2 if call["output_type"] == "latent" else made

    def holds(self, settings, seed, floor):
        return reference.psnr(self.uncached(seed), self.picture(settings, seed)) >= floor

    def fewest(self, settings, seeds, floor, most):
        """The first count of steps, from 1 up, that holds on every seed. A seed that misses is tried first next."""
        seeds = list(seeds)
        for count in range(1, most):
            at_count = settings | {"speedup": self.steps / count}
            missed = next((seed for seed in seeds if not self.holds(at_count, seed, floor)), None)
            if missed is None:
                return count
            seeds.sort(key=lambda seed: seed != missed)
        return most


def measure(scorer, seeds, new, floor, calibrate):
    pipe, requests = scorer.pipe, [scorer.request(seed) | {"seed": seed} for seed in seeds]
    with reference.work_meter(pipe.transformer) as one:
        start = time.process_time()
        reference.generate(pipe, seeds[0], scorer.steps)
        seconds = time.process_time() - start
    with reference.work_meter(pipe.transformer) as work:
        start = time.process_time()
        best = cache_dit.tune(pipe, requests, floor, calibrate=calibrate, **STEPS_ONLY)
        cost = time.process_time() - start
    count = len(best.computed_steps)
    return {
        "steps": count,
        "fewest": scorer.fewest(best.settings, seeds, floor, count),
        "holds": all(scorer.holds(best.settings, seed, floor) for seed in seeds),
        "new": fmean(scorer.holds(best.settings, FIRST_NEW_SEED + i, floor) for i in range(new)) if new else 1,
        "work": work[0] / one[0] / len(seeds),
        "time": cost / seconds / len(seeds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(reference.STEPS))
    parser.add_argument("--requests", type=int, default=19, help="each floor is tuned on seeds of its own")
    parser.add_argument("--new", type=int, default=40, help="how many new requests test each result")
    parser.add_argument("--floors", type=float, nargs="+", default=[25, 30, 35])
    parser.add_argument("--steps", type=int, help="default: each pipeline's own")
    parser.add_argument("--calibrate", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Floor | Computed | Fewest | New requests that hold | Cost in work | In CPU time |")
    print("|---" * 7 + "|")
    rows = []
    for name in args.names:
        scorer = Scorer(name, args.steps)
        for i, floor in enumerate(args.floors):
            seeds = range(i * args.requests, (i + 1) * args.requests)
            rows.append(row := measure(scorer, seeds, args.new, floor, args.calibrate))
            new = f"{row['new']:.0%}" if args.new else "not run"
            cells = (
                f"{row['steps']} of {scorer.steps} | {row['fewest']} | {new} | {row['work']:.1f} | {row['time']:.1f}"
            )
            print(f"| {name} | {floor:g} dB | {cells} |", flush=True)
    promises = {
        "the floor holds on the requests that were given": all(row["holds"] for row in rows),
        "at most one step more than the fewest": all(row["steps"] <= row["fewest"] + 1 for row in rows),
        "at most 6 uncached generations a request": all(row["work"] <= 6 for row in rows),
    }
    if args.new and args.requests >= 19:
        held = fmean(row["new"] for row in rows)
        promises[f"at least 90% of new requests hold ({held:.1%})"] = held >= 0.9
    for promise, kept in promises.items():
        print("Kept:" if kept else "MISSED:", promise)
    raise SystemExit(not all(promises.values()))


if __name__ == "__main__":
    main()
