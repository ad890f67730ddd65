"""The exceptions that the parts of parallelism raise to one another."""

from collections.abc import Iterator
from contextlib import contextmanager


class Unshardable(Exception):
    """Why a model or block cannot run on shards. The message completes "it ..."."""


class RanksLost(RuntimeError):
    """A rank failed between collectives, so the ranks cannot meet again."""


@contextmanager
def refusing(model: object) -> Iterator[None]:
    """Turn an `Unshardable` into the ValueError that the user sees."""
    try:
        yield
    except Unshardable as reason:
        raise ValueError(f"{type(model).__name__} cannot be sharded: it {reason}") from reason.__cause__
