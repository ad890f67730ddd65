"""Our own backend: run a model's blocks on this rank's shard of the tokens, exchanging inside their attention."""

import functools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, Handler, HookOrder, scoped
from cache_dit.logger import Notes
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import ShardedTensor, gathered, local_shard, split_of
from cache_dit.parallel.comm.shards import Split
from cache_dit.parallel.config import ParallelismConfig
from cache_dit.parallel.context.attention import intercept
from cache_dit.parallel.context.planner.plan import BlockPlan, Tables, shard_arguments
from cache_dit.parallel.context.planner.trial import as_called, plan_block, verify_plan
from cache_dit.parallel.context.sharded_attention import GatheredMasks, ShardedAttention, TracedAttention
from cache_dit.parallel.user_code import SCALARS, BlockKind, Structure

_PLANS_KEPT = 8192


@dataclass
class _ModelCall:
    kinds: dict[Module, BlockKind]
    gather_after: Module | None
    sharded: bool = False  # whether any block has run
    joined: dict[torch.Size, Split] = field(default_factory=dict)  # how streams of several segments were split
    tables: Tables = field(default_factory=dict)
    masks: GatheredMasks = field(default_factory=dict)
    refusal: Unshardable | None = None


class ShardedBlocks:
    def __init__(self, model: Module, config: ParallelismConfig, group: RankGroup) -> None:
        inspection.check_model(model)
        self.group, self.notes = group, Notes()
        self.plans: dict[object, BlockPlan] = {}  # by kind of block and arguments
        self.agreed: dict[object, BlockPlan] = {}  # by block and arguments, once the ranks have compared them
        self.retrials: Counter[tuple[Module, int]] = Counter()  # by block and plan
        self.switches = self.switches_left = 0  # as last set from outside the model, and as its last call left them
        if config.cp_plan is not None:
            self.notes.warn_once("cp_plan is for backend='native' only; this backend works out what to split.")

    def reset(self) -> None:
        """Every rank must call this at the same point, since a block that has no plan makes a collective."""
        self.plans.clear()
        self.agreed.clear()
        self.retrials.clear()

    def __call__(self, call: Call, structure: Structure, hooked_outside: bool) -> tuple[object, Unshardable | None]:
        """The output, and a refusal that only this rank may know of. Hooks outside the blocks get full tensors."""
        members, gathers = list(structure.kinds), self.group.gathers
        this = _ModelCall(structure.kinds, members[-1] if hooked_outside else None)
        if len(self.agreed) > _PLANS_KEPT:
            self.reset()
        if (switches := structure.switches()) != self.switches_left:
            self.switches = switches
        handlers = dict.fromkeys(members, functools.partial(self._run_block, this))
        with intercept.routing, scoped(HookOrder.PARALLEL, handlers), hooks.compile_separately(members):
            output = gathered(call())
        self.switches_left = structure.switches()
        name = type(trees.unwrapped(call.target)).__name__
        if not this.sharded:
            self.notes.warn_once(f"Nothing is sharded: no call reaches the blocks of {name}.")
        elif self.group.gathers - gathers > max(4, len(members) // 2):
            self.notes.warn_once(f"{name} gathers its tokens between blocks, which costs time; the result is right.")
        return output, this.refusal

    def _run_block(self, this: _ModelCall, call: Call) -> object:
        def as_before(_: trees.Path, x: Tensor) -> Tensor:  # a block cache needs the same shards after a gather
            split = None if split_of(x) else this.joined.get(x.shape)
            return ShardedTensor(local_shard(x, split, group.shard), split, group) if split else x

        def wrapped(path: trees.Path, x: Tensor) -> Tensor:
            if split := plan.outputs.get(path):
                x = ShardedTensor(x, split, group)
                if len(split.layout) > 1:
                    this.joined[x.shape] = split
                elif this.joined:
                    this.joined.pop(x.shape, None)
            return x

        group, kind, this.sharded = self.group, this.kinds[call.target], True
        arguments = trees.map_tensors(as_before, call.arguments) if this.joined else call.arguments
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        key = call.target, (_signature(None, arguments), autocast)
        plan = self.agreed.get(key) or self._agree_on_plan(call, arguments, kind, key)
        local = shard_arguments(arguments, plan.inputs, group.shard, this.tables)
        if kind.custom:
            traced = TracedAttention(group, plan, arguments, local)
            output = _run(call, local, traced)
            if (trace := traced.digest(self.switches)) is not None and trace not in plan.traces and not this.refusal:
                this.refusal = self._vouch_for(trace, call, arguments, plan)
        else:
            output = _run(call, local, ShardedAttention(group, plan, arguments, this.masks))
        output = trees.map_tensors(wrapped, output)
        return gathered(output) if call.target is this.gather_after else output

    def _agree_on_plan(
        self, call: Call, arguments: trees.Arguments, kind: BlockKind, key: tuple[Module, object]
    ) -> BlockPlan:
        with sync.report_errors(self.group):
            if (plan := self.plans.get((kind, key[1]))) is None:
                plan = self.plans[kind, key[1]] = plan_block(call, arguments, self.group.size, kind.custom)
            sync.assert_in_sync(self.group, f"this plan for {type(call.target).__name__}: {plan.summary()}")
        self.agreed[key] = plan
        return plan

    def _vouch_for(self, trace: int, call: Call, arguments: trees.Arguments, plan: BlockPlan) -> Unshardable | None:
        """Accept a new trace of custom code, or return why not. Each but the plan's first needs another trial."""
        try:
            if plan.traces:
                verify_plan(call, arguments, self.group.size, plan)
                self.retrials[call.target, id(plan)] += 1
        except Unshardable as refusal:
            return refusal.with_traceback(None)
        if self.retrials[call.target, id(plan)] > 4:
            self.notes.warn_once(
                f"Custom code in {type(trees.unwrapped(call.target)).__name__} sees other numbers or tensors "
                "from call to call, so it is tried again each time, which is slow; the result is right."
            )
        if len(plan.traces) > _PLANS_KEPT:
            plan.traces.clear()
        plan.traces.add(trace)
        return None


def _run(call: Call, arguments: trees.Arguments, attention: ShardedAttention) -> object:
    args, kwargs = as_called(call, arguments)
    plan, needs_mode = attention.plan, attention.plan.calls_sdpa or isinstance(attention, TracedAttention)
    before, intercept.current.interceptor = intercept.current.interceptor, attention
    try:
        if len(plan.attentions) < 2 and not needs_mode:
            return call.proceed(*args, **kwargs)
        with ExitStack() as stack:
            if len(plan.attentions) > 1 and not hooks.is_compiled(call.target):  # compiled, no attention is skipped
                block = trees.unwrapped(call.target)
                markers: dict[Module, Handler] = {
                    block.get_submodule(name): functools.partial(attention.run_submodule, *span)
                    for name, span in plan.submodules.items()
                }
                stack.enter_context(scoped(HookOrder.PARALLEL, markers))
            if needs_mode:  # it slows down every torch function
                stack.enter_context(attention)
            return call.proceed(*args, **kwargs)
    finally:
        intercept.current.interceptor = before


def _signature(name: object, value: object) -> object:
    """Everything about an argument but the values in its tensors. This runs for every block, so it is written flat."""
    if type(value) is ShardedTensor and split_of(value):  # its own attributes are slow to read
        return value.full_shape, value.local.dtype, value.local.device, value.sharding.layout[1:] and value.sharding
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device, ()
    if isinstance(value, SCALARS):
        return value
    if type(value) is tuple:
        return tuple([_signature(name, item) for item in value])
    if type(value) is dict:
        return tuple([(key, _signature(key, item)) for key, item in value.items()])
    leaves = list(trees.leaves(value))
    if leaves and leaves[0][1] is value:
        raise Unshardable(f"is given a {type(value).__name__} as {name}, which may hold tokens")
    return tuple([(path, _signature(name, leaf)) for path, leaf in leaves])
