"""The rule for users' hooks and processors: foreign code sees what it would see in one process.

What torch's and diffusers' own modules compute follows from their settings, so one trial can vouch for a shortcut
such as running on a plain shard. A user's code may do anything at any step, so it is never studied. Its block gets
sharded tensors of the full shape, and a hook gets plain ones.
"""

import functools
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, Handler, HookOrder, scope
from cache_dit.models import attention, conventions
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.checksums import checksum
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import ShardedTensor, full_tensor, gathered, local_shard, sharded, split_of
from cache_dit.parallel.comm.shards import Split
from cache_dit.parallel.context.attention import exchange
from cache_dit.parallel.context.attention.intercept import AttentionCall, Interceptor, current, intercepted_by
from cache_dit.parallel.structure import SCALARS, Structure

_Splits = Mapping[torch.Size, Split]  # how to shard a tensor of each shape
_in_hook: ContextVar[bool] = ContextVar("cache_dit_in_hook", default=False)


class ForeignCode(NamedTuple):
    """What every rank must allow for, even if only one has it."""

    hooked: Sequence[Module] = ()
    blocks: Sequence[Module] = ()  # those with a foreign processor, `forward` or class
    uneven: Sequence[Module] = ()  # the blocks in which the ranks run different code

    @staticmethod
    def of_all_ranks(group: RankGroup, model: Module, structure: Structure) -> "ForeignCode":
        modules, hooked = [model, *structure.parts], structure.hooked()
        sync.assert_in_sync(group, f"a model of {len(modules)} modules")
        names = [zlib.crc32(structure.foreign.get(block, "").encode()) for block in structure.blocks]
        everyone = group.all_gather(torch.tensor([*(index in hooked for index in range(len(modules))), *names]))
        flags, codes = everyone.split([len(modules), len(names)], 1)
        return ForeignCode(
            [*itertools.compress(modules, flags.any(0).tolist())],
            [*itertools.compress(structure.blocks, codes.any(0).tolist())],
            [*itertools.compress(structure.blocks, (codes != codes[0]).any(0).tolist())],
        )


def run_block(group: RankGroup, call: Call) -> object:
    """Shard the hidden states if they are not yet. Which argument they are is a guess, but any is right to shard."""
    states = (x for name, x in call.arguments.items() if not conventions.matches("text_stream", name))
    x = next((x for x in states if isinstance(x, Tensor) and x.ndim > 2 and x.is_floating_point()), None)
    splits = {} if x is None or split_of(x) else {x.shape: Split(-2, (x.shape[-2],))}
    with torch.compiler.set_stance("force_eager"), _Attention(group) as attention, intercepted_by(attention):
        return _on_shards(call, splits, group)


class _Attention(Interceptor):
    """Exchanges queries, keys and values, whatever shapes and mask each call has."""

    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self.group = group

    def attend(self, call: AttentionCall) -> Tensor:
        (q, k, v, mask, kernel), shard = call, self.group.shard
        rows, keys = (split if (split := split_of(x)) and split.dim == -3 else None for x in (q, k))
        rows = rows or Split(-3, (q.shape[1],))
        keys = keys or (rows if k.shape[1] == q.shape[1] else None)
        with intercepted_by(None):
            q, mask = local_shard(q, rows, shard), gathered(mask)
            k, v = (local_shard(x, keys, shard) if keys else full_tensor(x) for x in (k, v))
            sync.keep_in_step(self.group, "an attention")
            out = exchange.attend(self.group, q, k, v, mask, rows.layout, keys and keys.layout, kernel)
        return ShardedTensor(out.contiguous(), rows, self.group)


def _on_shards(call: Call, splits: _Splits, group: RankGroup) -> object:
    """Make the call with its arguments of these shapes sharded. What it writes into them reaches the caller's."""
    pairs: list[tuple[Tensor, Tensor]] = []

    def shard(x: object) -> object:
        if not isinstance(x, Tensor) or split_of(x) or x.shape not in splits:
            return x
        pairs.append((x, sharded(x, splits[x.shape], group)))
        return pairs[-1][1]

    writes = group.writes
    output = call.proceed(*map(shard, call.args), **{name: shard(x) for name, x in call.kwargs.items()})
    for given, x in pairs if group.writes != writes else ():
        if not torch.equal(given, x):
            given.copy_(x)
    return output


