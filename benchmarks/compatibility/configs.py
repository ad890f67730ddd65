"""Run every YAML file of settings in a folder on two gloo ranks, and say which work and why the others do not.

python -m benchmarks.compatibility.configs cache-dit/examples/configs

A file works if the small FLUX pipeline then makes the picture that the file's cache makes in one process.
"""

import argparse
import functools
from pathlib import Path

import torch
from diffusers import DiffusionPipeline

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference

REQUEST = {"height": 32, "width": 32, "num_inference_steps": 16, "output_type": "pt", "max_sequence_length": 8}


def verdict(pipe, path, rank):
    def generate():
        return pipe("a red boot on sand", **REQUEST, generator=torch.Generator().manual_seed(0)).images

    try:
        cache_dit.enable_cache(pipe, **cache_dit.load_configs(path))
        picture = generate()
    except (ValueError, RuntimeError, ImportError) as refusal:
        return f"refused: {refusal}"
    cache_dit.disable_parallelism(pipe)
    difference = error(picture, generate())
    return f"{'works' if difference < 1e-3 else 'differs'}: {difference:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    pipe = DiffusionPipeline.from_pretrained(reference.FLUX)
    pipe.set_progress_bar_config(disable=True)
    verdicts = []
    for path in sorted(folder.rglob("*.yaml")):
        verdicts.append(min(on_ranks(2, functools.partial(verdict, pipe, path))))  # "works" comes last
        print(f"{path.relative_to(folder)} {verdicts[-1]}", flush=True)
    print(f"{sum(each.startswith('works') for each in verdicts)} of {len(verdicts)} work")


if __name__ == "__main__":
    main()
