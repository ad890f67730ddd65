"""Shard a model's weights over the ranks with torch's FSDP2, and gather each block's only while it runs.

Our own hook gathers them, not FSDP's. It sits inside the caches, so what they skip gathers nothing, and outside a
compiled block's graph.
"""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, HookOrder
from cache_dit.models import internals
from cache_dit.parallel import inspection
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.group import RankGroup

_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # sharded one by one, outside the blocks


class Gatherer:
    """Gathers weights for one group of ranks.

    All ranks must take part in every gather, but under guidance parallelism the halves run `apart`: they may skip
    other blocks, or one may have nothing to do. Each rank then says which unit it needs, and gathers the others' too.
    """

    def __init__(self) -> None:
        self.units: weakref.WeakValueDictionary[int, _Unit] = weakref.WeakValueDictionary()
        self.count, self.apart = 0, False
        self.requests: RankGroup | None = None  # on gloo, so that asking does not wait for the GPU

    def gather(self, unit: "_Unit") -> None:
        if self.apart and self.requests:
            self._ask(unit.index)
        else:
            unit.gather()

    def rejoin(self) -> None:
        """Gather for the other ranks until all of them have finished."""
        apart, self.apart = self.apart, False
        while apart and self.requests and self._ask(-1):
            pass

    def _ask(self, mine: int) -> bool:
        """Returns whether any rank needed a unit."""
        assert self.requests is not None
        wanted = sorted(set(self.requests.all_gather(torch.tensor([mine])).flatten().tolist()) - {-1})
        for index in wanted:
            self.units[index].gather()
            if index != mine:
                self.units[index].free()
        return bool(wanted)


_gatherers: weakref.WeakKeyDictionary[ProcessGroup, Gatherer] = weakref.WeakKeyDictionary()


def gatherer_of(group: RankGroup) -> Gatherer:
    return _gatherers.setdefault(group.process_group, Gatherer())


class _Unit:
    """The handler of a block, a layer, or layers with tied weights, which are gathered together."""

    def __init__(self, modules: list[Module], mesh: DeviceMesh, gatherer: Gatherer, called_in_parts: bool) -> None:
        from torch.distributed.fsdp import fully_shard

        parts = [part for module in modules for part in module.modules()]
        before = [(set(vars(part)), set(part._forward_pre_hooks), set(part._forward_hooks)) for part in parts]
        self.trainable = {(id(part), name) for part in parts for name, w in _own(part) if w.requires_grad}
        self.home = next(modules[0].parameters()).device
        for module in modules:
            module.requires_grad_(False)  # FSDP takes mixed dtypes only in frozen weights
        fully_shard(modules if modules[1:] else modules[0], mesh=mesh, reshard_after_forward=True)
        self.added = {name for part, old in zip(parts, before, strict=True) for name in vars(part).keys() - old[0]}
        for part, (_, *old_hooks) in zip(parts, before, strict=True):
            for table, old in zip((part._forward_pre_hooks, part._forward_hooks), old_hooks, strict=True):
                for key in table.keys() - old:
                    del table[key]
                    part._forward_pre_hooks_with_kwargs.pop(key, None)
        for module in modules:
            cls: type = type(module)
            module.__class__ = _named_as_before(cls)
            hooks.attach(module, HookOrder.WEIGHTS, self)
        self.modules, self.gatherer, self.index = modules, gatherer, gatherer.count
        gatherer.units[self.index], gatherer.count, self.depth = self, self.index + 1, 0
        self.parts = [part for part in parts if called_in_parts and part not in modules]
        self.shards = {(part, name): _identity(w) for part in parts for name, w in _own(part)}
        self._hook_parts(True)

    def __call__(self, call: Call) -> object:
        if not self.depth:
            self.gatherer.gather(self)
            self._hook_parts(False)  # so that the block can be one compiled graph
        self.depth += 1
        try:
            return call()
        finally:
            self.depth -= 1
            self.free()
            self._hook_parts(not self.depth)

    def _hook_parts(self, on: bool) -> None:
        for part in self.parts:
            if on:
                hooks.attach(part, HookOrder.WEIGHTS, self)
            else:
                hooks.detach(part, HookOrder.WEIGHTS)

    def gather(self) -> None:
        with torch.inference_mode(False), torch.no_grad():  # FSDP reuses these tensors in later calls
            self._first().unshard()

    def free(self) -> None:
        if not self.depth:
            self._first().reshard()

    def _first(self) -> Any:
        return self.modules[0]

    def check_weights(self) -> None:
        """FSDP would go on gathering the old values of a weight that has been assigned to, or whose `data` has."""
        for (part, name), (outer, local) in self.shards.items():
            weight = part._parameters.get(name)
            now = _identity(weight) if hasattr(weight, "_local_tensor") else None
            if now is None or (now[0]() is not outer() and now[1]() is local()):
                raise ValueError(
                    f"the {name} of a {type(part).__name__} was replaced while it was sharded, which has no effect; "
                    "call disable_parallelism, make the change again, and then enable it"
                )
            self.shards[part, name] = now

    def restore(self) -> None:
        """Put the whole weights back where they were, and take FSDP off, which has no way of its own to do that."""
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.tensor import DTensor

        self._hook_parts(False)
        whole: dict[torch.Tensor, nn.Parameter] = {}
        for part in (part for module in self.modules for part in module.modules()):
            for name, weight in _own(part):
                if isinstance(weight, DTensor):
                    if weight not in whole:
                        values = weight.full_tensor().to(self.home).clone()
                        whole[weight] = nn.Parameter(values, (id(part), name) in self.trainable)
                    setattr(part, name, whole[weight])
            for name in self.added:
                vars(part).pop(name, None)
        for module in self.modules:
            hooks.detach(module, HookOrder.WEIGHTS)
            module.__class__ = type(module).__bases__[1]
            _module_state_mapping.pop(module, None)


