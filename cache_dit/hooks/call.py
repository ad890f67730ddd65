"""An intercepted call, and the order in which its handlers run."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from cache_dit import trees


class HookOrder(IntEnum):
    """The order in which handlers run, outermost first, whatever order they were enabled in."""

    TRIAL = 0  # a trial run before a model's first call, which no cache may count
    STEPS = 1  # a skipped step needs no communication
    PARALLEL = 2
    BLOCKS = 3  # block and layer caches see token shards on both sides
    WEIGHTS = 4  # what is skipped gathers no sharded weights
    USER_HOOKS = 5  # right around a module's own forward hooks, which parallelism gives whole tensors


@dataclass
class Call:
    """An intercepted call of a module or a pipeline. Call it to continue, or use `proceed` with other arguments."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    proceed: Callable[..., Any]

    def __call__(self) -> Any:
        return self.proceed(*self.args, **self.kwargs)

    @functools.cached_property
    def arguments(self) -> trees.Arguments:
        """A module's arguments by name. The class's `forward` is read, because hooks hide the instance's signature."""
        return trees.by_name(type(trees.unwrapped(self.target)).forward, self.args, self.kwargs)


Handler = Callable[[Call], Any]
