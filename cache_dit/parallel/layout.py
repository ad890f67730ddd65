"""Arrange the ranks: fill in the sizes that were not given, and make each model's handler for them."""

import copy
import os

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit.logger import init_logger
from cache_dit.models import internals
from cache_dit.parallel import fsdp, inspection
from cache_dit.parallel.cfg.generation import CFGState
from cache_dit.parallel.cfg.group import CFGGroup
from cache_dit.parallel.cfg.model import CFGModel
from cache_dit.parallel.comm.group import RankGroup, pick_ulysses_size
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig
from cache_dit.parallel.context.model import ParallelModel

logger = init_logger(__name__)


def with_sizes(
    config: ParallelismConfig, model: Module, mesh: DeviceMesh | None, group: ProcessGroup | None
) -> ParallelismConfig:
    """A copy of `config` with `ulysses_size` and `ring_size` filled in, and the ranks of `tp_size` given to Ulysses.

    It holds no modules, since the handlers keep it.
    """
    ranks = [0] if group is None else dist.get_process_group_ranks(group)
    cfg, ulysses, ring = config.cfg_size or 1, config.ulysses_size, config.ring_size
    tp = config.tp_size or 1
    if ulysses is None and ring is None and tp == 1 and len(ranks) % cfg == 0:
        axes, sharing = _axes(mesh) if cfg == 1 else {}, ranks[: len(ranks) // cfg]
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", max(ranks) + 1))
        picked = pick_ulysses_size(sharing, per_node, inspection.heads(model))
        ulysses = axes.get("ulysses", 1 if "ring" in axes else picked)
        ring = len(sharing) // ulysses
    ulysses, ring = ulysses or 1, ring or 1
    if (needed := cfg * ulysses * ring * tp) != len(ranks):
        sizes = (
            "cfg_size=2 x " * (cfg > 1) + f"ulysses_size={ulysses} x ring_size={ring}" + f" x tp_size={tp}" * (tp > 1)
        )
        raise ValueError(
            f"{sizes} needs {needed} ranks, but there are {len(ranks)}; "
            f"start with `torchrun --nproc-per-node {needed}`, or pass the mesh or group of one replica"
        )
    sized = copy.copy(config)
    sized.ulysses_size, sized.ring_size, sized.tp_size = ulysses * tp, ring, None
    sized.shard_weights = config.shard_weights or tp > 1
    sized.extra_parallel_modules = [part for part in config.extra_parallel_modules or () if isinstance(part, str)]
    return sized


def _axes(mesh: DeviceMesh | None) -> dict[str, int]:
    named = zip(mesh.mesh_dim_names or (), mesh.shape, strict=False) if mesh is not None else ()
    return {name: size for name, size in named if name in ("ulysses", "ring")}


class RankLayout:
    """With no sizes given, a pipeline's guided calls use the halves of the ranks, and its other calls all of them."""

    def __init__(
        self, given: ParallelismConfig, model: Module, group: ProcessGroup, mesh: DeviceMesh | None, is_pipeline: bool
    ) -> None:
        self.config = self.half_config = with_sizes(given, model, mesh, group)
        self.mesh, self.guidance = mesh, None
        unsized = not (given.cfg_size or given.ulysses_size or given.ring_size or given.tp_size or _axes(mesh))
        ours = given.backend is not ParallelismBackend.NATIVE
        automatic = unsized and ours and is_pipeline and group.size() % 2 == 0
        if automatic:
            halved = copy.copy(given)
            halved.cfg_size = 2
            self.half_config = with_sizes(halved, model, None, group)
        if given.cfg_size == 2 and not ours:
            raise ValueError("cfg_size=2 needs our own backend; leave out backend='native'")
        self.group = RankGroup(group, self.config.ulysses_size or 1)
        if self.half_config.cfg_size == 2:
            gatherer = fsdp.gatherer_of(self.group)
            if self.config.shard_weights and gatherer.requests is None:
                gatherer.requests = RankGroup(self.group.subgroup(backend="gloo"))
            halves = CFGGroup(self.group, self.half_config.ulysses_size or 1, gatherer)
            self.guidance = CFGState(halves, automatic)

    def handler(self, model: Module) -> ParallelModel | CFGModel:
        """Raises ValueError if the model cannot run on these ranks."""
        if getattr(model, internals.PARALLEL_CONFIG, None) is not None:
            raise ValueError(
                f"{type(model).__name__} already has diffusers' own parallelism, which cannot be taken off"
            )
        if self.guidance is None:
            return ParallelModel(model, self.config, self.group, self.mesh)
        ranks = self.guidance.halves.half
        half = ParallelModel(model, self.half_config, ranks, None) if ranks.size > 1 else None
        whole = None
        if self.guidance.automatic:
            try:
                whole = ParallelModel(model, self.config, self.group, self.mesh)
            except ValueError as error:
                logger.warning("%s. So only its guidance branches run in parallel.", error)
        return CFGModel(self.config, self.guidance, whole, half)
