"""The CUDA attention kernels and the ring's merge in bfloat16: two ranks on one GPU over gloo, or on two over NCCL.

CUDA does not survive a fork, so torchrun starts this file as a script.
"""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks.launch import LAYOUTS, error, on_ranks, torchrun
from cache_dit import enable_parallelism, trees
from cache_dit.parallel.comm.group import RankGroup
from tests.parallel import cases
from tests.parallel.context.attention import random_attention_error


def check_bfloat16(device):
    for ulysses, ring in LAYOUTS[2]:
        for seed in range(20):
            worst = random_attention_error(RankGroup(dist.group.WORLD, ulysses), seed, torch.bfloat16, device)
            assert worst < 3e-2, (ulysses, seed)
        for name in ("flux_controlnet", "qwen_padded_batch", "wan"):
            model, inputs = cases.CASES[name]()
            model.to(device, torch.bfloat16)
            inputs = trees.map_tensors(lambda _, x: (x.bfloat16() if x.is_floating_point() else x).to(device), inputs)
            expected = model(**inputs)
            assert error(enable_parallelism(model, ulysses, ring)(**inputs), expected) < 5e-2, (ulysses, name)


@pytest.mark.parametrize(("backend", "gpus"), [("gloo", 1), ("nccl", 2)])
def test_on_gpus(backend, gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} CUDA device(s)")
    torchrun("-m", "tests.parallel.test_cuda", backend)


@pytest.mark.slow
def test_the_same_checks_on_cpus():
    on_ranks(2, lambda rank: check_bfloat16("cpu"))


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) if sys.argv[1] == "nccl" else 0)
    dist.init_process_group(sys.argv[1])
    with torch.no_grad():
        check_bfloat16("cuda")
    dist.destroy_process_group()
