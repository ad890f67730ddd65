"""Real CUDA kernels and real NCCL, for which one GPU is enough.

NCCL refuses two ranks on one GPU of one host. So each rank names itself another host, and they meet over loopback.
CUDA does not survive a fork, so torchrun starts this file as a script, with a backend and the names of any cases.
"""

import faulthandler
import importlib.util
import os
import sys
from datetime import timedelta
from functools import partial

import diffusers
import pytest
import torch
import torch.distributed as dist

from benchmarks.launch import LAYOUTS, error, on_ranks, torchrun
from benchmarks.models import reference
from cache_dit import DBCacheConfig, disable_parallelism, enable_cache, enable_parallelism, trees
from cache_dit.optimize import quantize
from cache_dit.parallel.comm.group import RankGroup
from tests.parallel import cases
from tests.parallel.context.attention import random_attention_error

pytestmark = pytest.mark.slow


def awkward_shapes(device):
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


def pipeline(name, device, steps=3, before=lambda pipe: None, **settings):
    pipe = reference.load(name).to(device)
    before(pipe)
    generate = partial(reference.generate, pipe, 3, steps, 2)
    expected = generate()
    if settings.get("shard_weights"):
        pipe.to("cpu")  # from where enabling moves it
    enable_parallelism(pipe, **settings)
    if settings.get("shard_weights"):
        pipe.to(device)
    assert error([generate(), generate()], [expected] * 2) < 3e-3
    disable_parallelism(pipe)
    if settings.get("shard_weights"):
        pipe.to(device)
    assert error(generate(), expected) < 1e-4


def wide_blocks(name, device, backend=None, compiled=False, fp8=False, **settings):
    """Two blocks in bfloat16; on a GPU of real width, so that the real kernels run."""
    torch.manual_seed(0)
    real, noise = device == "cuda", partial(torch.randn, dtype=torch.bfloat16)
    with torch.device(device):
        if name == "wan":
            model = diffusers.WanTransformer3DModel(
                num_attention_heads=12 if real else 2, ffn_dim=8960 if real else 64, num_layers=2
            )
            inputs = noise(1, 16, *(5, 30, 52) if real else (3, 6, 10)), torch.tensor([500.0]), noise(1, 77, 4096)
        else:
            model = diffusers.FluxTransformer2DModel(
                num_layers=1, num_single_layers=1, num_attention_heads=24 if real else 2
            )
            tokens = 1023 if real else 33
            inputs = noise(1, tokens, 64), noise(1, 77, 4096), noise(1, 768), torch.tensor([0.5])
            inputs += 30 * torch.rand(tokens, 3), torch.zeros(77, 3)
    model.bfloat16().eval()
    if fp8 and real and importlib.util.find_spec("torchao") and torch.cuda.get_device_capability() >= (8, 9):
        quantize(model, "float8_per_row")
    with diffusers.attention_backend(backend or "native"):
        expected = model(*inputs).sample.float()
        enable_parallelism(model, **settings)
        if compiled:
            model.compile_repeated_blocks(fullgraph=True, backend="inductor" if real else "eager")
        for _ in range(2):
            assert (model(*inputs).sample - expected).norm() < 3e-2 * expected.norm()


def wan_vae(device):
    torch.manual_seed(0)
    pipe = reference.load("flux").to(device)
    pipe.vae = diffusers.AutoencoderKLWan(**{} if device == "cuda" else {"base_dim": 8}).to(device).eval()
    latents = torch.randn(1, 16, 3, *(30, 52) if device == "cuda" else (8, 6), device=device)
    expected = pipe.vae.decode(latents)
    assert error(enable_parallelism(pipe, vae=True).vae.decode(latents), expected) < 1e-3


def ranks_differ_and_recover(device):
    pipe = reference.load("wan").to(device)
    expected = reference.generate(pipe, 3, 2)
    enable_parallelism(pipe, cfg_size=1)
    for seed, steps in ((3, 2 + dist.get_rank()), (dist.get_rank(), 2)):
        with pytest.raises(ValueError, match="the ranks were given different"):
            reference.generate(pipe, seed, steps)
    assert error(reference.generate(pipe, 3, 2), expected) < 3e-3


def streamed_offload(pipe):
    device = pipe.transformer.device
    pipe.transformer.to("cpu").enable_group_offload(device, num_blocks_per_group=2, use_stream=device.type == "cuda")


DIAL = partial(enable_cache, speedup=2)
BLOCKS = partial(
    enable_cache, cache_config=DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.3)
)
KERNELS = {"wan": ("native", "_native_flash"), "flux": ("native", "_native_cudnn", "_native_efficient")}
ON_TWO = {
    "awkward_shapes": awkward_shapes,
    "ulysses": partial(pipeline, "flux", ulysses_size=2),
    "ring": partial(pipeline, "flux", ring_size=2),
    "cfg_calls_dial": partial(pipeline, "wan", steps=12, before=DIAL, cfg_size=2),
    "cfg_batch": partial(pipeline, "pixart"),
    "block_cache": partial(pipeline, "flux", steps=10, before=BLOCKS, ulysses_size=2),
    "streamed_offload": partial(pipeline, "wan", before=streamed_offload, ulysses_size=2),
    "vae_and_weights": partial(pipeline, "flux", vae=True, shard_weights=True),
    "wan_vae": wan_vae,
    "recovery": ranks_differ_and_recover,
    "compiled_ring": partial(wide_blocks, "wan", compiled=True, ring_size=2),
    "compiled_fp8_weights": partial(wide_blocks, "flux", compiled=True, fp8=True, ulysses_size=2, shard_weights=True),
} | {
    f"{name}_{way}_{backend.strip('_')}": partial(wide_blocks, name, backend=backend, **{f"{way}_size": 2})
    for name, backends in KERNELS.items()
    for backend in backends
    for way in ("ulysses", "ring")
}
ON_FOUR = {
    "cfg_ulysses_dial": partial(pipeline, "wan", steps=10, before=DIAL, cfg_size=2, ulysses_size=2, shard_weights=True),
    "ulysses_ring": partial(pipeline, "flux", ulysses_size=2, ring_size=2),
    "everything": partial(pipeline, "pixart", cfg_size=2, ring_size=2, vae=True, shard_weights=True),
    "long_ring": partial(wide_blocks, "wan", ring_size=4),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("backend", "ranks", "names"), [("gloo", 2, ["awkward_shapes"]), ("nccl", 2, []), ("nccl", 4, [])]
)
def test_on_a_gpu(backend, ranks, names):
    printed = torchrun("-m", "tests.parallel.test_cuda", backend, *names, ranks=ranks)
    assert printed.count(": ok") == len(names or (ON_TWO if ranks == 2 else ON_FOUR))


@pytest.mark.parametrize("name", ["awkward_shapes", "flux_ring_native"])
def test_the_same_checks_on_cpus(name):
    on_ranks(2, lambda rank: ON_TWO[name]("cpu"))


def main(backend, *names):
    rank, device = int(os.environ["RANK"]), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.backends.cudnn.allow_tf32 = False
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"rank{rank}", LOCAL_RANK=str(rank % max(torch.cuda.device_count(), 1)))
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(backend, timeout=timedelta(seconds=300))
    checks = ON_TWO if dist.get_world_size() == 2 else ON_FOUR
    for name in names or checks:
        faulthandler.dump_traceback_later(600, exit=True)  # a rank that hangs says where
        with torch.no_grad():
            checks[name](device)
        if not rank:
            print(f"{name}: ok", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