class ShardedWeights:
    """A model's handler. It keeps a compiled graph around the units from hiding their calls."""

    def __init__(self, units: list[_Unit], group: RankGroup, home: torch.device, checks_ranks: bool) -> None:
        self.units, self.group, self.home, self.checks_ranks = units, group, home, checks_ranks

    def __call__(self, call: Call) -> object:
        model, group = call.target, self.group
        handlers = {module: unit for unit in self.units for module in unit.modules}
        blocks = [module for module in handlers if not isinstance(module, _LAYERS)]
        with group.exclusive(), sync.report_errors(group) if self.checks_ranks else nullcontext():
            for unit in self.units:
                unit.check_weights()
            if self.checks_ranks:  # ranks may encode other prompts, but must do it together
                sync.assert_in_sync(group, f"calls its {type(model).__name__}")
            with (
                torch.no_grad(),
                sync.between_collectives(group) if self.checks_ranks else nullcontext(),
                hooks.bypass_graphs(model, handlers),
                hooks.scoped(HookOrder.WEIGHTS, handlers),
                hooks.compile_separately(blocks),
            ):
                return call()


def check(model: Module) -> None:
    """Raises ValueError if the weights cannot be sharded."""
    if is_sharded(model):
        return
    reason = None
    if inspection.offload_groups(model) or internals.has_accelerate_hooks(model):
        reason = "it is offloaded or spread by a device_map; use one or the other"
    elif any("layerwise_casting" in internals.diffusers_hooks(part) for part in model.modules()):
        reason = "layerwise casting would keep a whole copy of each weight; use one or the other"
    elif odd := [w for w in model.parameters() if type(w) is not nn.Parameter or type(w.data) is not torch.Tensor]:
        reason = f"it has weights of type {type(odd[0]).__name__}, which are quantised or already sharded"
    elif any(w.is_meta for w in model.parameters()):
        reason = "its weights are on the meta device; load it into host memory"
    elif not _find_units(model):
        reason = "it has no blocks or layers"
    elif not hasattr(torch.cpu.Stream, "record_event") and not torch.accelerator.is_available():
        reason = f"FSDP2 needs a GPU in torch {torch.__version__}"
    elif torch.__version__ < "2.8" and any(len({w.dtype for w in u[0].parameters()}) > 1 for u in _find_units(model)):
        reason = "a block has weights of several dtypes, which FSDP2 takes from torch 2.8 on"
    if reason:
        raise ValueError(f"shard_weights cannot shard {type(model).__name__}: {reason}")


