"""Choose the components that are sharded besides the denoisers' calls: VAEs, and models with sharded weights."""

import weakref
from dataclasses import dataclass, field

from torch.nn import Module

from cache_dit import trees
from cache_dit.models import pipelines
from cache_dit.models.protocols import Target
from cache_dit.parallel import fsdp
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.config import ParallelismConfig
from cache_dit.parallel.vae import model as vae

# What was changed along with each denoiser. A bare model has no pipeline in which to find it again.
_changed: weakref.WeakKeyDictionary[Module, list[weakref.ref[Module]]] = weakref.WeakKeyDictionary()


@dataclass
class Components:
    vaes: list[Module] = field(default_factory=list)
    encoders: list[Module] = field(default_factory=list)  # to shard
    denoisers: list[Module] = field(default_factory=list)  # to shard
    notices: list[str] = field(default_factory=list)

    def modules(self) -> list[Module]:
        return [*dict.fromkeys([*self.vaes, *self.encoders, *self.denoisers])]

    def check(self) -> None:
        for part in self.modules():
            (vae if part in self.vaes else fsdp).check(part)

    def apply(self, target: Target, group: RankGroup) -> None:
        for part in self.modules():
            if part in self.vaes:
                vae.shard(part, group)
            else:
                fsdp.shard(part, group, checks_ranks=part in self.encoders)
        if self.denoisers and group.device.type != "cpu" and pipelines.is_pipeline(target):
            for part in pipelines.components(target).values():
                part.to(group.device)
        for model in pipelines.models_of(target):
            _changed[model] = [*map(weakref.ref, self.modules())]


def choose(target: Target, config: ParallelismConfig) -> Components:
    """From `vae`, `shard_weights` and `tp_size`, and from cache-dit's `extra_parallel_modules`."""
    held = pipelines.components(target) if pipelines.is_pipeline(target) else {}
    chosen, models = Components(), pipelines.models_of(target)

    def of_kind(kind: str) -> list[Module]:
        found = pipelines.of_kind(target, kind)
        return found if kind != "vae" else [part for part in found if vae.can_shard(part)] or found  # not one for audio

    if config.shard_weights or config.tp_enabled():
        chosen.denoisers += models
    if config.shard_weights:
        chosen.encoders += of_kind("text_encoder")
    if config.vae:
        if not of_kind("vae"):
            raise ValueError(
                f"vae=True needs a pipeline with a VAE, and {type(target).__name__} has none; "
                "with a bare transformer, pass ParallelismConfig(extra_parallel_modules=[vae], ...)"
            )
        chosen.vaes += of_kind("vae")
    extras = config.extra_parallel_modules or []
    for extra in extras if isinstance(extras, list | tuple) else [extras]:
        name = extra.strip().lower() if isinstance(extra, str) else None
        if isinstance(extra, Module):
            parts = [trees.unwrapped(extra)]
        elif name in ("vae", "text_encoder", "controlnet"):
            parts = of_kind(name)
            if not parts:
                chosen.notices.append(f"extra_parallel_modules names a {name}, but {type(target).__name__} has none.")
        elif name in held:
            parts = [trees.unwrapped(held[name])]
        elif extra is None:  # a component that was not loaded
            parts = []
        else:
            raise ValueError(
                f"extra_parallel_modules has {extra!r:.80}; give modules, 'text_encoder', 'vae' or a component's name"
            )
        for part in parts:
            if "controlnet" in type(part).__name__.lower():
                chosen.notices.append(f"{type(part).__name__} is not sharded: it runs whole on each rank.")
            elif part not in models:
                (chosen.vaes if hasattr(part, "decode") else chosen.encoders).append(part)
    return chosen


def restore(target: Target) -> None:
    changed = [ref() for model in pipelines.models_of(target) for ref in _changed.pop(model, [])]
    held = pipelines.components(target).values() if pipelines.is_pipeline(target) else [target]
    for part in (*changed, *held):
        if isinstance(part, Module):
            vae.unshard(part)
            fsdp.unshard(trees.unwrapped(part))
