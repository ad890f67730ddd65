"""The handler of a parallel model: it checks that the ranks agree, then hands the call to a backend."""

import warnings

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import ranks, trees
from cache_dit.hooks import Call
from cache_dit.models import attention, blocks
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import refusing
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig
from cache_dit.parallel.context.native import NativeBackend
from cache_dit.parallel.monitor import AnyRank, ModelMonitor


class ParallelModel:
    """diffusers' backend would show foreign code a shard, so ours takes every call of a model that has any."""

    def __init__(
        self, model: Module, config: ParallelismConfig, group: RankGroup, device_mesh: DeviceMesh | None
    ) -> None:
        from cache_dit.parallel.context.blockwise import ShardedBlocks  # it registers an operator with torch

        self.config, self.group, self.monitor = config, group, ModelMonitor(_blocks_if_any)
        self.ours, self.native = ShardedBlocks(group), None
        with refusing(model), attention.using_backend(model, config.attention_backend):
            attention.check_installed(config.attention_backend or attention.SDPA)
            if config.backend is ParallelismBackend.NATIVE:
                self.native = NativeBackend(model, config, group, device_mesh)
            else:
                inspection.check_model(model)

    def __call__(self, call: Call) -> object:
        model, group = trees.unwrapped(call.target), self.group
        backend = attention.using_backend(model, self.config.attention_backend)
        with group.exclusive(), sync.report_errors(group), refusing(model), backend:
            structure, inputs = self.monitor.look(call), trees.tensors(call.arguments).values()
            if any(x.is_cuda and x.get_device() != torch.cuda.current_device() for x in inputs):  # only rank 0 logs
                warnings.warn("The inputs are not on this rank's own GPU; move the pipeline there.", stacklevel=1)
            what = f"{inspection.describe_call(model, call.arguments)}, {attention.backend_of(model)} attention"
            any_rank = self.monitor.agree(group, call, structure, what)
            group.has_foreign_code = AnyRank.FOREIGN in any_rank
            if AnyRank.CHANGED in any_rank:
                self.ours.reset()
                if self.native:
                    self.native.checked.clear()
            if self.native and group.has_foreign_code:
                self.ours.notes.warn_once("ignored_setting", "backend='native' is not used with your own code.")
            self.monitor.changed = True  # a call that fails leaves nothing verified
            with torch.no_grad(), sync.between_collectives(group), ranks.sharded_over(group.process_group):
                output = self.native(call) if self.native and not group.has_foreign_code else self.ours(call, structure)
            self.monitor.changed = False
            return output


def _blocks_if_any(model: Module) -> list[Module]:
    try:
        return blocks.find_blocks(model)
    except ValueError:  # the native backend can do without
        return []