def shard(model: Module, group: RankGroup, checks_ranks: bool) -> None:
    """Move the model to this rank's device one unit at a time, and keep only this rank's share of each.

    With `checks_ranks`, each call first checks that all ranks make it. A denoiser's own handler does that.
    """
    unshard(model)
    home = next(model.parameters()).device
    device = home if group.device.type == "cpu" else group.device  # gloo also serves GPUs
    mesh = DeviceMesh.from_group(group.process_group, device.type)
    with group.exclusive(), torch.inference_mode(False):
        lists = (part for part in model.modules() if isinstance(part, nn.ModuleList))
        # Models call parts of their first block by themselves, and unloading a LoRA leaves only its base layer.
        later = {trees.unwrapped(block) for part in lists for block in list(part.children())[1:]}
        units = [_Unit(modules, mesh, gatherer_of(group), modules[0] not in later) for modules in _find_units(model)]
        model.to(device)
    hooks.attach(model, HookOrder.WEIGHTS, ShardedWeights(units, group, home, checks_ranks))


def unshard(model: Module) -> None:
    """Every rank calls it, and gets the whole model back on the device that it came from."""
    handler = hooks.attached(model, HookOrder.WEIGHTS)
    if isinstance(handler, ShardedWeights):
        with handler.group.exclusive(), torch.inference_mode(False), torch.no_grad():
            for unit in handler.units:
                unit.restore()
            model.to(handler.home)
        hooks.detach(model, HookOrder.WEIGHTS)


def is_sharded(model: Module) -> bool:
    return isinstance(hooks.attached(model, HookOrder.WEIGHTS), ShardedWeights)


def _find_units(model: Module) -> list[list[Module]]:
    """Modules that have the very same weights form one unit. Those that share only some of them stay whole."""
    units: dict[tuple[int, ...], list[Module]] = {}
    for module in dict.fromkeys(_blocks_and_layers(model)):
        weights = list(module.parameters())
        if weights and all(weight.ndim for weight in weights):  # FSDP cannot shard a scalar
            units.setdefault(tuple(map(id, weights)), []).append(module)
    inside = {part for modules in units.values() for module in modules for part in module.modules()}
    outside: Iterable[int] = (id(w) for part in model.modules() if part not in inside for _, w in _own(part))
    owners = Counter([*outside, *(weight for weights in units for weight in weights)])
    return [modules for weights, modules in units.items() if all(owners[weight] == 1 for weight in weights)]


def _blocks_and_layers(module: Module) -> Iterator[Module]:
    for child in map(trees.unwrapped, module.children()):
        is_block = isinstance(module, nn.ModuleList) and type(child).forward is not Module.forward
        if is_block or isinstance(child, _LAYERS) or _reads_weights(child):
            yield child
        else:
            yield from _blocks_and_layers(child)


def _reads_weights(module: Module) -> bool:
    """Whether a module with no blocks in it may use its layers' weights without calling those layers."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    layers = any(isinstance(child, _LAYERS) for child in module.children())
    flat = not any(isinstance(part, nn.ModuleList) for part in module.modules())
    return layers and flat and code is not None and "weight" in code.co_names


def _identity(weight: Any) -> tuple[weakref.ref[object], weakref.ref[object]]:
    """A DTensor's storage, and its shard. `to` replaces the shard, and assigning to `data` only the storage."""
    return weakref.ref(weight.untyped_storage()), weakref.ref(weight._local_tensor)


def _own(module: Module) -> list[tuple[str, nn.Parameter]]:
    return list(module.named_parameters(recurse=False))


@functools.cache
def _named_as_before(cls: Any) -> type:
    """FSDP renames a module's class, but diffusers finds blocks by their class's name."""
    original = cls.__bases__[1]

    def apply(self: Module, function: Callable[..., object], recurse: bool = True) -> object:
        """`to` and its like come here. They would hide that a weight's `data` had been assigned to."""
        if isinstance(unit := hooks.attached(self, HookOrder.WEIGHTS), _Unit) and not unit.depth:
            unit.check_weights()
        return cls._apply(self, function, recurse)

    members = {"__module__": original.__module__, "__deepcopy__": vars(cls)["__deepcopy__"], "_apply": apply}
    return type(original.__name__, cls.__bases__, members)
