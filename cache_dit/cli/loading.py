"""Find a model by hub name or folder, and load it. Only safetensors weights are read."""

import json
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch

from cache_dit.cli.errors import CommandError, explained
from cache_dit.tuning.requests import defaults_of, takes_files

DEMO = Path(__file__).parent / "demo_pipeline"
INDEX, CONFIG = "model_index.json", "config.json"
_TASKS = ("Img2Img", "Inpaint", "VideoToVideo")  # diffusers names these after the pipeline whose weights they use


def read_config(model: str, *names: str) -> dict[str, Any]:
    """The first of the JSON files `names` that the model has. Nothing else is downloaded."""
    is_folder = Path(model).is_dir()
    if not is_folder and (Path(model).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)):
        raise CommandError(f"{model} is neither a folder nor a hub name such as black-forest-labs/FLUX.1-dev")
    cause = f"{model} has no {' or '.join(names)}, so it is not in diffusers' layout"
    for name in names:
        try:
            path = Path(model, name) if is_folder else Path(huggingface_hub.hf_hub_download(model, name))
        except Exception as error:  # the kinds differ between releases of the hub's client
            if type(error).__name__ not in ("EntryNotFoundError", "RemoteEntryNotFoundError"):
                cause = (
                    f"{model} is not a folder, and the hub does not give its {' or '.join(names)}"
                    f" ({type(error).__name__}); check the name, the connection and, for a gated model, your login"
                )
            continue  # offline, or through a mirror, a missing file looks like a failed connection
        if path.is_file():
            with explained(f"cannot read {path}"):
                return dict(json.loads(path.read_bytes()))
    raise CommandError(cause)


def class_of(config: dict[str, object]) -> Any:
    name = config.get("_class_name")
    logging.disable(logging.WARNING)  # importing a pipeline makes transformers warn of parts that it may never use
    try:
        with explained(f"cannot import {name}"):
            found = getattr(diffusers, str(name), None)
    finally:
        logging.disable(logging.NOTSET)
    if not isinstance(found, type):
        raise CommandError(f"the model's class is {name!r}, which diffusers {diffusers.__version__} does not have")
    return found


def pipeline_class(model: str, keywords: set[str]) -> Any:
    """The model's own class, or else its img2img, inpainting or video-to-video one, if only that takes `keywords`.

    A misspelt keyword fits none, so the class that takes the most of them is the one to refuse it.
    """
    own = class_of(read_config(model, INDEX))
    unknown = keywords - defaults_of(own).keys()
    if not any(map(takes_files, unknown)):
        return own
    names = [own.__name__.removesuffix("Pipeline") + f"{task}Pipeline" for task in _TASKS]
    others = [class_of({"_class_name": name}) for name in names if name in dir(diffusers)]
    return min([own, *others], key=lambda cls: len(keywords - defaults_of(cls).keys()))


def choose_device(name: str | None = None) -> torch.device:
    """The named device if it works; by default the accelerator, or else the CPU."""
    usable = (kind for kind in ("cuda", "xpu", "mps") if getattr(torch, kind).is_available())
    with explained(f"cannot use --device {name}"):
        return torch.ones(1, device=name or next(usable, "cpu")).device


def choose_dtype(device: torch.device, name: str | None = None) -> torch.dtype:
    if name:
        return getattr(torch, name)
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def load_pipeline(
    cls: Any, model: str, device: torch.device, dtype: torch.dtype, cpu_offload: bool = False
) -> "diffusers.DiffusionPipeline":
    with explained(f"cannot load {model}"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch_dtype")  # the only spelling that every release knows
        pipe = cls.from_pretrained(model, torch_dtype=dtype, use_safetensors=True)
        if cpu_offload:
            pipe.enable_model_cpu_offload(device=device)
        else:
            pipe.to(device)
    return pipe
