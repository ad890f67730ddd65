"""Where caches meet parallelism: ranks that share one model call must skip the same work, or they hang."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from cache_dit import trees
from cache_dit.logger import Warn
from cache_dit.models import internals

# Servers' parallel state. Each module has these getters, or the first: of the sequence's ranks, and of FSDP's.
_SERVERS = (
    "vllm_omni.diffusion.distributed.parallel_state",
    "sglang.multimodal_gen.runtime.distributed.parallel_state",
    "xfuser.core.distributed.parallel_state",
    "fastvideo.distributed.parallel_state",
)
_GETTERS = ("get_sp_group", "get_fs_group")

_groups: ContextVar[tuple[ProcessGroup, ...]] = ContextVar("cache_dit_groups", default=())


@contextmanager
def sharded_over(*groups: ProcessGroup) -> Iterator[None]:
    """Inside, the ranks of these groups decide together. Each rank of the first holds a shard of the tokens."""
    token = _groups.set(groups)
    try:
        yield
    finally:
        _groups.reset(token)


def sharding_of(model: torch.nn.Module, warn_once: Warn) -> AbstractContextManager[None]:
    """`sharded_over` the ranks among which diffusers or a server shards `model`, unless we shard it ourselves."""
    if is_sharded() or not dist.is_available() or not dist.is_initialized() or dist.get_world_size() == 1:
        return nullcontext()
    groups = internals.parallel_groups(model) or list(server_groups())
    # SGLang leaves one here, and no other mark, when the ranks of its two guidance branches are to decide together.
    groups += filter(None, [getattr(getattr(model, "_context_manager", None), "_sglang_tp_sp_group", None)])
    if not groups and not getattr(model, "_is_parallelized", False):
        warn_once(
            "unmarked_sharding",
            f"Nothing says that {type(model).__name__} is sharded, so each rank's block cache decides by itself, as "
            "independent replicas should. If all ranks share its calls, set `_is_parallelized = True` on it.",
        )
    return sharded_over(*groups)


def server_groups() -> Iterator[ProcessGroup]:
    for state in filter(None, map(sys.modules.get, _SERVERS)):
        for getter in _GETTERS:
            with suppress(AssertionError, AttributeError, RuntimeError):  # how they say that it is not set up
                group = getattr(state, getter)().device_group
                if group.size() > 1:
                    yield group


def is_sharded() -> bool:
    return bool(_groups.get())


def all_reduce_sum(partial: torch.Tensor) -> torch.Tensor:
    """Add up `partial` over those ranks, in place."""
    for group in _groups.get():
        dist.all_reduce(partial, group=group)
    return partial


def largest_on_server(value: int, device: torch.device) -> int:
    """The largest `value` among the ranks over which a server shards a model: those of its groups, or else all."""
    if not dist.is_available() or not dist.is_initialized():
        return value
    largest = torch.tensor(value, device=device)
    groups: list[ProcessGroup | None] = [*server_groups()] or [None]
    for group in groups:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    return int(largest)


def shard_like(x: torch.Tensor, output: object) -> torch.Tensor:
    """A block's input `x`, or this rank's shard of it if a hook in the block split it, as in Wan's first block."""
    shapes = [y.shape for y in trees.tensors(output).values() if y.ndim == x.ndim] if is_sharded() else []
    if x.shape in shapes:
        return x
    for shape in shapes:
        dims = [dim for dim in range(x.ndim) if shape[dim] != x.shape[dim]]
        dim, rank, size = dims[0], _groups.get()[0].rank(), _groups.get()[0].size()
        if len(dims) == 1 and shape[dim] == math.ceil(x.shape[dim] / size):  # servers pad the last shard
            padding = (0, 0) * (x.ndim - 1 - dim) + (0, -x.shape[dim] % size)
            return torch.nn.functional.pad(x, padding).chunk(size, dim)[rank].clone()
        if len(dims) == 1 and shape[dim] == x.shape[dim] // size:
            return x.tensor_split(size, dim)[rank].clone()
    return x
