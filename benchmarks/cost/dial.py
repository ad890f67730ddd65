"""What the default policy itself costs, on the reference Wan. Run it on a quiet machine.

python -m benchmarks.cost.dial

It exits with 1 if the wall-clock speed-up is under 0.9 of the work saved.
"""

import sys
import time

import cache_dit
from benchmarks.models import reference

REPEATS = 3


def seconds(pipe, steps, batch):
    start = time.perf_counter()
    reference.generate(pipe, 0, steps, batch)
    return time.perf_counter() - start


def efficiency(speedup, batch):
    """The wall-clock speed-up, and the work saved. The two pipelines take turns, and each one's best time counts."""
    plain, cached = reference.load("wan"), cache_dit.enable_cache(reference.load("wan"), speedup=speedup)
    times = [[seconds(pipe, reference.STEPS["wan"], batch) for pipe in (plain, cached)] for _ in range(REPEATS)]
    before, after = map(min, zip(*times, strict=True))
    return before / after, cache_dit.summary(cached, logging=False)[0].speedup


def overhead(steps):
    """Seconds a step outside the transformer, uncached, then cached on a first call and a later one; bytes held."""
    pipe, inside = reference.load("wan"), []
    pipe.transformer.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter()))
    pipe.transformer.register_forward_hook(lambda *_: inside.append(time.perf_counter()))

    def outside():
        inside.clear()
        return (seconds(pipe, steps, 1) - sum(inside)) / steps

    plain = outside()
    cache_dit.enable_cache(pipe, speedup=4)
    return plain, outside(), outside(), cache_dit.summary(pipe, logging=False)[0].bytes_held


def main():
    print("| Batch | `speedup` | Work saved | Wall-clock | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for batch, speedup in ((12, 2), (12, 3), (12, 4), (1, 2), (1, 4)):
        faster, saved = efficiency(speedup, batch)
        ratios += [faster / saved] * (batch > 1)  # one tiny sample costs little more than the scheduler's own step
        print(f"| {batch} | {speedup} | {saved:.2f}x | {faster:.2f}x | {faster / saved:.2f} |", flush=True)
    print("\n| Steps | Uncached | Cached, first call | Cached, later calls | Held |\n|---|---|---|---|---|")
    for steps in (51, 200, 500):  # not 50, whose first call is behind us
        *times, held = overhead(steps)
        print(f"| {steps} | {' | '.join(f'{t * 1e3:.2f} ms' for t in times)} | {held / 2**10:.0f} KiB |", flush=True)
    return int(min(ratios) < 0.9)


if __name__ == "__main__":
    sys.exit(main())
