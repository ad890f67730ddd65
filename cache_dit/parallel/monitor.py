"""Before each call of a model: notice what has changed in it, and check that every rank is about to do the same."""

from collections.abc import Callable, Iterable
from enum import IntFlag

import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.models.weights import offloads_to_disk, readable_weights
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.structure import Structure


class AnyRank(IntFlag):
    """What all ranks act on if it is true of one."""

    CHANGED = 1  # its blocks or weights are not as they were
    FOREIGN = 2  # it has a hook or other code of the user's


class ModelMonitor:
    """It holds a model's submodules but not the model, which holds it."""

    def __init__(self, find_blocks: Callable[[Module], Iterable[Module]]) -> None:
        self.find_blocks = find_blocks
        self.structure: Structure | None = None
        self.changed = self.on_disk = False
        self.writes = 0

    def look(self, call: Call) -> Structure:
        """This rank's model as it is now. Nothing is sent."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in trees.tensors(call.arguments).values()):
            raise ValueError("parallelism carries no gradients, but an input needs one; use torch.no_grad()")
        if self.structure is None or not self.structure.is_current():
            model = trees.unwrapped(call.target)
            before, self.structure = self.structure, Structure(model, self.find_blocks(model))
            self.changed |= before is None or before.kinds != self.structure.kinds
            self.on_disk = offloads_to_disk(model)
        return self.structure

    def agree(self, group: RankGroup, call: Call, structure: Structure, what: str) -> AnyRank:
        """Raise on every rank unless all have the same inputs, adapters and weights, and are doing `what`."""
        model, inputs = trees.unwrapped(call.target), trees.tensors(call.arguments).values()
        before, self.writes = self.writes, structure.writes()
        self.changed |= before != self.writes
        flags = AnyRank.CHANGED * self.changed | AnyRank.FOREIGN * structure.has_foreign_code(model)
        lora = () if self.on_disk else readable_weights(structure.lora_samples)
        any_rank = AnyRank(sync.assert_in_sync(group, what + structure.adapters(), inputs, lora, flags))
        if AnyRank.CHANGED in any_rank:
            sync.assert_in_sync(group, inspection.outline([model]), weights=readable_weights([model]))
        self.changed = False
        return any_rank
