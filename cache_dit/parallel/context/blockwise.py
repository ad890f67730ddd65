"""Our own backend: run a model's blocks on this rank's shard of the tokens, exchanging inside their attention."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, HookOrder, scoped
from cache_dit.logger import Notes
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import ShardedTensor, gathered, local_shard, split_of
from cache_dit.parallel.comm.shards import Split
from cache_dit.parallel.context import foreign
from cache_dit.parallel.context.attention import intercept
from cache_dit.parallel.context.planner.plan import BlockPlan, Tables, shard_arguments
from cache_dit.parallel.context.planner.trial import as_called, plan_block
from cache_dit.parallel.context.sharded_attention import GatheredMasks, ShardedAttention
from cache_dit.parallel.structure import SCALARS, Kind, Structure

_PLANS_KEPT = 8192


@dataclass
class _ModelCall:
    kinds: dict[Module, Kind]  # of the blocks that may run on plain shards
    has_foreign: bool
    at_start: dict[Module, tuple[Structure, set[int]]]  # each block and its hooks, if foreign code might change them
    sharded: bool = False  # whether any block has run
    joined: dict[torch.Size, Split] = field(default_factory=dict)  # how streams of several segments were split
    tables: Tables = field(default_factory=dict)
    masks: GatheredMasks = field(default_factory=dict)


class ShardedBlocks:
    def __init__(self, group: RankGroup) -> None:
        self.group, self.notes = group, Notes()
        self.plans: dict[object, BlockPlan] = {}  # by kind of block and arguments
        self.agreed: dict[object, BlockPlan] = {}  # by block and arguments, once the ranks have compared them

    def reset(self) -> None:
        """Every rank must call this at the same point, since a block that has no plan makes a collective."""
        self.plans.clear()
        self.agreed.clear()

    def __call__(self, call: Call, structure: Structure) -> object:
        group, model, blocks = self.group, trees.unwrapped(call.target), structure.blocks
        gathers, name, found, at_start = group.gathers, type(model).__name__, foreign.ForeignCode(), {}
        if group.has_foreign_code:
            found = foreign.ForeignCode.of_all_ranks(group, model, structure)
            at_start = {block: (own, own.hooked()) for block, own in structure.by_block.items()}
        others = {*map(structure.block_of.get, found.hooked), *found.uneven}
        kinds = {block: kind for block, kind in structure.kinds.items() if block not in others}
        this = _ModelCall(kinds, len(kinds) < len(blocks), at_start)
        if this.has_foreign:
            self.notes.warn_once(
                "foreign_code",
                f"Blocks of {name} that have a hook, a processor or other code of your own run uncompiled, and take "
                "more time on the host; the result is right.",
            )
        if len(self.agreed) > _PLANS_KEPT:
            self.reset()
        handlers = dict.fromkeys(blocks, functools.partial(self._run_block, this))
        handlers |= dict.fromkeys(found.uneven, functools.partial(foreign.run_whole, group))
        with intercept.routing, scoped(HookOrder.PARALLEL, handlers), hooks.compile_separately(blocks):  # noqa: SIM117
            with foreign.around_foreign_code(group, model, found):
                output = gathered(call())
        sync.keep_in_step(group, "the end of the call")
        if not this.sharded and not found.uneven:
            self.notes.warn_once("nothing_sharded", f"Nothing is sharded: no call reaches the blocks of {name}.")
        elif group.gathers - gathers > max(4, len(blocks) // 2):
            self.notes.warn_once("many_gathers", f"{name} gathers its tokens often, which costs time.")
        return output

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

        group, kind, this.sharded = self.group, this.kinds.get(call.target), True
        if this.at_start:
            own, hooked = this.at_start[call.target]
            if sync.keep_in_step(group, "a block", not own.is_current() or not own.hooked() <= hooked):
                return self._run_changed_block(this, call)
        # A block cache joins one block's input to another's output, so all must give it the same kind of tensor.
        if kind is None or (this.has_foreign and _is_cached(call.target)):
            return foreign.run_block(group, call)
        arguments = trees.map_tensors(as_before, call.arguments) if this.joined else call.arguments
        autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        key = call.target, (_signature(None, arguments), autocast)
        plan = self.agreed.get(key) or self._agree_on_plan(call, arguments, kind, key)
        if len(plan.attentions) > 1 and any(map(_is_cached, trees.submodules(call.target)[1:])):
            self.notes.warn_once("foreign_code", "Under the layer cache, these blocks take more time on the host.")
            return foreign.run_block(group, call)  # a plan counts the attentions, but the cache may skip one
        args, kwargs = as_called(call, shard_arguments(arguments, plan.inputs, group.shard, this.tables))
        attention = ShardedAttention(group, plan, arguments, this.masks)
        with intercept.intercepted_by(attention), attention if plan.calls_sdpa else nullcontext():  # a mode is slow
            output = call.proceed(*args, **kwargs)
        return trees.map_tensors(wrapped, output)

    def _run_changed_block(self, this: _ModelCall, call: Call) -> object:
        """For one that some rank has given a hook or a processor since the model's call began."""
        block = call.target
        if _is_cached(block) and not this.has_foreign:
            raise Unshardable("changes a block during its own call, under the block cache; do that before the call")
        found = foreign.ForeignCode.of_all_ranks(self.group, block, Structure(block, [block]))
        with foreign.around_foreign_code(self.group, block, found):
            return (foreign.run_whole if found.uneven else foreign.run_block)(self.group, call)

    def _agree_on_plan(
        self, call: Call, arguments: trees.Arguments, kind: Kind, key: tuple[Module, object]
    ) -> BlockPlan:
        with sync.report_errors(self.group):
            if (plan := self.plans.get((kind, key[1]))) is None:
                plan = self.plans[kind, key[1]] = plan_block(call, arguments, self.group.size)
            sync.assert_in_sync(self.group, f"this plan for {type(call.target).__name__}: {plan.summary()}")
        self.agreed[key] = plan
        return plan


def _is_cached(module: Module) -> bool:
    return hooks.is_handled(module, HookOrder.BLOCKS)


def _signature(name: object, value: object) -> object:
    """Everything about an argument but the values in its tensors. This runs for every block, so it is written flat."""
    if type(value) is ShardedTensor and value.sharding:  # its own attributes are slow to read
        return value.shape, value.local.dtype, value.local.device, value.sharding.layout[1:] and value.sharding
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
