"""Shard a VAE's `decode` and `encode`: each rank computes part of the height of every feature map.

Only the `decoder` and `encoder` modules see shards, so tiling, slicing and chunking by frames work as usual.
"""

import functools
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch import nn
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, HookOrder, scope
from cache_dit.logger import Notes
from cache_dit.models import conventions, internals
from cache_dit.models.weights import parts, readable_weights
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.errors import refusing
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import Args, Kwargs, gathered
from cache_dit.parallel.structure import Structure, settings_of
from cache_dit.parallel.vae import feature_maps

_PARTS = {"decode": "decoder", "encode": "encoder"}  # each method, and the module that does its work
_PATIENCE = 10.0, 0.5  # seconds to wait for the other ranks: as a rule, and after they have failed to come
_alone: ContextVar[tuple[str, ...]] = ContextVar("cache_dit_vae_alone", default=())
_one_request: ContextVar[bool] = ContextVar("cache_dit_vae_one_request", default=False)


def check(vae: Module) -> None:
    if not can_shard(vae):
        raise ValueError(f"{type(vae).__name__} cannot be sharded: it has no `decoder` with 2D or 3D convolutions")


def can_shard(vae: Module, method: str = "decode") -> bool:
    part = getattr(vae, _PARTS[method], None)
    layers = part.modules() if isinstance(part, Module) and hasattr(vae, method) else ()
    return any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in layers)


def shard(vae: Module, group: RankGroup) -> None:
    unshard(vae)
    vae = trees.unwrapped(vae)
    for name in _PARTS:
        if can_shard(vae, name):
            vars(vae)[name] = _ShardedMethod(vae, name, group)


def unshard(vae: Module) -> None:
    vae = trees.unwrapped(vae)
    for name in _PARTS:
        method = _methods.pop((id(vae), name), None)
        if method is not None:
            method.group, shadowed = None, method.shadowed  # in case the caller has since wrapped it
            if vars(vae).get(name) is method:
                vars(vae).pop(name)
                vars(vae).update({name: shadowed} if shadowed else {})


def alone(*methods: str) -> AbstractContextManager[None]:
    """Inside the `with` block this rank runs these methods by itself, since the others may not call them."""
    return scope.setting(_alone, (*_alone.get(), *methods))


def one_request() -> AbstractContextManager[None]:
    """Inside the `with` block the ranks are known to serve one request, so their values differ by rounding only."""
    return scope.setting(_one_request, True)


class _ShardedMethod:
    """Shadows a method on one instance. A copy of the VAE gets the plain method."""

    def __init__(self, vae: Module, name: str, group: RankGroup) -> None:
        self.vae, self.name, self.shadowed = weakref.ref(vae), name, vars(vae).get(name)
        self.group: RankGroup | None = group
        self.notes, self.missed = Notes(), False
        _methods[id(vae), name] = self

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.shadowed or functools.partial(getattr(type(self.vae()), self.name), self.vae())

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (getattr(type(self.vae()), self.name), self.vae())

    def __call__(self, *args: object, **kwargs: object) -> object:
        return torch.compiler.disable(self._call)(*args, **kwargs)

    def _call(self, *args: object, **kwargs: object) -> object:
        vae, group, inputs = self.vae(), self.group, list(trees.tensors((args, kwargs)).values())
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        if vae is None or group is None or needs_gradients or self.name in _alone.get():
            return self.__wrapped__(*args, **kwargs)
        with group.exclusive():
            if not (agreed := self._agree(vae, group, args, kwargs)):
                return self.__wrapped__(*args, **kwargs)
            part = trees.unwrapped(getattr(vae, _PARTS[self.name]))
            with (
                refusing(vae),
                torch.no_grad(),
                torch.compiler.set_stance("force_eager"),  # a graph cannot hold shards
                sync.between_collectives(group),
                hooks.scoped(HookOrder.PARALLEL, {part: functools.partial(run_sharded, group)}),
                alone(*_PARTS),
            ):
                return gathered(self.__wrapped__(*agreed[0], **agreed[1]))

    def _agree(self, vae: Module, group: RankGroup, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The first rank's arguments, if every rank is making this call of the same VAE, up to rounding."""
        what = f"vae.{self.name}"
        self.missed = not _all_arrive(group, _PATIENCE[self.missed])
        if self.missed:
            self.notes.warn_once("vae_alone", f"Not every rank has called {what}, so each that has runs it by itself.")
            return None
        settings = sorted(item for item in vars(vae).items() if conventions.matches("vae_setting", item[0]))
        call = f"{what} of {inspection.describe_call(vae, {**dict(enumerate(args)), **kwargs})} with {settings}"
        call += str([*map(settings_of, trees.submodules(vae)[1:])])
        weights = [x for weight in readable_weights([vae]) for x in parts(weight)]  # few enough to read
        rounded = [torch.bfloat16] * _one_request.get()  # the denoiser's dtype, at worst
        reason = f"The ranks call {what} with different values or weights"
        try:
            if sync.assert_in_sync(group, call, exact=weights, flags=bool(Structure(vae, ()).hooked())):
                reason = f"A hook must see all of {what}"
            elif agreed := sync.first_ranks(group, (args, kwargs), *rounded):
                return agreed
        except ValueError:
            group.state.error_is_shared = False
        self.notes.warn_once("vae_alone", f"{reason}, so each rank runs it by itself.")
        return None


_methods: weakref.WeakValueDictionary[tuple[int, str], _ShardedMethod] = weakref.WeakValueDictionary()


def run_sharded(group: RankGroup, call: Call) -> object:
    """The first input is split and the first output gathered. The rest, such as caches of frames, stay as they are."""

    def first(change: Callable[[torch.Tensor], torch.Tensor], tree: object) -> object:
        chosen = next(iter(trees.tensors(tree)), None)
        return trees.map_tensors(lambda path, x: change(x) if path == chosen else x, tree)

    head = [feature_maps.by_height(x, group) if torch.is_tensor(x) else x for x in call.args[:1]]
    with feature_maps.Resharding(group):
        return first(gathered, call.proceed(*head, *call.args[1:], **call.kwargs))


def _all_arrive(group: RankGroup, patience: float) -> bool:
    """Wait for the other ranks through the group's store, where, unlike in a collective, a rank can give up.

    The first verdict written for a round holds for every rank in it.
    """
    store = internals.group_store(group.process_group)
    number = store.compare_set("cache_dit/vae", "", "0").decode()
    arrived, verdict = (f"cache_dit/vae/{number}/{name}" for name in ("arrived", "verdict"))
    last, deadline = store.add(arrived, 1) == group.size, time.monotonic() + patience
    while not last and not store.check([verdict]) and time.monotonic() < deadline:
        time.sleep(0.001)
    together = store.compare_set(verdict, "", "all" if last else "some") == b"all"
    store.compare_set("cache_dit/vae", number, str(int(number) + 1))
    if last:  # no rank can still be in the round before
        for name in ("arrived", "verdict"):
            store.delete_key(f"cache_dit/vae/{int(number) - 1}/{name}")
    return together
