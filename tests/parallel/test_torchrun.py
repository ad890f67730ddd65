"""Guidance, the VAE and the weights together, in fresh processes that are started as a user starts them."""

import re

import pytest
import torch

from benchmarks.launch import ROOT, torchrun

TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "tolerance"), [("", 1e-4), pytest.param("0,1", 0.1, marks=TWO_GPUS)])
def test_the_example_with_everything_shared_out(gpus, tolerance, tmp_path):
    options = ["--steps=2", "--true-cfg=2", "--cfg=2", "--vae", "--shard-weights", "--check"]
    printed = torchrun(ROOT / "examples" / "parallel.py", *options, cwd=tmp_path, CUDA_VISIBLE_DEVICES=gpus)
    assert float(re.search(r"one process: (\S+)", printed)[1]) < tolerance and (tmp_path / "picture.png").exists()


@pytest.mark.slow
@TWO_GPUS
def test_every_setting_of_the_benchmark_on_nccl():
    printed = torchrun("-m", "benchmarks.parallel.pipeline", "--small", "--steps", "3")
    errors = re.findall(r"(\de[-+]\d+) \|$", printed, re.M)
    assert len(errors) == 4 and max(map(float, errors)) < 0.1
