"""A skipped step's cost, and the ladder of speed, at FLUX.1-dev's size: random weights, 1024 x 1024, bf16.

python benchmarks/gpu.py [--peer /path/to/cache-dit-env/bin/python] [--only steps|ladder] [--wan]

The steps need a GPU of 40 GB. The ladder needs 80 GB and torchao; `--wan` adds Wan 14B at 480p.
It exits with 1 if a target is missed. `--tiny` tries the script itself, on any device, and judges nothing.
"""

import argparse
import functools
import gc
import statistics
import subprocess
import sys
from pathlib import Path

import diffusers
import torch

sys.path.append(str(Path(__file__).parents[1]))  # last, so that an installed cache-dit comes before the checkout

import cache_dit
from benchmarks.cost import wide
from benchmarks.cost.wide import CUDA, now

STEPS, SPEEDUP = 30, 3
H100_SECONDS = 1.2  # for FLUX.1-dev's loop, with 10 of 28 steps computed


def build(size):
    pipe, generate = wide.pipeline(wide.model("flux", size), size)
    return pipe, functools.partial(generate, num_inference_steps=STEPS)


def whole_loop(generate):
    """Seconds and peak bytes, after a run that warms up or compiles."""
    generate()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()
    start = now()
    generate()
    return now() - start, torch.cuda.max_memory_allocated() if CUDA else 0


def each_step(generate):
    """Seconds of every step but the first, by step."""
    ends = []
    for _ in range(2):
        ends.clear()
        generate(callback_on_step_end=lambda *_: ends.append(now()) or {}, callback_on_step_end_tensor_inputs=[])
    return {step: ends[step] - ends[step - 1] for step in range(1, STEPS)}


def skipped_share(pipe, generate):
    """A skipped step's time over a computed one's. A hook in the last block tells them apart, for any cache."""
    ran, last = set(), pipe.transformer.single_transformer_blocks[-1].attn.to_q
    with last.register_forward_hook(lambda *_: ran.add(pipe.scheduler.step_index)):
        seconds = each_step(generate)
    skipped, computed = ([t for step, t in seconds.items() if (step in ran) == kind] for kind in (False, True))
    return statistics.median(skipped) / statistics.median(computed)


def forbid_syncs(generate, skipped):
    """Raises if the host waits for the device during one of the `skipped` steps."""

    def switch(pipe, step, *_):
        torch.cuda.set_sync_debug_mode("error" if step + 1 in skipped else "default")
        return {}

    try:
        generate(callback_on_step_end=switch, callback_on_step_end_tensor_inputs=[])
    finally:
        torch.cuda.set_sync_debug_mode("default")


def ours(pipe, generate, mode):
    """Rows of (name, figure, whether it meets its target)."""
    plain, plain_peak = whole_loop(generate)
    cache_dit.enable_cache(pipe, speedup=SPEEDUP)
    cached, peak = whole_loop(generate)
    yield f"{mode}: speed-up at speedup={SPEEDUP}", f"{plain / cached:.2f}x", plain / cached >= 2.9
    yield f"{mode}: extra peak memory", f"{(peak - plain_peak) / 2**20:.1f} MiB", peak - plain_peak < 16 * 2**20
    if mode == "eager":
        share = skipped_share(pipe, generate)
        yield "our skipped step", f"{share:.2%} of a computed one", share < 0.01
    if CUDA:
        forbid_syncs(generate, cache_dit.summary(pipe, logging=False)[0].cached_steps)
        yield f"{mode}: host syncs on skipped steps", "none", True
    cache_dit.disable_cache(pipe)


def diffusers_caches(pipe, generate):
    for config in (diffusers.FirstBlockCacheConfig(threshold=0.2), diffusers.TaylorSeerCacheConfig(cache_interval=3)):
        pipe.transformer.enable_cache(config)
        try:
            figure = f"{skipped_share(pipe, generate):.2%} of a computed one"
        except statistics.StatisticsError:
            figure = "it skipped all steps or none"
        pipe.transformer.disable_cache()
        yield f"diffusers' skipped step, {type(config).__name__}", figure, True


def block_cache(pipe, generate):
    """Under the peer's interpreter, this is cache-dit's. The mask decides, as random weights give no usable probe."""
    mask = [int(step % SPEEDUP == 0) for step in range(STEPS)]
    options = {"steps_computation_mask": mask, "steps_computation_policy": "static"}
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, **options)
    cache_dit.enable_cache(pipe, cache_config=config)
    share = skipped_share(pipe, generate)
    cache_dit.disable_cache(pipe)
    yield f"DBCache's skipped step, cache-dit {cache_dit.__version__}", f"{share:.2%} of a computed one", True


def whole_ladder(args):
    from benchmarks.cost import ladder  # which cache-dit's environment could not import

    size, backend = ("tiny", "eager") if args.tiny else ("full", "inductor")
    for name, speedup in [("flux", 2.8)] + [("wan", SPEEDUP)] * args.wan:
        gc.collect()
        times, first = ladder.rungs(name, size, ladder.best_type(), backend, speedup, repeats=1 + (name == "flux"))
        yield from ladder.judged(name, times)
        yield f"{name}: our first generation", f"{first:.1f} s", True
        if name == "flux" and CUDA and "H100" in torch.cuda.get_device_name():
            seconds = times["one call"]
            yield f"flux: 10 of 28 steps (at most {H100_SECONDS} s)", f"{seconds:.2f} s", seconds <= H100_SECONDS


def measurements(args):
    if args.only != "ladder":
        yield from steps(args)
    if args.only != "steps" and not args.block_cache_only:
        yield from whole_ladder(args)


def steps(args):
    if args.peer:  # first, while the GPU is empty
        subprocess.run([args.peer, "-E", __file__, "--block-cache-only", *["--tiny"] * args.tiny], check=True)
    pipe, generate = build("tiny" if args.tiny else "full")
    yield from block_cache(pipe, generate)
    if args.block_cache_only:
        return
    yield from ours(pipe, generate, "eager")
    yield from diffusers_caches(pipe, generate)
    pipe.transformer.compile(fullgraph=True, backend="eager" if args.tiny else "inductor")
    yield from ours(pipe, generate, "compiled")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", metavar="PYTHON", help="the interpreter of an environment with vipshop's cache-dit")
    parser.add_argument("--only", choices=["steps", "ladder"])
    parser.add_argument("--wan", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--block-cache-only", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not CUDA and not args.tiny:
        print("Skipped: there is no CUDA device.")
        return 0
    print(torch.cuda.get_device_name() if CUDA else "cpu", "torch", torch.__version__, flush=True)
    missed = False
    for name, figure, met in measurements(args):
        print(f"{name:60}{figure}{'' if met or args.tiny else '  MISSED'}", flush=True)
        missed |= not met
    return int(missed and not args.tiny)


if __name__ == "__main__":
    sys.exit(main())
