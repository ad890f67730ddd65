"""Run one block on trial: past any cache or compiled graph, and leaving no trace."""

import functools

import torch
from torch.nn import Linear, Module

from cache_dit import trees
from cache_dit.hooks import Call, HookOrder, scoped
from cache_dit.models.weights import offload_groups
from cache_dit.parallel import inspection
from cache_dit.parallel.comm.sharded_tensor import Kwargs, split_of
from cache_dit.parallel.context.attention.intercept import intercepted_by
from cache_dit.parallel.context.planner.compare import FullRun
from cache_dit.parallel.context.planner.plan import BlockPlan
from cache_dit.parallel.context.planner.probe import AttentionProbe, random_linear
from cache_dit.parallel.context.planner.search import find_plan
from cache_dit.parallel.context.planner.shorten import placeholder, shorten


def plan_block(call: Call, arguments: trees.Arguments, size: int) -> BlockPlan:
    """How the block runs on `size` ranks. Raises Unshardable."""
    inspection.check_block(trees.unwrapped(call.target))
    tensors, runner, plan = trees.tensors(arguments), functools.partial(_run, call), None
    arriving = {path: split for path, x in tensors.items() if (split := split_of(x))}
    shapes = trees.map_tensors(lambda _, x: placeholder(x), arguments)
    devices = {x.device for x in tensors.values() if x.is_cuda}
    with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"):
        if short := shorten(shapes, arriving, size):
            try:
                plan = short.stretch(find_plan(FullRun(runner, short.arguments, size), short.arriving))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # lengths that the block ties together in another way
                pass
        plan = plan or find_plan(FullRun(runner, shapes, size), arriving)
    _onload(trees.unwrapped(call.target))
    return plan


def as_called(call: Call, arguments: trees.Arguments) -> tuple[list[object], Kwargs]:
    """`arguments` by position and by keyword, as in `call`."""
    return list(arguments.values())[: len(call.args)], {name: arguments[name] for name in call.kwargs}


def _run(call: Call, arguments: trees.Arguments, probe: AttentionProbe) -> object:
    block, (args, kwargs) = trees.unwrapped(call.target), as_called(call, arguments)
    handlers = {part: random_linear if isinstance(part, Linear) else None for part in block.modules()}
    _onload(block)
    with scoped(HookOrder.PARALLEL, handlers), scoped(HookOrder.BLOCKS, dict.fromkeys(handlers)):  # noqa: SIM117
        with intercepted_by(probe), probe:
            return block(*args, **kwargs)


def _onload(block: Module) -> None:
    """Load the offload groups that a run of the block unloads, but that something before it loads or prefetches."""
    parts = set(block.modules())
    for group in offload_groups(block):
        if group.offload_leader in parts and (group.onload_leader not in parts or not group.onload_self):
            group.onload_()
