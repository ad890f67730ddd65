"""Time a whole guided Wan 2.1 pipeline on one GPU and under each setting: 1.3B, random weights, 480 x 832, 81 frames.

torchrun --nproc-per-node 2 -m benchmarks.parallel.pipeline
torchrun --nproc-per-node 2 -m benchmarks.parallel.pipeline --small --count

Each GPU needs about 40 GB. `--small` runs the same code with narrow models, also on CPUs. `--count` replaces the times
by counts of the busiest rank's work and memory, as fractions of one process's.
"""

import argparse
import os
import time

import diffusers
import torch
import torch.distributed as dist
import transformers

import cache_dit
from benchmarks.counters import counted

TEXT = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
TRANSFORMER = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
SMALL_TEXT = {"vocab_size": 256, "d_model": 32, "d_ff": 64, "num_layers": 2, "num_heads": 2}
SMALL_TRANSFORMER = {
    "num_attention_heads": 4,
    "attention_head_dim": 12,
    "ffn_dim": 128,
    "num_layers": 4,
    "text_dim": 32,
}


def build(small, device):
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        text = transformers.UMT5EncoderModel(transformers.UMT5Config(**SMALL_TEXT if small else TEXT)).to(dtype)
        transformer = diffusers.WanTransformer3DModel(**SMALL_TRANSFORMER if small else TRANSFORMER).to(dtype)
        vae = diffusers.AutoencoderKLWan(**{"base_dim": 8, "num_res_blocks": 1} if small else {})
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    parts = {"text_encoder": text.eval(), "transformer": transformer.eval(), "vae": vae.eval()}
    pipe = diffusers.WanPipeline(tokenizer=None, scheduler=scheduler, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def timed(stage):
    start = time.perf_counter()
    result = stage()
    if result.is_cuda:
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def generate(pipe, device, args, measure):
    """The video, and what `measure` says of the text encoder, the denoising loop and the VAE."""
    ids = torch.randint(256, (2, 8 if args.small else 512), generator=torch.Generator().manual_seed(0)).to(device)
    text, encoding = measure(lambda: pipe.text_encoder(ids)[0])
    size = (112, 64, 5) if args.small else (480, 832, 81)
    call = dict(zip(("height", "width", "num_frames"), size, strict=True))
    call |= {"prompt_embeds": text[:1], "negative_prompt_embeds": text[1:], "num_inference_steps": args.steps}
    generator = torch.Generator().manual_seed(0)
    latents, denoising = measure(lambda: pipe(**call, generator=generator, output_type="latent").frames)
    video, decoding = measure(lambda: pipe.vae.decode(latents.float()).sample)
    return video, (encoding, denoising, decoding)


def figures(pipe, device, args):
    """The video and one row of the table. The counts include the first call's trials; the times do not."""
    weights = sum(
        getattr(w, "_local_tensor", w).nbytes
        for part in (pipe.text_encoder, pipe.transformer)
        for w in part.parameters()
    )
    if args.count:
        video, (_, denoising, decoding) = generate(pipe, device, args, counted)
        row = {"transformer's products": denoising.products, "VAE's convolutions": decoding.convolutions}
        return video, row | {"VAE's peak memory": decoding.peak, "weights held": weights}
    generate(pipe, device, argparse.Namespace(small=args.small, steps=2), timed)
    video, seconds = generate(pipe, device, args, timed)
    row = dict(zip(("text encoder, s", "transformer, s", "VAE, s"), seconds, strict=True))
    return video, row | {"all, s": sum(seconds), "weights, GiB": weights / 2**30}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--count", action="store_true")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()
    ranks, on_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
    if ranks % 2 or not (on_gpu or args.small):
        parser.error("start it with torchrun on an even number of GPUs, or add --small for CPUs")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    pipe = build(args.small, device)

    expected, alone = figures(pipe, device, args)
    table = [["", *alone, "relative error"], ["---"] * (len(alone) + 2)]
    table += [] if args.count else [["one process", *(f"{value:.2f}" for value in alone.values()), ""]]
    guided = {"cfg_size": 2, "vae": True}
    for settings in ({"ulysses_size": ranks}, {"cfg_size": 2}, guided, guided | {"shard_weights": True}):
        cache_dit.enable_parallelism(pipe, **settings)
        video, row = figures(pipe, device, args)
        most = torch.tensor([value / (alone[name] if args.count else 1) for name, value in row.items()], device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        label = ", ".join(f"{name}={value}" for name, value in settings.items())
        error = (video - expected).norm() / expected.norm()
        table.append([f"`{label}`", *(f"{value:.2f}" for value in most.tolist()), f"{error:.0e}"])
    if dist.get_rank() == 0:
        print(*(f"| {' | '.join(row)} |" for row in table), sep="\n")


if __name__ == "__main__":
    main()
