"""Run one block on trial: past any cache, compiled graph or user's hook, and leaving no trace."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from cache_dit import trees
from cache_dit.hooks import Call, Handler, HookOrder, scoped
from cache_dit.parallel import inspection
from cache_dit.parallel import user_code as structure
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.sharded_tensor import Kwargs, split_of
from cache_dit.parallel.context import user_hooks
from cache_dit.parallel.context.attention.intercept import intercepted_by
from cache_dit.parallel.context.planner.compare import FullRun
from cache_dit.parallel.context.planner.plan import BlockPlan
from cache_dit.parallel.context.planner.probe import AttentionProbe, linear_stand_in
from cache_dit.parallel.context.planner.search import find_plan
from cache_dit.parallel.context.planner.shorten import placeholder, shorten


def plan_block(call: Call, arguments: trees.Arguments, size: int, custom: bool) -> BlockPlan:
    """Raises Unshardable. Custom code is tried at its real length, since it may treat far tokens in another way."""
    arriving = {path: split for path, x in trees.tensors(arguments).items() if (split := split_of(x))}
    shapes = trees.map_tensors(lambda _, x: placeholder(x), arguments)
    with _trial(call, shapes) as runner:
        plan = None
        if not custom and (short := shorten(shapes, arriving, size)):
            try:
                plan = short.stretch(find_plan(FullRun(runner, short.arguments, size, custom), short.arriving, False))
            except torch.OutOfMemoryError:
                raise
            except Exception:  # lengths that the block ties together in another way
                runner.submodules.clear()
        plan = plan or find_plan(FullRun(runner, shapes, size, custom), arriving, True)
    runner.onload()
    plan.submodules = runner.submodules
    return plan


def verify_plan(call: Call, arguments: trees.Arguments, size: int, plan: BlockPlan) -> None:
    """Raise Unshardable unless the plan, which custom code has just run under, holds for what that code does now."""
    shapes = trees.map_tensors(lambda _, x: placeholder(x), arguments)
    with _trial(call, shapes) as runner:
        attempt = FullRun(runner, shapes, size, True).attempt(plan.streams, plan.inputs, True)
    if not attempt.plan or not plan.serves_for(attempt.plan):
        raise Unshardable(
            f"has changed what {type(runner.block).__name__} computes since its trial, in a way that does not hold on "
            f"a shard of the tokens ({attempt.failure or 'its attention is another'})"
        )


def as_called(call: Call, arguments: trees.Arguments) -> tuple[list[object], Kwargs]:
    """`arguments` by position and by keyword, as in `call`."""
    return list(arguments.values())[: len(call.args)], {name: arguments[name] for name in call.kwargs}


class _Runner:
    def __init__(self, call: Call) -> None:
        self.call, self.block = call, trees.unwrapped(call.target)
        self.submodules: dict[str, tuple[int, int]] = {}
        self.states: set[object] = set()

    def __call__(self, arguments: trees.Arguments, probe: AttentionProbe) -> object:
        def note(name: str, inner: Call) -> object:
            before = probe.attentions
            result = inner()
            if probe.attentions > before:
                seen.setdefault(name, []).append((before, probe.attentions))
            return result

        seen: dict[str, list[tuple[int, int]]] = {}
        handlers: dict[nn.Module, Handler | None] = {
            module: linear_stand_in if structure.is_plain_linear(module) else functools.partial(note, name)
            for name, module in self.block.named_modules()
        }
        handlers[self.block] = None
        args, kwargs = as_called(self.call, arguments)
        self.onload()
        with scoped(HookOrder.PARALLEL, handlers), scoped(HookOrder.BLOCKS, dict.fromkeys(handlers)):  # noqa: SIM117
            with intercepted_by(probe), probe:
                result = self.block(*args, **kwargs)
        self.states.add(structure.mutable_state(self.block))
        if len(self.states) > 1:
            raise Unshardable(f"counts or remembers its calls, in {type(self.block).__name__} or a processor of it")
        self.submodules.update({name: spans[0] for name, spans in seen.items() if len(spans) == 1})
        return result

    def onload(self) -> None:
        """Load the offload groups that a run of the block unloads, but that something before it loads or prefetches."""
        parts = set(self.block.modules())
        for group in inspection.offload_groups(self.block):
            if group.offload_leader in parts and (group.onload_leader not in parts or not group.onload_self):
                group.onload_()


@contextmanager
def _trial(call: Call, arguments: trees.Arguments) -> Iterator[_Runner]:
    inspection.check_block(trees.unwrapped(call.target))
    devices = {x.device for x in trees.tensors(arguments).values() if x.is_cuda}
    with torch.random.fork_rng(devices), torch.compiler.set_stance("force_eager"), user_hooks.skipped():
        yield _Runner(call)
