"""Host time of one call of FLUX.1's 57 blocks: the Python that must keep ahead of the GPUs.

python -m benchmarks.parallel.host [--ranks 4] [--rounds 15] [--compile eager]

The tensors are tiny and the collectives are those of torch's fake process group, so what is left is overhead. It is
CPU time, and the settings take turns, so a busy machine affects them alike. The results of these calls are meaningless.
"""

import argparse
import copy
import statistics
import time

import diffusers
import torch
import torch.distributed as dist
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch.testing._internal.distributed.fake_pg import FakeStore

import cache_dit
from benchmarks.parallel.flux import flux
from cache_dit.models import internals

TINY = {"num_attention_heads": 4, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}


class CustomProcessor(FluxAttnProcessor):
    """Counts as a user's code, so its blocks run on the sharded tensor."""


def echo_gather(outputs, tensor, *_, **__):
    """The fake group need not fill in its results, but the ranks' checks must pass."""
    for output in outputs:
        output.copy_(tensor)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, choices=[2, 4], default=4)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", metavar="BACKEND", help="compile the blocks, such as with 'eager' or 'inductor'")
    args = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=args.ranks)
    dist.all_gather = echo_gather
    alone, inputs = flux(16, 8, **TINY)
    models = {"one process": alone} | {name: copy.deepcopy(alone) for name in ("cache_dit", "custom processor")}
    models["custom processor"].set_attn_processor(CustomProcessor())
    for name in ("cache_dit", "custom processor"):
        cache_dit.enable_parallelism(models[name], ulysses_size=args.ranks)
    if args.compile:
        for model in models.values():
            model.compile_repeated_blocks(fullgraph=True, dynamic=False, backend=args.compile)
    else:
        models["diffusers"] = copy.deepcopy(alone)
        with internals.cpu_as_accelerator():
            models["diffusers"].enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=args.ranks))

    seconds = {name: [] for name in models}
    for _ in range(2 + args.rounds):
        for name, model in models.items():
            start = time.process_time()
            model(**inputs)
            seconds[name].append(time.process_time() - start)
    baseline = "one process" if args.compile else "diffusers"
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times[2:], seconds[baseline][2:], strict=True))
        print(f"{name:17} {statistics.median(times[2:]) * 1e3:6.1f} ms  {ratio:.2f} of {baseline}")


if __name__ == "__main__":
    main()
