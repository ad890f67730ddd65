"""Set a pipeline up as it is deployed: on its device, with its LoRAs, and over the ranks of torchrun."""

import argparse
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import cache_dit
from cache_dit.cli import loading
from cache_dit.cli.errors import CommandError, explained, require
from cache_dit.logger import init_logger
from cache_dit.models.protocols import Pipeline

Lora = tuple[str, float]  # where it is, and its scale


def prepare(cls: type, args: argparse.Namespace) -> Callable[[], Pipeline]:
    """Refuse what can be refused without the weights, and give the function that loads them."""
    for source, _ in args.lora:
        _location(source)
        require("compare", "peft")
        if not hasattr(cls, "load_lora_weights"):
            raise CommandError(f"{cls.__name__} takes no LoRA")
    device = loading.choose_device(own_device(args.device))
    dtype = loading.choose_dtype(device, args.dtype)
    if args.cpu_offload and device.type == "cpu":
        raise CommandError("--cpu-offload needs an accelerator, and the device is cpu")

    def load() -> Pipeline:
        pipe = loading.load_pipeline(cls, args.model, device, dtype, args.cpu_offload)
        load_loras(pipe, args.lora)
        if rank_count() > 1:
            use_ranks(pipe)
        return pipe

    return load


def check_writable(folder: Path, out: Path) -> None:
    if is_first_rank():
        with explained(f"cannot write to --out {out}"):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()


def _location(source: str) -> tuple[str, str | None]:
    """The folder or hub name, and the file in it if one is named."""
    path = Path(source)
    if path.is_dir():
        return source, None
    if path.is_file() and path.suffix == ".safetensors":
        return str(path.parent), path.name
    hub = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.safetensors))?", source)
    if path.exists() or not hub or hub[1].endswith(".safetensors"):
        raise CommandError(f"--lora {source} is not a .safetensors file, a folder or a hub name")
    return hub[1], hub[2]


def load_loras(pipe: Any, loras: list[Lora]) -> None:
    names = [f"lora{index}" for index in range(len(loras))]
    for name, (source, _) in zip(names, loras, strict=True):
        place, file = _location(source)
        with explained(f"cannot load --lora {source}"):
            pipe.load_lora_weights(place, weight_name=file, adapter_name=name, use_safetensors=True)
        if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
            raise CommandError(f"--lora {source} has no weights for this {type(pipe).__name__}")
    if loras:
        pipe.set_adapters(names, [scale for _, scale in loras])


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_first_rank() -> bool:
    return rank_count() == 1 or os.environ.get("RANK", "0") == "0"


def own_device(name: str | None) -> str | None:
    """Under torchrun, each rank takes the GPU of its `LOCAL_RANK`."""
    if rank_count() > 1 and name in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    return name


def use_ranks(pipe: Pipeline) -> None:
    """Run the transformer on all the ranks, and the VAE too where that can be done."""
    with explained(f"cannot use {rank_count()} ranks"):
        try:
            cache_dit.enable_parallelism(pipe, vae=getattr(pipe, "vae", None) is not None)
        except ValueError as error:
            cache_dit.enable_parallelism(pipe)
            init_logger("cache_dit").warning("Every rank runs the whole VAE: %s", error)
