"""Where caching meets context parallelism: sums over the ranks that share one call's tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_groups: ContextVar[tuple[Any, ...]] = ContextVar("cache_dit_groups", default=())


@contextmanager
def sharded_over(*groups: Any) -> Iterator[None]:
    """Inside, each rank holds a share of the tokens. Summing over each process group in turn covers them all."""
    token = _groups.set(groups)
    try:
        yield
    finally:
        _groups.reset(token)


def is_sharded() -> bool:
    return bool(_groups.get())


def total(partial: torch.Tensor) -> torch.Tensor:
    """Add up `partial` over those ranks, in place."""
    for group in _groups.get():
        torch.distributed.all_reduce(partial, group=group)
    return partial
