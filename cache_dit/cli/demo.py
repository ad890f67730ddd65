"""`cache-dit demo`: the stock FluxPipeline on small trained weights, uncached and cached."""

import argparse
from pathlib import Path

import diffusers
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

import cache_dit
from cache_dit.cli import loading
from cache_dit.cli.errors import explained
from cache_dit.tuning import metrics
from cache_dit.tuning.measure import Measurement, generate
from cache_dit.tuning.report import to_image
from cache_dit.tuning.requests import SeededRequest

PROMPTS = [
    "a red boot on sand",
    "a yellow coat on night",
    "a blue dress on sand",
    "a white sneaker on grass",
    "a pink bag on sea",
    "a purple trouser on sky",
]
STEPS, ROUNDS = 28, 3
PICTURE = Path("cache_dit_demo.png")


def run(args: argparse.Namespace) -> None:
    print(f"A tiny FLUX, trained on Fashion-MNIST, draws {len(PROMPTS)} pictures in {STEPS} steps on the CPU.")
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    cls = loading.pipeline_class(str(loading.DEMO), set())
    pipe = loading.load_pipeline(cls, str(loading.DEMO), torch.device("cpu"), torch.float32)
    pipe.set_progress_bar_config(disable=True)
    request = SeededRequest({"prompt": PROMPTS, "height": 32, "width": 32, "max_sequence_length": 8}, seed=0)

    generate(pipe, request.with_steps(2))  # warm up
    runs: dict[str, list[Measurement]] = {"uncached": [], "cached": []}
    for _ in range(ROUNDS):  # in turns, so that a busy machine slows both alike
        cache_dit.disable_cache(pipe)
        runs["uncached"].append(generate(pipe, request.with_steps(STEPS)))
        cache_dit.enable_cache(pipe)
        runs["cached"].append(generate(pipe, request.with_steps(STEPS)))
    exact, cached = (min(rounds, key=lambda run: run.seconds) for rounds in runs.values())

    scores = [metrics.psnr(a, b) for a, b in zip(exact.pixels, cached.pixels, strict=True)]
    saved, psnr = 1 - cached.calls / exact.calls, sum(scores) / len(scores)
    print(f"\n{'':10}{'time':>8}{'work saved':>13}{'PSNR':>12}")
    print(f"{'uncached':10}{exact.seconds:6.2f} s{0:13.0%}{'inf dB':>12}")
    print(f"{'cached':10}{cached.seconds:6.2f} s{saved:13.0%}{psnr:9.1f} dB")
    print(f"\ncache_dit.enable_cache(pipe) was {exact.seconds / cached.seconds:.2f}x as fast (best of {ROUNDS} runs).")

    rows = {
        f"Uncached\n{exact.calls} of {STEPS} steps computed": exact.pixels,
        f"Cached\n{cached.calls} of {STEPS} steps computed\nPSNR {psnr:.1f} dB": cached.pixels,
    }
    with explained(f"cannot write {PICTURE}"):
        _sheet(rows).save(PICTURE)
    print(f"Wrote {PICTURE}")


def _sheet(rows: dict[str, torch.Tensor]) -> Image.Image:
    """A row of pictures for each label, under their prompts."""
    side, gap, left, top = 160, 8, 210, 36
    sheet = Image.new("RGB", (left + len(PROMPTS) * (side + gap), top + len(rows) * (side + gap)), "white")
    draw = ImageDraw.Draw(sheet)
    small, large = ImageFont.load_default(13), ImageFont.load_default(16)
    for column, prompt in enumerate(PROMPTS):
        draw.text((left + column * (side + gap) + side // 2, top // 2), prompt, "#444", small, anchor="mm")
    for row, (label, pixels) in enumerate(rows.items()):
        y = top + row * (side + gap)
        draw.multiline_text((14, y + side // 2), label, "black", large, anchor="lm", spacing=7)
        for column, (frame,) in enumerate(pixels):
            picture = to_image(frame).resize((side, side), Image.Resampling.NEAREST)
            sheet.paste(picture, (left + column * (side + gap), y))
    return sheet
