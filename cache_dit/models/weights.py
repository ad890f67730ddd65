"""The forms that a model's weights take: plain, quantised into several tensors, sharded, or offloaded."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module

from cache_dit.models import internals


def is_plain(weight: Tensor) -> bool:
    return type(weight) in (Tensor, nn.Parameter)


def is_shard(x: Tensor | None) -> bool:
    """Whether it is a DTensor, which is slow to import."""
    return hasattr(type(x), "placements")


def is_quantised(model: Module) -> bool:
    """Whether any weight in it is packed, by whatever library: in a class of its own, or as a matrix of bytes."""
    weights = (x for x in _state(model) if x.dtype != torch.bool)
    return any((x.ndim > 1 and x.element_size() == 1) or not (is_plain(x) or is_shard(x)) for x in weights)


def map_parts(change: Callable[[Tensor], Tensor], weight: Any) -> Tensor:
    """`change(weight)`, or a quantised weight rebuilt with `change` applied to its integers, scales and so on."""
    if not _has_parts(weight):
        return change(weight)
    names, context = weight.__tensor_flatten__()
    changed = {name: map_parts(change, getattr(weight, name)) for name in names}
    return weight.__tensor_unflatten__(changed, context, weight.shape, weight.stride())


def parts(weight: Any) -> list[Tensor]:
    """The tensors that `map_parts` would change."""
    if _has_parts(weight):
        return [x for name in weight.__tensor_flatten__()[0] for x in parts(getattr(weight, name))]
    return [weight]


def offload_groups(model: Module) -> list[Any]:
    return [hook.group for part in internals.hooked_parts(model) if (hook := internals.offload_hook(part))]


def offloads_to_disk(model: Module) -> bool:
    """Whether group offload keeps weights on disk, which leaves arbitrary values in them between calls."""
    return any(getattr(group, "offload_to_disk_path", None) for group in offload_groups(model))


def readable_weights(models: Iterable[Module]) -> Iterator[Tensor]:
    """The parameters and saved buffers that are in memory, and not on disk."""
    return (x for model in models if not offloads_to_disk(model) for x in _state(model) if not x.is_meta)


def _state(model: Module) -> Iterator[Tensor]:
    return (x for part in internals.submodules(model) for x in internals.own_state(part))


def _has_parts(weight: Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and not is_shard(weight)
