"""A server's life: requests of mixed sizes and step counts, a tenth of them interrupted. Does anything pile up?

python -m benchmarks.cost.leaks [--requests 500] [--device cuda]
"""

import argparse
import gc
import random
from contextlib import suppress
from typing import Any

import psutil
import torch

import cache_dit
from benchmarks.models import reference

POLICIES: dict[str, dict[str, Any] | None] = {
    "no cache": None,
    "whole steps": {},
    "blocks": {"cache_config": cache_dit.DBCacheConfig(Fn_compute_blocks=1, residual_diff_threshold=0.3)},
    "layers": {"cache_config": cache_dit.LayerCacheConfig("single_transformer_blocks.*.attn")},
}


class CancelledError(Exception):
    pass


def request(pipe: Any, draw: random.Random, prompt: dict[str, torch.Tensor]) -> None:
    steps, fate = draw.randint(10, 20), draw.random()
    last = draw.randrange(steps)

    def callback(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        if step == last and fate < 0.05:
            raise CancelledError
        pipe._interrupt = step == last and fate < 0.1
        return tensors

    size = {"height": draw.choice([16, 24, 32]), "width": draw.choice([16, 24, 32])}
    with suppress(CancelledError):
        pipe(**prompt, **size, num_inference_steps=steps, output_type="latent", callback_on_step_end=callback)


def usage(device: str) -> tuple[float, int, int]:
    """MiB in use, live tensors, and live Python objects."""
    gc.collect()
    used = torch.cuda.memory_allocated() if device == "cuda" else psutil.Process().memory_info().rss
    things = gc.get_objects()
    return used / 2**20, sum(issubclass(type(thing), torch.Tensor) for thing in things), len(things)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    tokens, pooled, *_ = reference.embeddings(0, 1, torch.device(args.device))
    prompt = {"prompt_embeds": tokens, "pooled_prompt_embeds": pooled}
    print(f"Growth over {args.requests} requests, after 30 to warm up\n\n| Policy | MiB | Tensors | Python objects |")
    print("|---|---|---|---|")
    for name, settings in POLICIES.items():
        pipe, draw, readings = reference.load("flux").to(args.device), random.Random(0), []
        if settings is not None:
            cache_dit.enable_cache(pipe, **settings)
        for count in (30, args.requests):
            for _ in range(count):
                request(pipe, draw, prompt)
            readings.append(usage(args.device))
        memory, tensors, objects = (after - before for before, after in zip(*readings, strict=True))
        print(f"| {name} | {memory:+.1f} | {tensors:+} | {objects:+} |", flush=True)


if __name__ == "__main__":
    main()
