"""The peak of memory while FLUX.1-dev's blocks are quantised, beside the size of a block. It needs torchao.

python -m benchmarks.cost.quantize_memory [QUANT_TYPE]

It exits with 1 if the peak is over one block above the model's size. On a CPU the model has three blocks.
"""

import resource
import sys

import psutil
import torch

import cache_dit
from benchmarks.cost import wide


def used_and_peak():
    if wide.CUDA:
        return torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return psutil.Process().memory_info().rss, peak


def main(quant_type="int8_weight_only"):
    cache_dit.quantize(torch.nn.Sequential(torch.nn.Linear(128, 128, dtype=torch.bfloat16)), quant_type)  # imports
    net = wide.model("flux", "full" if wide.CUDA else "shallow", share_memory=False)
    block = sum(weight.nbytes for weight in net.transformer_blocks[0].parameters())
    before, _ = used_and_peak()
    cache_dit.quantize(net, quant_type)
    after, peak = used_and_peak()
    sizes = {"Before": before, "peak": peak, "after": after, "one block": block}
    print(", ".join(f"{name} {size / 2**20:.0f} MiB" for name, size in sizes.items()))
    return int(peak - before > block)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
