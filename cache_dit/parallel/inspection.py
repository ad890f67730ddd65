"""What can be told of a model without running it."""

import re
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.runtime import overrides
from cache_dit.models import blocks, conventions, internals
from cache_dit.models.protocols import Target
from cache_dit.parallel.comm.errors import Unshardable


def check_model(model: Module) -> None:
    try:
        for block in blocks.find_blocks(model):
            check_block(block)
    except ValueError as error:
        raise Unshardable(f"has no blocks that we know of: {error}") from None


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
