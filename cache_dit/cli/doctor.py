"""`cache-dit doctor`: what this install has, and what cache_dit makes of a model."""

import argparse
import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from statistics import mode

import torch
from torch import nn

import cache_dit
from cache_dit import compat, optimize, parallel
from cache_dit.cli import loading
from cache_dit.cli.errors import CommandError, explained
from cache_dit.models import blocks, conventions
from cache_dit.tuning.runner import device_name, versions

TOKENS = 4096
# Modules that vipshop's cache-dit has, and we do not.
_THEIRS = """
    _utils _version attention cache_factory compile distributed envs generate kernels metrics offload parallelism
    platforms profiler quantization quantize ray utils caching/block_adapters caching/cache_adapters
    caching/cache_blocks caching/cache_contexts caching/cache_interface caching/cache_types caching/forward_pattern
    caching/load_configs caching/params_modifier caching/patch_functors
"""


def run(args: argparse.Namespace) -> None:
    models = _build(args.model) if args.model else {}
    packages = versions("torch", "diffusers", "transformers", "accelerate", "peft", "torchao")
    _show("Versions", packages | {"python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"})
    _show("Devices", dict(_devices()))
    device = loading.choose_device()
    _show(f"What enable_cache can use on {device}", optimize.available(device, loading.choose_dtype(device)))
    _show("Detected and patched", _detected())
    for name, model in models.items():
        _show(f"{name}: {type(model).__name__}, built without weights", _describe(model))
    if foreign := _foreign_files():
        print(
            f"Warning: files of vipshop's cache-dit are mixed into this install ({len(foreign)} found, such as"
            f" {foreign[0]}). Run `pip uninstall cache-dit` until it finds none, delete the cache_dit folder that is"
            " left, and install again."
        )


def _show(title: str, rows: dict[str, str]) -> None:
    print(title, *(f"  {label:24}{text}" for label, text in rows.items()), "", sep="\n")


def _devices() -> Iterator[tuple[str, str]]:
    default = loading.choose_device()
    backend = torch.get_device_module(default)
    for index in range(backend.device_count() if default.type in ("cuda", "xpu") else 0):
        card = backend.get_device_properties(index)
        yield f"{default.type}:{index}", f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
    yield "default", f"{device_name(default)}, {loading.choose_dtype(default)}".replace("torch.", "")
    distributed = torch.distributed.is_available()
    backends = [name for name in ("nccl", "gloo") if distributed and torch.distributed.is_backend_available(name)]
    yield "distributed", ", ".join(backends) or "none"


def _detected() -> dict[str, str]:
    resolver = getattr(compat._native_hooks(), "_find_submodule_by_name", None)
    if resolver is None:
        patch = "not patched: this diffusers has none"
    elif hasattr(resolver, "_cache_dit_patch"):
        patch = "patched to resolve ModuleDicts"
    elif compat._resolves_dicts(resolver):
        patch = "not patched: it resolves ModuleDicts already"
    else:
        patch = "not patched (is CACHE_DIT_NO_PATCH set?)"
    native = "available" if compat._is_diffusers_parallelism_available() else "not available; ours does not need it"
    return {
        "installed in": str(Path(cache_dit.__file__).parent),
        "diffusers' parallelism": native,
        "its resolver": patch,
    }


def _foreign_files() -> list[str]:
    """Both projects install into `cache_dit/`, so forcing one over the other leaves a mixture."""
    homes = {Path(cache_dit.__file__).parent, *(Path(entry, "cache_dit").resolve() for entry in sys.path)}
    patterns = [pattern for name in _THEIRS.split() for pattern in (f"{name}.py", f"{name}/**/*.py")]
    files = sorted(str(file) for home in homes for pattern in patterns for file in home.glob(pattern))
    older = [found for found in metadata.distributions(name="cache-dit") if found.version.startswith(("0.", "1."))]
    return files + [f"the record of cache-dit {found.version} in {found.locate_file('')}" for found in older]


def _build(source: str) -> dict[str, nn.Module]:
    """The denoisers of a pipeline, or a single model, from their configs alone."""
    config = loading.read_config(source, loading.INDEX, loading.CONFIG)
    configs = {"model": config}
    if "scheduler" in config:  # a pipeline lists each part as [library, class], or as [null, null] if it has none
        names = [name for name, part in config.items() if conventions.matches("denoiser", name) and part and part[-1]]
        # The earliest pipelines have no subfolders.
        configs = {name: loading.read_config(source, f"{name}/{loading.CONFIG}", loading.CONFIG) for name in names}
    if not configs:
        raise CommandError(f"{source} has no transformer or unet")
    classes = {name: loading.class_of(config) for name, config in configs.items()}
    with explained(f"cannot build {source}"), torch.device("meta"):
        return {name: cls.from_config(configs[name]) for name, cls in classes.items()}


def _describe(model: nn.Module) -> dict[str, str]:
    count = sum(weight.numel() for weight in model.parameters())
    rows = {"parameters": f"{count:,} ({_size(2 * count)} in 16 bits)"}
    try:
        stacks = blocks.find_stacks(model)
    except ValueError as reason:
        return rows | {"blocks": str(reason), "sharding": parallel.shardable(model)}
    step, block = cache_bytes(model, TOKENS, itemsize=2)
    return rows | {
        "blocks": ", ".join(f"{len(members)} in {path}" for path, members in stacks.items()),
        "sharding": parallel.shardable(model),
        "cache memory": f"in 16 bits, for one guidance branch of {TOKENS:,} tokens (FLUX.1 at 1024 x 1024):",
        "  default": f"about {_size(step)}" if step else "a few latents",
        "  DBCacheConfig": f"about {_size(block)}" if step and block else "two hidden states",
    }


def cache_bytes(model: nn.Module, tokens: int, itemsize: int) -> tuple[int, int]:
    """What the default cache and the block cache hold for one branch; 0 where the model does not tell."""
    widths = [layer.in_features for layer in blocks.find_blocks(model)[-1].modules() if isinstance(layer, nn.Linear)]
    # Four latents in float32 and two outputs; the first blocks' residual and the middle ones'.
    return tokens * _values_per_token(model) * (4 * 4 + 2 * itemsize), tokens * mode(widths or [0]) * 2 * itemsize


def _values_per_token(model: nn.Module) -> int:
    """The width of the last projection, which turns a token back into a patch of the latent."""
    inside = {layer for block in blocks.find_blocks(model) for layer in block.modules()}
    outside = {
        name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer not in inside
    }
    heads = [layer.out_features for name, layer in outside.items() if conventions.matches("output_head", name)]
    return heads[-1] if heads else 0


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"
