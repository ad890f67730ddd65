"""The block cache's CPU time against cache-dit 1.5.3's, at equal settings.

    python -m benchmarks.cost.block_cache --old ../old/bin/python

`differential.py` says how to make that environment. Both packages run in it, so that they share one build of torch,
each in a process of its own with one thread, and they take turns. Exits with 1 if ours is slower.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SERVER = {
    "Fn_compute_blocks": 1,
    "max_warmup_steps": 4,
    "residual_diff_threshold": 0.24,
    "max_continuous_cached_steps": 3,
}
# The model, its batch, and whether TaylorSeer forecasts.
# "flux57" has FLUX.1's 57 blocks, but is so narrow that its time is the host's.
CASES = [
    ("flux", 1, False),
    ("flux", 12, False),
    ("flux", 12, True),
    ("wan", 1, False),
    ("wan", 12, False),
    ("flux57", 1, False),
]


def work(name: str, batch: int, taylorseer: bool) -> None:
    """Answer each line of input with one generation's CPU seconds and skipped steps."""
    sys.path.append(str(ROOT))  # last, so that the installed `cache_dit` is used unless PYTHONPATH has ours
    import torch

    import cache_dit
    from benchmarks.models import reference

    pipe, settings = reference.load(model := name.removesuffix("57")), SERVER
    if name != model:
        torch.manual_seed(0)
        narrow = {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 1}
        pipe.transformer = type(pipe.transformer).from_config(pipe.transformer.config, **narrow).eval()
        settings = SERVER | {"residual_diff_threshold": 0.99}  # its weights are random
    calibrator = cache_dit.TaylorSeerCalibratorConfig() if taylorseer else None
    cache_dit.enable_cache(pipe, cache_config=cache_dit.DBCacheConfig(**settings), calibrator_config=calibrator)
    for _ in sys.stdin:
        start = time.process_time()
        reference.generate(pipe, 0, reference.STEPS[model], batch)
        seconds = time.process_time() - start
        print(json.dumps([seconds, cache_dit.summary(pipe, logging=False)[-1].cached_steps]), flush=True)


def timed(worker: subprocess.Popen) -> tuple[float, list[int]]:
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def measure(python: str, case: int, rounds: int) -> tuple[list[float], list[float], int]:
    """Their seconds and ours in each round, and how many steps both skip."""
    quiet = dict.fromkeys(("CACHE_DIT_LOG_LEVEL", "DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY"), "error")
    env = os.environ | quiet | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    command = [python, str(Path(__file__).resolve()), f"--work={case}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen(command, env=env | {"PYTHONPATH": ""}, **pipes) as old,
        subprocess.Popen(command, env=env | {"PYTHONPATH": str(ROOT)}, **pipes) as new,
    ):
        (_, skipped), (_, ours) = timed(old), timed(new)  # these warm up
        if skipped != ours:
            raise SystemExit(f"they skip different steps: {skipped} and {ours}")
        seconds = {old: [], new: []}
        for index in range(rounds):
            for worker in (old, new) if index % 2 else (new, old):
                seconds[worker].append(timed(worker)[0])
    return seconds[old], seconds[new], len(skipped)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--old", help="a Python that has cache-dit 1.5.3")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)), help="rows, from 0; default: all")
    parser.add_argument("--work", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work is not None:
        work(*CASES[options.work])
        return 0
    if not options.old:
        parser.error("--old is required")
    print("| Model | Batch | Skipped steps | 1.5.3 | Ours | Ratio (quartiles) |\n|---|---|---|---|---|---|")
    medians = []
    for case in options.cases:
        name, batch, taylorseer = CASES[case]
        old, new, skipped = measure(os.path.abspath(options.old), case, options.rounds)
        low, median, high = statistics.quantiles([ours / theirs for ours, theirs in zip(new, old, strict=True)])
        times = " | ".join(f"{statistics.median(each) * 1e3:.0f} ms" for each in (old, new))
        ratio = f"{median:.2f} ({low:.2f} to {high:.2f})"
        print(f"| {name}{', TaylorSeer' * taylorseer} | {batch} | {skipped} | {times} | {ratio} |", flush=True)
        medians.append(median)
    return int(max(medians) > 1)


if __name__ == "__main__":
    sys.exit(main())
