"""The handler of a parallel model: it checks that the ranks agree, then hands the call to a backend."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from enum import IntFlag
from typing import Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import hooks, ranks, trees
from cache_dit.hooks import Call, HookOrder
from cache_dit.logger import Notes
from cache_dit.models import blocks, internals
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig
from cache_dit.parallel.context.native import NativeBackend
from cache_dit.parallel.context.user_hooks import UserHooks
from cache_dit.parallel.user_code import Structure


class Backend(Protocol):
    def reset(self) -> None:
        """Forget what has been verified."""

    def __call__(self, call: Call, structure: Structure, hooked_outside: bool) -> tuple[object, Unshardable | None]: ...


class _AnyRank(IntFlag):
    """What all ranks act on if it is true of one."""

    CHANGED = 1  # its blocks are not as they were
    USER_CODE = 2  # so a call ends with one more check
    HOOKED_OUTSIDE = 4  # its blocks


class ParallelModel:
    """It holds a model's submodules but not the model, which holds it."""

    def __init__(
        self, model: Module, config: ParallelismConfig, group: RankGroup, device_mesh: DeviceMesh | None
    ) -> None:
        self.config, self.group, self.notes = config, group, Notes()
        self.structure: Structure | None = None
        self.changed = self.on_disk = False
        self.backend: Backend
        with _refusing(model), inspection.attention_backend(model, config.attention_backend):
            inspection.check_backend(config.attention_backend)
            if getattr(model, internals.PARALLEL_CONFIG, None) is not None:
                raise Unshardable("already has diffusers' own parallelism, which cannot be taken off")
            if config.backend is ParallelismBackend.NATIVE:
                self.backend = NativeBackend(model, config, group, device_mesh)
            else:
                from cache_dit.parallel.context.blockwise import ShardedBlocks  # it registers an operator with torch

                self.backend = ShardedBlocks(model, config, group)

    def __call__(self, call: Call) -> object:
        model, group = trees.unwrapped(call.target), self.group
        with group.exclusive(), sync.report_errors(group), _refusing(model):
            _check_inputs(call)
            with torch.no_grad(), inspection.attention_backend(model, self.config.attention_backend):
                structure = self._structure(model)
                user_hooks = UserHooks(structure)
                any_rank = self._synchronize(call, structure, user_hooks)
                self.changed = True  # a call that fails leaves nothing verified
                with sync.between_collectives(group), ranks.sharded_over(group.process_group):  # noqa: SIM117
                    with user_hooks.followed(), self._uncompiled(model, user_hooks.blocks):
                        output, refusal = self.backend(call, structure, _AnyRank.HOOKED_OUTSIDE in any_rank)
            if error := user_hooks.error or refusal:
                raise error
            if _AnyRank.USER_CODE in any_rank:
                sync.assert_in_sync(group, f"hooks that change values by {user_hooks.edits}", user_hooks.constants)
            self.changed = False
            return output

    def _structure(self, model: Module) -> Structure:
        if self.structure is None or not self.structure.is_current():
            members: list[Module] = []
            with suppress(ValueError):  # the native backend can do without
                members = blocks.find_blocks(model)
            before, self.structure = self.structure, Structure(model, members)
            self.changed |= before is None or before.kinds != self.structure.kinds
            self.on_disk = inspection.offloads_to_disk(model)
        return self.structure

    def _synchronize(self, call: Call, structure: Structure, user_hooks: UserHooks) -> _AnyRank:
        model = trees.unwrapped(call.target)
        what = f"{inspection.describe_call(model, call.arguments)}, {inspection.first_backend(model)} attention"
        flags = (
            _AnyRank.CHANGED * self.changed
            | _AnyRank.USER_CODE * bool(structure.custom or user_hooks.found)
            | _AnyRank.HOOKED_OUTSIDE * user_hooks.outside_blocks
        )
        tensors = trees.tensors(call.arguments).values()
        lora = () if self.on_disk else inspection.readable_weights(structure.lora_samples)
        any_rank = _AnyRank(sync.assert_in_sync(self.group, what + structure.adapters(), tensors, lora, flags))
        if _AnyRank.CHANGED in any_rank:
            sync.assert_in_sync(self.group, inspection.outline([model]), weights=inspection.readable_weights([model]))
            self.backend.reset()
        return any_rank

    def _uncompiled(self, model: Module, hooked: set[Module]) -> AbstractContextManager[object]:
        """A graph would hide what a hook does. A handler on a part of a block makes the block bypass its graph."""
        stack = ExitStack()
        if hooked:
            if any(map(hooks.is_compiled, hooked)):
                self.notes.warn_once("Blocks that have forward hooks run uncompiled, so that those can be checked.")
            parts = {part for block in hooked for part in list(trees.unwrapped(block).children())[:1]}
            stack.enter_context(hooks.bypass_graphs(model, parts))
            stack.enter_context(hooks.scoped(HookOrder.PARALLEL, dict.fromkeys(parts, Call.__call__)))
        return stack


def _check_inputs(call: Call) -> None:
    tensors = trees.tensors(call.arguments).values()
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ValueError("context parallelism carries no gradients, but an input needs one; use torch.no_grad()")
    if any(x.is_cuda and x.get_device() != torch.cuda.current_device() for x in tensors):  # only rank 0 logs
        warnings.warn("The inputs are not on this rank's own GPU; move the pipeline there.", stacklevel=1)


@contextmanager
def _refusing(model: Module) -> Iterator[None]:
    try:
        yield
    except Unshardable as reason:
        raise ValueError(f"{type(model).__name__} cannot be sharded: it {reason}") from reason.__cause__
