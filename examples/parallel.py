"""One picture from several GPUs, or from several CPU processes with the small FLUX that ships with cache_dit.

torchrun --nproc-per-node 2 examples/parallel.py --check
torchrun --nproc-per-node 2 examples/parallel.py --true-cfg 2 --vae --shard-weights --check
torchrun --nproc-per-node 4 examples/parallel.py --model black-forest-labs/FLUX.1-dev --size 1024 --speedup 2
"""

import argparse
import os
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import cache_dit

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default=Path(cache_dit.__file__).parent / "cli" / "demo_pipeline")
parser.add_argument("--prompt", default="a red circle")
parser.add_argument("--size", type=int, default=32, help="height and width in pixels")
parser.add_argument("--steps", type=int, default=28)
parser.add_argument("--true-cfg", type=float, help="guide FLUX or Qwen-Image away from an empty prompt, at this scale")
parser.add_argument("--cfg", type=int, help="2 gives each half of the ranks one guidance branch")
parser.add_argument("--ulysses", type=int)
parser.add_argument("--ring", type=int)
parser.add_argument("--vae", action="store_true", help="split decoding over the ranks")
parser.add_argument("--shard-weights", action="store_true", help="for a model that does not fit one GPU")
parser.add_argument("--speedup", type=float, help="also skip steps")
parser.add_argument("--check", action="store_true", help="make the picture again in one process, and compare")
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
pipe = DiffusionPipeline.from_pretrained(args.model, torch_dtype=torch.bfloat16 if on_gpu else torch.float32)
device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu"
cache_dit.enable_parallelism(
    pipe, args.ulysses, args.ring, cfg_size=args.cfg, vae=args.vae, shard_weights=args.shard_weights
)
pipe.to(device)  # only now, so that sharded weights are never whole on a GPU
if args.speedup:
    cache_dit.enable_cache(pipe, speedup=args.speedup)


def generate():
    sizes = {"height": args.size, "width": args.size, "num_inference_steps": args.steps}
    guidance = {"negative_prompt": "", "true_cfg_scale": args.true_cfg} if args.true_cfg else {}
    return pipe(args.prompt, **sizes, **guidance, generator=torch.Generator().manual_seed(0), output_type="np").images


images = generate()  # every rank makes the same call, and gets the whole picture
if args.check:
    cache_dit.disable_parallelism(pipe)  # on every rank, since it gathers sharded weights
    pipe.to(device)
if os.environ.get("RANK", "0") == "0":
    pipe.numpy_to_pil(images)[0].save("picture.png")
    if args.check:
        print(f"largest difference from one process: {abs(images - generate()).max():.1e}")
