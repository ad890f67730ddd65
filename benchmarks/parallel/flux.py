"""Time one call of FLUX.1's transformer on one GPU and on several: full size, random weights, 1024 x 1024, bfloat16.

torchrun --nproc-per-node 2 -m benchmarks.parallel.flux
torchrun --nproc-per-node 4 -m benchmarks.parallel.flux --compile

Each GPU needs about 30 GB. Published for whole pipelines on H100s: 1.54x on 2 (cache-dit), 2.64x on 4 compiled (xDiT).
`--small` runs the same code with a narrow model, also on CPUs.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from diffusers import FluxTransformer2DModel

import cache_dit

NARROW = {"num_attention_heads": 8, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}


def flux(image_tokens, text_tokens, small=False, device="cpu", dtype=torch.float32, **config):
    """The model and one call's arguments, the same on every rank."""
    torch.manual_seed(0)
    with torch.device(device):
        torch.set_default_dtype(dtype)  # in float32, the weights alone would take 48 GB
        model = FluxTransformer2DModel(**(NARROW if small else {}) | config).eval()
        inputs = {
            "hidden_states": torch.randn(1, image_tokens, 64),
            "encoder_hidden_states": torch.randn(1, text_tokens, 4096),
            "pooled_projections": torch.randn(1, 768),
            "timestep": torch.tensor([0.5]),
            "img_ids": torch.rand(image_tokens, 3) * 64,
            "txt_ids": torch.zeros(text_tokens, 3),
            "return_dict": False,
        }
        torch.set_default_dtype(torch.float32)
    return model, inputs


def timed(model, inputs, steps):
    """The output, the first call's seconds, and the median of the others'."""
    seconds = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        output = model(**inputs)[0].float().cpu()  # waits for the GPU
        seconds.append(time.perf_counter() - start)
    return output, seconds[0], statistics.median(seconds[1:])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile", action="store_true", help="compile the blocks, on one GPU as on several")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--steps", type=int, default=28)
    args = parser.parse_args()
    ranks, on_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
    if ranks < 2 or not (on_gpu or args.small):
        parser.error("start it with torchrun on two GPUs or more, or add --small for CPUs")
    place = (f"cuda:{os.environ['LOCAL_RANK']}", torch.bfloat16) if on_gpu else ()
    if on_gpu:
        torch.cuda.set_device(place[0])
    model, inputs = flux(*(256, 32) if args.small else (4096, 512), args.small, *place)
    if args.compile:
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)

    expected, _, alone = timed(model, inputs, args.steps)
    lines = [f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, alone: {alone * 1e3:.1f} ms a step"]
    for ulysses in (size for size in range(ranks, 0, -1) if ranks % size == 0):
        torch.compiler.reset()
        cache_dit.enable_parallelism(model, ulysses, ranks // ulysses)
        output, first, seconds = timed(model, inputs, args.steps)
        lines.append(
            f"Ulysses {ulysses} x ring {ranks // ulysses}: {seconds * 1e3:.1f} ms, {alone / seconds:.2f}x;"
            f" first call {first:.1f} s; relative error {(output - expected).norm() / expected.norm():.0e}"
        )
    if dist.get_rank() == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
