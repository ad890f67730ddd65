"""What one transformer call sends under Ulysses, and how long it takes on gloo: ours beside diffusers' own.

python -m benchmarks.parallel.traffic [--ranks 2] [--tokens 1024] [--repeats 10]

The model has FLUX.1's 57 blocks, with 8 heads of 16. diffusers runs through `model.enable_parallelism`, without us.
"""

import argparse
import functools
import math
import re
import statistics
import time
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.parallel.flux import flux


def written():
    """Bytes that this process has written so far, to its sockets among others. Linux only."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def traffic(call):
    """Collectives, the float32 payload in them that leaves this rank, and all that it writes, headers included."""
    ranks = dist.get_world_size()
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.barrier()
        before = written()
        call()
        dist.barrier()  # the last send may still be on its way
        on_the_wire = written() - before
    sent = [event for event in profile.events() if event.name.startswith("gloo:") and "barrier" not in event.name]
    copies = [(ranks - 1) / (ranks if "all_to_all" in event.name else 1) for event in sent]  # the shards are even
    payload = sum(4 * math.prod(event.input_shapes[0]) * n for event, n in zip(sent, copies, strict=True))
    return len(sent), round(payload), on_the_wire


def enable_native(model):
    torch.accelerator.device_count = lambda: 1  # diffusers divides by it
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=dist.get_world_size()))


def enable_ours(model):
    cache_dit.enable_parallelism(model, ulysses_size=dist.get_world_size())


def measure(enable, model, inputs, expected, repeats, rank):
    enable(model)
    assert error(model(**inputs), expected) < 1e-4
    counts = traffic(lambda: model(**inputs))
    seconds = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        model(**inputs)
        seconds.append(time.perf_counter() - start)
    return *counts, statistics.median(seconds)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, choices=[2, 4, 8], default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="of the image; the text has an eighth as many")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model, inputs = flux(args.tokens, args.tokens // 8, small=True)
    expected = model(**inputs)
    start = time.perf_counter()
    model(**inputs)
    print(f"{'':12} {'collectives':>11} {'payload':>12} {'written':>12} {'seconds':>8}")
    print(f"{'one process':12} {0:11} {0:12} {0:12} {time.perf_counter() - start:8.3f}")
    for name, enable in {"diffusers": enable_native, "cache_dit": enable_ours}.items():
        work = functools.partial(measure, enable, model, inputs, expected, args.repeats)
        collectives, payload, wire, seconds = on_ranks(args.ranks, work)[0]
        print(f"{name:12} {collectives:11} {payload:12,} {wire:12,} {seconds:8.3f}")


if __name__ == "__main__":
    main()
