"""Search for the way to split a block's arguments: guess from their shapes, then change one split at a time."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from cache_dit import trees
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.shards import Layout, Split
from cache_dit.parallel.context.planner.compare import Attempt, FullRun, joined_layouts
from cache_dit.parallel.context.planner.plan import BlockPlan, Splits


def find_plan(full: FullRun, arriving: Splits) -> BlockPlan:
    """`arriving` says how the arguments are sharded already. Raises Unshardable, with the reason."""
    failure = ""
    for streams in _stream_splits(full, arriving):
        best = _climb(full, streams)
        if best.plan:
            return best.plan
        failure = failure or best.failure
    if full.calls and all(call.key.shape[1] == 1 for call in full.calls):
        raise Unshardable("attends along an axis that holds a single token here, so there is nothing to shard")
    raise Unshardable(f"gives other results on a shard of the tokens ({failure})")


def _climb(full: FullRun, streams: Splits) -> Attempt:
    """From the best guess, keep any change with which the block gets further."""
    best = Attempt({}, (-1, 0))
    for splits in _guesses(full, streams):
        if not best.plan:
            best = max(best, full.attempt(streams, splits), key=lambda attempt: attempt.progress)
    while not best.plan:
        attempts = (full.attempt(streams, splits) for splits in _neighbours(full, streams, best.splits))
        better = next((attempt for attempt in attempts if attempt.progress > best.progress), None)
        if not better:
            break
        best = better
    return best


def _stream_splits(full: FullRun, arriving: Splits) -> Iterator[Splits]:
    """For each axis that could hold the tokens, each set of arguments that could be the streams.

    A stream may end in this block, as the text does in SD3's last. It then tends to arrive as a shard.
    """
    shapes = [full.given[path].shape for path in full.streams]
    ndim = len(shapes[0])
    dims = [dim for dim in range(-2, -ndim - 1, -1) if any(shape[max(dim, -len(shape))] > 1 for shape in shapes)]
    others = [p for p, x in full.given.items() if p not in full.streams and x.is_floating_point() and x.ndim == ndim]
    ending = tuple(path for path in others if path in arriving)
    extras = dict.fromkeys([ending, (), *zip(others), *((*ending, path) for path in others)])
    for extra, dim in itertools.product(extras, dims or [-2]):
        streams = {}
        for path in (*full.streams, *extra):
            x, split = full.given[path], arriving.get(path)
            own = max(dim, -x.ndim)
            streams[path] = split if split and split.dim == own else Split(own, (x.shape[own],))
        yield streams


def _guesses(full: FullRun, streams: Splits) -> Iterator[Splits]:
    """For each order of the streams, split whatever has their length."""
    for order in itertools.permutations(split.layout for split in streams.values()):
        layouts, splits = [*order, sum(order, ())], dict(streams)
        for path, x in full.given.items():
            likely = (split for split in _options(x, layouts) if split.dim != -1)
            if path not in streams and (split := next(likely, None)):
                splits[path] = split
        yield splits


def _neighbours(full: FullRun, streams: Splits, splits: Splits) -> Iterator[Splits]:
    together: dict[object, list[trees.Path]] = {}  # a table's cosines and sines change as one
    for path, x in full.given.items():
        together.setdefault((path[0], x.shape), []).append(path)
    layouts = joined_layouts(streams)
    choices = [(paths, [None, *_options(full.given[paths[0]], layouts)]) for paths in together.values()]
    ends: list[Split | None] = [Split(end, layout) for end in (0, -1) for layout in layouts]
    choices += [([(name,)], ends) for name, value in full.arguments.items() if type(value) is int]
    for paths, options in choices:
        rest = {path: split for path, split in splits.items() if path not in paths}
        for split in options:
            if paths[0] not in streams and split != splits.get(paths[0]):
                yield rest | (dict.fromkeys(paths, split) if split else {})


def _options(x: Tensor, layouts: list[Layout]) -> list[Split]:
    """The splits that fit x's shape, with the likeliest first: the leading axis is usually the batch."""
    dims = [*range(1 - x.ndim, 0), -x.ndim] if x.ndim else []
    return [Split(dim, layout) for dim in dims for layout in layouts if x.shape[dim] == sum(layout) > 1]
