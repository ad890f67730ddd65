"""What can be told of a model without running it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import Module
from torch.nn.attention import SDPBackend

from cache_dit import hooks, trees
from cache_dit.caching.runtime import overrides
from cache_dit.models import blocks, conventions, internals, pipelines
from cache_dit.models.protocols import Target
from cache_dit.parallel.comm.checksums import is_shard
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.user_code import is_library_code

SDPA = "sdpa"  # in place of a backend's name, where a processor calls scaled_dot_product_attention itself
# The backends that only call scaled_dot_product_attention, and the kernel that each pins.
TORCH_BACKENDS = {
    SDPA: None,
    "native": None,
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "_native_math": SDPBackend.MATH,
}


def check_model(model: Module) -> None:
    try:
        for block in blocks.find_blocks(model):
            check_block(block)
    except ValueError as error:
        raise Unshardable(f"has no blocks that we know of: {error}") from None


def check_backend(name: str | None) -> None:
    """Refuse an attention backend that diffusers does not know, or whose package is missing."""
    if name is None or name in TORCH_BACKENDS:
        return
    if name not in internals.attention_backends():
        raise ValueError(f"attention_backend={name!r} is not an attention backend of this diffusers")
    try:
        if is_library_code(internals.attention_backends()[name]):
            internals.load_attention_backend(name)
    except RuntimeError as error:
        raise ValueError(f"the {name!r} attention backend cannot be used: {error}") from None


def check_block(block: Module) -> None:
    for name, module in block.named_modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d) and max(module.kernel_size) > 1:
            raise Unshardable(f"mixes tokens outside attention, in the convolution {type(block).__name__}.{name}")
    for hook in internals.stateful_hooks(block):
        raise Unshardable(f"has diffusers' {hook.__name__}, which keeps state; use enable_cache instead")


def heads(model: Module) -> int:
    """The most that any attention has, or 0 if none says."""
    counts = (getattr(module, name, 0) for module in model.modules() for name in conventions.HEAD_COUNTS)
    return max(n if isinstance(n, int) else 0 for n in counts)


def models_of(target: Target) -> list[Module]:
    return list(dict.fromkeys(map(trees.unwrapped, pipelines.denoisers(target).values())))


def outline(models: Iterable[Module]) -> str:
    """What ranks must have in common."""
    return ", ".join(f"{type(model).__name__} of {len(list(model.parameters()))} weights" for model in models)


def describe_call(target: Target, arguments: trees.Arguments) -> str:
    """A call's shapes and settings, and the cache that it runs under, in words that do not depend on the rank."""
    parts = []
    for path, leaf in trees.leaves(arguments):
        name = ".".join(map(str, path))
        if isinstance(leaf, torch.Tensor):
            parts.append(f"{name}={leaf.dtype}{list(leaf.shape)}")
        elif isinstance(leaf, int | float | str):
            parts.append(f"{name}={leaf!r}")
    policy = getattr(hooks.attached(target, hooks.HookOrder.STEPS), "policy", None)
    if policy and (override := overrides.in_force()):
        policy = override.config
    cache = re.sub(r" at 0x\w+", "", f" under {policy!r}") if policy else ""  # other caches skip other collectives
    return f"{type(target).__name__}({', '.join(sorted(parts))}){cache}"


def readable_weights(models: Iterable[Module]) -> Iterator[torch.Tensor]:
    """The parameters and saved buffers that are in memory, and not on disk."""
    for model in models:
        if not offloads_to_disk(model):
            yield from (x for part in trees.submodules(model) for x in internals.own_state(part) if not x.is_meta)


def is_quantised(module: Module) -> bool:
    """Whether any weight in it is packed, by whatever library: in a class of its own, or as a matrix of bytes."""
    weights = (x for part in trees.submodules(module) for x in internals.own_state(part) if x.dtype != torch.bool)
    return any(
        (x.ndim > 1 and x.element_size() == 1) or not (type(x) in (nn.Parameter, torch.Tensor) or is_shard(x))
        for x in weights
    )


def offload_groups(model: Module) -> list[Any]:
    hooks = (internals.diffusers_hooks(part).get("group_offloading") for part in internals.hooked_parts(model))
    return [hook.group for hook in hooks if hook]


def offloads_to_disk(model: Module) -> bool:
    """Whether group offload keeps weights on disk, which leaves arbitrary values in them between calls."""
    return any(getattr(group, "offload_to_disk_path", None) for group in offload_groups(model))


def first_backend(model: Module) -> str:
    """`set_attention_backend` gives every attention the same one."""
    return internals.attention_backend(next((m.processor for m in model.modules() if hasattr(m, "processor")), None))


def processors(model: Module, having: str) -> list[object]:
    found = (getattr(module, "processor", None) for module in model.modules())
    return [processor for processor in found if hasattr(processor, having)]


def attention_backend(model: Module, name: str | None) -> AbstractContextManager[None]:
    """Use this backend of diffusers' for a while; None keeps what the model has."""
    return set_on(processors(model, internals.ATTENTION_BACKEND) if name else (), internals.ATTENTION_BACKEND, name)


@contextmanager
def set_on(owners: Iterable[object], name: str, value: object) -> Iterator[None]:
    """Give each owner this attribute for a while."""
    before = [(owner, {name: vars(owner)[name]} if name in vars(owner) else {}) for owner in owners]
    try:
        for owner, _ in before:
            vars(owner)[name] = value
        yield
    finally:
        for owner, own in before:
            vars(owner).pop(name, None)
            vars(owner).update(own)
