"""Time a computed and a skipped step of other caches, on blocks that are quantised and compiled by hand.

`ladder.py` starts it, for cache-dit in that package's own environment. Random weights give a cache nothing to decide
on, so each is run once with a setting that never skips, and once with one that skips all it may.
"""

import json
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import diffusers
import torch

sys.path.append(str(Path(__file__).parents[2]))  # last, so that an installed cache-dit comes before the checkout

import cache_dit
from benchmarks.cost import wide

STEPS = 6
ALWAYS = 1e9


@contextmanager
def dbcache(pipe, skips):
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=ALWAYS * skips)
    cache_dit.enable_cache(pipe, config, cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=1))
    yield
    cache_dit.disable_cache(pipe)


def hooked(make):
    @contextmanager
    def setting(pipe, skips):
        pipe.transformer.enable_cache(make(pipe.transformer, skips))
        yield
        pipe.transformer.disable_cache()

    return setting


METHODS = {
    "cache-dit": dbcache,
    "first-block": hooked(lambda _, skips: diffusers.FirstBlockCacheConfig(threshold=ALWAYS * skips)),
    "taylorseer": hooked(
        lambda net, skips: diffusers.TaylorSeerCacheConfig(
            cache_interval=100, disable_cache_before_step=2 if skips else 100, taylor_factors_dtype=net.dtype
        )
    ),
    "seacache": hooked(
        lambda _, skips: diffusers.SeaCacheConfig(threshold=ALWAYS if skips else 1e-9, max_consecutive_cached=STEPS)
    ),
}


def main(job):
    wide.clock = getattr(time, job["clock"])
    torch._dynamo.config.cache_size_limit = 1024  # as both projects advise
    net = wide.by_hand(wide.model(job["model"], job["size"]), job["quantize"], job["backend"])
    pipe, generate = wide.pipeline(net, job["size"])
    for method in job["methods"]:
        times = []
        for skips in (False, True):
            with METHODS[method](pipe, skips):
                times.append(sorted(wide.step_seconds(generate, STEPS)))  # the slowest ones compile
        steps = {"computed": statistics.mean(times[0][:3]), "skipped": times[1][0]}
        print(json.dumps({"method": method, **steps}), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