def run_whole(group: RankGroup, call: Call) -> object:
    """For a block whose code differs between the ranks. Each runs it on all the tokens, and the results must agree."""
    args, kwargs = tuple(map(_plain, call.args)), {name: _plain(x) for name, x in call.kwargs.items()}
    with sync.report_errors(group):
        output = call.proceed(*args, **kwargs)
        sync.assert_in_sync(group, f"its own code in {type(call.target).__name__}", trees.tensors(output).values())
    return output


@contextmanager
def around_foreign_code(group: RankGroup, model: Module, found: ForeignCode) -> Iterator[None]:
    """Inside, hooks get whole tensors, and the ranks meet after foreign code, before a cache can send anything."""

    def then_meet(call: Call) -> object:
        output = call()
        sync.keep_in_step(group, "the end of a block")
        return output

    handlers: dict[Module, Handler] = dict.fromkeys(found.blocks, then_meet)
    handlers |= dict.fromkeys(found.hooked, functools.partial(_run_hooks, group))
    parts = handlers.keys() - {model}
    with hooks.scoped(HookOrder.USER_HOOKS, handlers), hooks.bypass_graphs(model, parts) if parts else nullcontext():
        yield


def _run_hooks(group: RankGroup, call: Call) -> object:
    """Gather a module's arguments and its output for its hooks. Between them, its `forward` still runs on shards.

    After each turn of hooks the ranks meet, to hear of an error, and to check that all have made the same changes.
    """
    if _in_hook.get():  # a hook is calling the module, perhaps on this rank alone
        return call()
    module, interceptor, writes = call.target, current.interceptor, group.writes
    given = [(x, full_tensor(x)) for x in trees.tensors(call.arguments).values() if isinstance(x, ShardedTensor)]
    splits = {x.shape: x.sharding for x, _ in given if x.sharding}
    args, kwargs = tuple(map(_plain, call.args)), {name: _plain(x) for name, x in call.kwargs.items()}
    seen, changed = _fingerprint((args, kwargs)), False

    def meet(values: object) -> None:
        nonlocal changed
        now = _fingerprint(values)
        changed |= now != seen
        what = f"hooks that change values to {now[1]}" if now != seen else "hooks that only watch"
        tensors = trees.tensors(values).values() if now != seen else ()
        sync.assert_in_sync(group, f"{what}, on {type(module).__name__}", tensors)

    def forward(*own_args: object, **own_kwargs: object) -> object:
        nonlocal seen, args, kwargs
        restore.close()
        args, kwargs = own_args, own_kwargs
        meet((args, kwargs))
        with sync.between_collectives(group), intercepted_by(interceptor), scope.setting(_in_hook, False):
            output = _on_shards(Call(module, args, kwargs, module.forward), splits, group)
            splits.update({x.shape: split for x in trees.tensors(output).values() if (split := split_of(x))})
            output = _plain(output)
        seen = _fingerprint((args, kwargs, output))
        return output

    eager = torch.compiler.set_stance("force_eager") if hooks.is_compiled(module) else nullcontext()
    with sync.report_errors(group), eager, intercepted_by(None), scope.setting(_in_hook, True), ExitStack() as restore:
        restore.enter_context(attention.set_on([module], "forward", forward))
        output = call.proceed(*args, **kwargs)
        meet((args, kwargs, output))
    for x, full in given if changed or group.writes != writes else ():  # it may have been changed in place
        x.copy_(full)
    if not splits:
        return output
    return trees.map_tensors(lambda _, x: sharded(x, splits[x.shape], group) if x.shape in splits else x, output)


def _plain(value: object) -> object:
    """`gathered`, but a list or a dict without shards stays the same object, as the code may write into it."""
    return gathered(value) if any(isinstance(x, ShardedTensor) for x in trees.tensors(value).values()) else value


def _fingerprint(values: object) -> tuple[int, str]:
    leaves = [leaf for _, leaf in trees.leaves(values)]
    settings = [x.shape if isinstance(x, Tensor) else x for x in leaves if isinstance(x, (Tensor, *SCALARS))]
    return checksum(x for x in leaves if isinstance(x, Tensor)), str(settings)
