"""Settings that replace a cache's own for a while, in one thread or task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from cache_dit.caching.runtime.run import Policy
from cache_dit.logger import Warn
from cache_dit.models.protocols import Target


@dataclass(eq=False)
class Override:
    config: object  # a `Dial`, or what `enable_cache` takes as `cache_config`
    policy_for: Callable[[Target], Policy]
    steps: int | None = None  # these two are for a bare model; None keeps its own
    calls_per_step: int | None = None
    used: bool = False


@dataclass(eq=False)
class _Block:
    """A `with` block. Those in generators end in any order, and perhaps in another thread or task than they began."""

    override: Override | None
    ended: bool = False
    abandoned: bool = False  # it has ended elsewhere, and so could not be taken out of its own context


_blocks: ContextVar[tuple[_Block, ...]] = ContextVar("cache_dit_overrides", default=())


def _current() -> tuple[_Block, ...]:
    """The blocks that this thread or task is in, or was started in."""
    return tuple(block for block in _blocks.get() if not block.abandoned)


def in_force(warn_once: Warn | None = None) -> Override | None:
    """The innermost override of this thread or task. Asking marks it, and those around it, as used."""
    blocks = _current()
    for block in blocks:
        if block.override:
            block.override.used = True
    if warn_once and blocks and blocks[-1].override and blocks[-1].ended:
        warn_once(
            "override_outlived",
            "This task or thread was started inside an override, and keeps its settings although that block has ended."
            " Start it outside the block, or give each request an override of its own.",
        )
    return blocks[-1].override if blocks else None


@contextmanager
def applied(override: Override | None) -> Iterator[None]:
    """Put `override` in force for a `with` block. None gives each cache its own settings again."""
    outer, block = _current(), _Block(override)
    if override and outer and outer[-1].override:
        override.steps = override.steps or outer[-1].override.steps
    home = _blocks.set(outer)  # only this context can reset it
    try:
        _blocks.set((*outer, block))
        yield
    finally:
        block.ended, others = True, tuple(other for other in _blocks.get() if other is not block)
        try:
            _blocks.reset(home)
        except ValueError:
            block.abandoned = True
        _blocks.set(others)
