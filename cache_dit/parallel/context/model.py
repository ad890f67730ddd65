"""The handler of a parallel model: it checks that the ranks agree, then hands the call to a backend."""

import warnings
from contextlib import suppress
from enum import IntFlag
from typing import Protocol

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import ranks, trees
from cache_dit.hooks import Call
from cache_dit.models import blocks
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import refusing
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig
from cache_dit.parallel.context.foreign import ForeignCode, around_hooks
from cache_dit.parallel.context.native import NativeBackend
from cache_dit.parallel.structure import Structure


class Backend(Protocol):
    def reset(self) -> None:
        """Forget what has been verified."""

    def __call__(self, call: Call, structure: Structure, found: ForeignCode) -> object: ...


class _AnyRank(IntFlag):
    """What all ranks act on if it is true of one."""

    CHANGED = 1  # its blocks are not as they were
    FOREIGN = 2  # it has a hook or a block of the user's


class ParallelModel:
    """It holds a model's submodules but not the model, which holds it."""

    def __init__(
        self, model: Module, config: ParallelismConfig, group: RankGroup, device_mesh: DeviceMesh | None
    ) -> None:
        self.config, self.group = config, group
        self.structure: Structure | None = None
        self.changed = self.on_disk = False
        self.backend: Backend
        with refusing(model), inspection.attention_backend(model, config.attention_backend):
            inspection.check_backend(config.attention_backend)
            if config.backend is ParallelismBackend.NATIVE:
                self.backend = NativeBackend(model, config, group, device_mesh)
            else:
                from cache_dit.parallel.context.blockwise import ShardedBlocks  # it registers an operator with torch

                self.backend = ShardedBlocks(model, config, group)

    def __call__(self, call: Call) -> object:
        model, group = trees.unwrapped(call.target), self.group
        with group.exclusive(), sync.report_errors(group), refusing(model):
            _check_inputs(call)
            with torch.no_grad(), inspection.attention_backend(model, self.config.attention_backend):
                structure = self._structure(model)
                found = self._synchronize(call, structure)
                self.changed = True  # a call that fails leaves nothing verified
                with sync.between_collectives(group), ranks.sharded_over(group.process_group):  # noqa: SIM117
                    with around_hooks(group, model, found.hooked, not isinstance(self.backend, NativeBackend)):
                        output = self.backend(call, structure, found)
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

    def _synchronize(self, call: Call, structure: Structure) -> ForeignCode:
        """Check that all ranks make the same call of the same model, and tell each other of foreign code."""
        model, hooked = trees.unwrapped(call.target), structure.hooked()
        what = f"{inspection.describe_call(model, call.arguments)}, {inspection.first_backend(model)} attention"
        flags = _AnyRank.CHANGED * self.changed | _AnyRank.FOREIGN * bool(hooked or structure.foreign)
        tensors = trees.tensors(call.arguments).values()
        lora = () if self.on_disk else inspection.readable_weights(structure.lora_samples)
        any_rank = _AnyRank(sync.assert_in_sync(self.group, what + structure.adapters(), tensors, lora, flags))
        if _AnyRank.CHANGED in any_rank:
            sync.assert_in_sync(self.group, inspection.outline([model]), weights=inspection.readable_weights([model]))
            self.backend.reset()
        if _AnyRank.FOREIGN in any_rank:
            return ForeignCode.of_all_ranks(self.group, model, structure, hooked)
        return ForeignCode()


def _check_inputs(call: Call) -> None:
    tensors = trees.tensors(call.arguments).values()
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise ValueError("context parallelism carries no gradients, but an input needs one; use torch.no_grad()")
    if any(x.is_cuda and x.get_device() != torch.cuda.current_device() for x in tensors):  # only rank 0 logs
        warnings.warn("The inputs are not on this rank's own GPU; move the pipeline there.", stacklevel=1)
