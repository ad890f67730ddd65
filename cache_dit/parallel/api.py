"""Switch parallelism on and off."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import HookOrder
from cache_dit.logger import init_logger
from cache_dit.models import attention, blocks, pipelines
from cache_dit.models.protocols import Target
from cache_dit.models.weights import readable_weights
from cache_dit.parallel import components, inspection
from cache_dit.parallel.cfg.model import CFGModel
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import Unshardable, refusing
from cache_dit.parallel.comm.group import RankGroup, find_group, select_device
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig, check_sizes
from cache_dit.parallel.context.attention.kernels import check_ring
from cache_dit.parallel.context.model import ParallelModel
from cache_dit.parallel.layout import RankLayout, with_sizes
from cache_dit.parallel.pipeline import ParallelPipeline

logger = init_logger(__name__)
_Target = TypeVar("_Target", bound=Target)
_Settings = tuple[ParallelismConfig, DeviceMesh | None, ProcessGroup | None]
_settings: weakref.WeakKeyDictionary[Module, _Settings] = weakref.WeakKeyDictionary()  # with which each was enabled


def enable_parallelism(
    pipe: _Target,
    ulysses_size: int | None = None,
    ring_size: int | None = None,
    *,
    cfg_size: int | None = None,
    vae: bool = False,
    shard_weights: bool = False,
    backend: ParallelismBackend | str = "auto",
    mesh: DeviceMesh | None = None,
    group: ProcessGroup | None = None,
    cp_plan: Mapping[str, object] | None = None,
) -> _Target:
    """Run a pipeline, or a bare transformer, on several ranks at once. Every rank calls it; returns `pipe`.

    `cfg_size=2` gives each half of the ranks one guidance branch, and `ulysses_size` and `ring_size` shard the tokens.
    Their product must be the number of ranks: all of them, or those of a `DeviceMesh` or process `group`. With no
    sizes, they are picked for each call. `backend="native"` hands the tokens to diffusers, with `cp_plan` if given.

    `vae` also shards decoding and encoding. `shard_weights` keeps only this rank's shard of the denoisers' and text
    encoders' weights; the pipeline can be in host memory, and is moved to the GPU.
    Enabling again replaces the settings.
    """
    check_sizes(ulysses_size=ulysses_size, ring_size=ring_size)
    config = ParallelismConfig(  # checks all but the sizes
        backend, ulysses_size=2, cp_plan=cp_plan, cfg_size=cfg_size, vae=vae, shard_weights=shard_weights
    )
    config.ulysses_size, config.ring_size = ulysses_size, ring_size
    prepare(pipe, config, mesh, group)()
    return pipe


def prepare(
    target: Target,
    config: ParallelismConfig,
    mesh: DeviceMesh | None = None,
    group: ProcessGroup | None = None,
    *,
    attention_backend: str | None = None,
) -> Callable[[], None]:
    """Refuse what must be refused, and leave the target as it is. Returns the function that makes the changes.

    `attention_backend` is one that the models are about to be given. It is only checked.
    """
    if not isinstance(config, ParallelismConfig):
        raise TypeError(f"parallelism_config must be a ParallelismConfig; got {config!r:.80}")
    config._refuse_unsupported()
    models = pipelines.models_of(target)
    parts = components.choose(target, config)
    group = find_group(mesh, group)
    if group is None or group.size() == 1:
        with_sizes(config, models[0], mesh, group)  # refuses sizes that need more ranks
        logger.warning("There is one rank, so nothing runs in parallel. Start several with torchrun.")
        return functools.partial(disable_parallelism, target)
    select_device(group, models)
    with sync.report_errors(ranks := RankGroup(group)):  # so that no rank fails alone and leaves the rest waiting
        parts.check()
        settings = f"{config.strify() or 'no sizes'}, {config.cfg_size}, {config.backend}, {config.attention_backend}"
        used = [*dict.fromkeys([*models, *parts.modules()])]
        sync.assert_in_sync(ranks, f"{settings} for {inspection.outline(used)}", (), readable_weights(used))
    layout = RankLayout(config, models[0], group, mesh, pipelines.is_pipeline(target))
    handlers = {}
    for model in models:
        with attention.using_backend(model, attention_backend):
            handlers[model] = layout.handler(model)
            if attention_backend or config.attention_backend or config.ring_size:  # else the first call tells
                name = config.attention_backend or attention.backend_of(model)
                check_attention_backend(model, name, layout.config)

    def apply() -> None:
        for notice in config._ignored() + parts.notices:
            logger.warning(notice)
        components.restore(target)
        parts.apply(target, layout.group)
        for model, handler in handlers.items():
            hooks.attach(model, HookOrder.PARALLEL, handler)
            _settings[model] = copy.copy(config), mesh, group if mesh is None else None
        if pipelines.is_pipeline(target):
            hooks.attach(target, HookOrder.PARALLEL, ParallelPipeline(models, layout))
        else:  # we will not see its pipeline's calls begin
            layout.group.broadcast_rng_state()

    return apply


def disable_parallelism(pipe: Target) -> None:
    """Restore the one-process behaviour, bit for bit. Harmless if it is off; a cache and the process group stay.

    After `shard_weights` every rank must call it. The weights then return, whole, to the device that they came from.
    """
    components.restore(pipe)
    for model in pipelines.models_of(pipe):
        hooks.detach(model, HookOrder.PARALLEL)
        _settings.pop(model, None)
    if pipelines.is_pipeline(pipe):
        hooks.detach(pipe, HookOrder.PARALLEL)


@contextmanager
def temporarily(target: Target, config: ParallelismConfig) -> Iterator[None]:
    """Inside, the target runs under `config`, on the ranks that it has, if any. Afterwards it is as it was."""
    before = next(filter(None, map(_settings.get, pipelines.models_of(target))), None)
    prepare(target, config, group=group_of(target))()
    try:
        yield
    finally:
        if before:
            prepare(target, *before)()
        else:
            disable_parallelism(target)


def group_of(target: Target) -> ProcessGroup | None:
    """The ranks that share the calls of a pipeline or a model, or None if it runs alone."""
    handlers = (hooks.attached(model, HookOrder.PARALLEL) for model in pipelines.models_of(target))
    return next((each.group.process_group for each in handlers if isinstance(each, ParallelModel | CFGModel)), None)


def config_of(model: Module) -> ParallelismConfig | None:
    """The settings that a model runs under, with the sizes filled in. A `cfg_size` of None is chosen for each call."""
    handler = hooks.attached(trees.unwrapped(model), HookOrder.PARALLEL)
    return handler.config if isinstance(handler, ParallelModel | CFGModel) else None


def check_attention_backend(model: Module, name: str, config: ParallelismConfig | None = None) -> None:
    """Raise ValueError if the model runs, or by `config` will run, under a ring that cannot use this backend."""
    config = config or config_of(model)
    if config and (config.ring_size or 1) > 1 and config.backend is not ParallelismBackend.NATIVE:
        with refusing(model):
            check_ring(name)


def shardable(model: Module) -> str:
    """One line on whether a model can be sharded, from its structure alone."""
    try:
        inspection.check_model(model)
    except Unshardable as reason:
        return f"no: it {reason}"
    heads = inspection.heads(model)
    counts = f"{len(blocks.find_blocks(model))} blocks" + f", {heads} heads" * bool(heads)
    return f"likely ({counts}); each kind of block is checked at the first call"
