"""Fully sharded weights: each rank keeps some rows of each, as a DTensor, and a block's are whole only while it runs.

Our hook gathers them. It sits inside the caches, so what they skip is not gathered, and outside a block's graph.
"""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, Handler, HookOrder
from cache_dit.models import internals
from cache_dit.models.weights import is_shard, map_parts, offload_groups, parts
from cache_dit.parallel.comm import sync
from cache_dit.parallel.comm.group import RankGroup

_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)  # all that is sharded outside the blocks
_UNSAVED = "each rank holds only a part of these weights; to save or copy them, call disable_parallelism on every rank"
_Slot = tuple[dict[str, Any], str, Tensor]  # a module's table of weights, a name in it, and its weight
_Fetch = Callable[[], list[_Slot]]  # waits for a module's whole weights
_gatherers: "weakref.WeakKeyDictionary[dist.ProcessGroup, Gatherer]" = weakref.WeakKeyDictionary()
_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # of the sharded weights that we know


def check(model: Module) -> None:
    """Raises ValueError if the weights cannot be sharded."""
    reason = None
    if offload_groups(model) or internals.has_accelerate_hooks(model):
        reason = "it is offloaded or spread by a device_map; use one or the other"
    elif hooks.attached(model, HookOrder.WEIGHTS):  # they are sharded now
        return
    elif any(w.is_meta for w in model.parameters()):
        reason = "its weights are on the meta device; load it into host memory"
    elif odd := [kind for kind, w in {type(w): w for w in model.parameters()}.items() if not _can_shard(w)]:
        reason = f"its weights of type {odd[0].__name__} are sharded already, or cannot be taken apart"
    elif not any(any(True for _ in unit.parameters()) for unit, _ in _units(model)):
        reason = "it has no blocks or layers"
    if reason:
        raise ValueError(f"shard_weights cannot shard {type(model).__name__}: {reason}")


@torch.inference_mode(False)
@torch.no_grad()
def shard(model: Module, group: RankGroup, checks_ranks: bool) -> None:
    """Keep only this rank's rows of each weight, on its device.

    With `checks_ranks`, each call first checks that all ranks make it. A denoiser's own handler does that.
    """
    unshard(model)
    home, units, gatherer = next(model.parameters()).device, dict(_units(model)), gatherer_of(group)
    device = home if group.device.type == "cpu" else group.device  # gloo also serves GPUs
    owners = {x for unit, place in units.items() for x in unit.modules() if place >= 0 or isinstance(x, _LAYERS)}
    whole = {id(w) for x in model.modules() if x not in owners for w in x.parameters(recurse=False)}  # and their ties
    with group.exclusive():
        gatherer.transfers = gatherer.transfers or RankGroup(group.subgroup())
        cut = functools.partial(_rows_of, DeviceMesh.from_group(group.process_group, device.type), device)
        _replace(model, lambda w: w if id(w) in whole else map_parts(cut, w))
        model.to(device)
    # Models call parts of their first block by themselves, and unloading a LoRA leaves only its base layer.
    hooked = [x for unit, place in units.items() for x in ([unit] if place > 0 else unit.modules()) if _slots(x)]
    blocks = [x for x in hooked if units.get(x, -1) >= 0]
    gatherer.hook(hooked, blocks)
    handlers = {x: hooks.attached(x, HookOrder.WEIGHTS) for x in hooked if x in units}
    for module in model.modules():
        if module is model or any(map(_is_sharded, module.parameters(recurse=False))):
            vars(module)[internals.MODULE_APPLY] = _Guard(module)
    _storages.update(weight.untyped_storage() for *_, weight in _slots(model))
    hooks.attach(model, HookOrder.WEIGHTS, ShardedWeights(group, home, checks_ranks, handlers, blocks))


@torch.inference_mode(False)
@torch.no_grad()
def unshard(model: Module) -> None:
    """Every rank calls it, and gets the whole model back on the device that it came from."""
    handler = hooks.attached(model, HookOrder.WEIGHTS)
    if isinstance(handler, ShardedWeights):
        with handler.group.exclusive():
            home, transfers = handler.home, gatherer_of(handler.group).transfers
            assert transfers is not None
            copy = functools.partial(map_parts, lambda x: x.to(home, copy=True))  # without the padding
            _replace(model, lambda w: copy(_gather([w], transfers)()[0]) if _is_sharded(w) else w)
            for module in model.modules():
                if guard := vars(module).pop(internals.MODULE_APPLY, None):
                    guard.state_dict_hook.remove()
                hooks.detach(module, HookOrder.WEIGHTS)
            model.to(home)


def gatherer_of(group: RankGroup) -> "Gatherer":
    return _gatherers.setdefault(group.process_group, Gatherer())


@dataclass(eq=False)
class ShardedWeights:
    """A model's handler. It keeps a compiled graph around the units from hiding their calls."""

    group: RankGroup
    home: torch.device
    checks_ranks: bool
    units: dict[Module, Handler | None]
    blocks: list[Module]

    def __call__(self, call: Call) -> object:
        model, group = call.target, self.group
        with group.exclusive(), sync.report_errors(group) if self.checks_ranks else nullcontext():
            check(model)  # it may have been offloaded since
            _check_storages(model)
            if self.checks_ranks:  # ranks may encode other prompts, but must do it together
                sync.assert_in_sync(group, f"calls its {type(model).__name__}")
            with (
                torch.no_grad(),
                sync.between_collectives(group) if self.checks_ranks else nullcontext(),
                hooks.bypass_graphs(model, self.units),
                hooks.scoped(HookOrder.WEIGHTS, self.units),
                hooks.compile_separately(self.blocks),
                gatherer_of(group).prefetching(),
            ):
                return call()


class Gatherer:
    """Gathers weights for one group of ranks, and the next block's while one runs.

    All ranks must take part in every gather, but under guidance parallelism the halves run `apart`: they may skip
    other blocks, or one may have nothing to do. Each rank then says which module it needs, and serves the others too.
    """

    def __init__(self) -> None:
        self.transfers: RankGroup | None = None  # a group of their own, or attention's messages would queue behind them
        self.requests: RankGroup | None = None  # on gloo, so that asking does not wait for the GPU
        self.apart = self._in_model = False
        self._modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._numbers, self._following = itertools.count(), dict[int, int]()
        self._ahead: dict[int, _Fetch] = {}  # one block at most

    def hook(self, modules: list[Module], blocks: list[Module]) -> None:
        """Gather each module's weights for its calls. `blocks` are those that are expected to run in this order."""
        numbers = dict(zip(modules, self._numbers, strict=False))
        self._following.update(itertools.pairwise(map(numbers.__getitem__, blocks)))
        for module, number in numbers.items():
            self._modules[number] = module
            hooks.attach(module, HookOrder.WEIGHTS, functools.partial(self._run, number))

    @contextmanager
    def prefetching(self) -> Iterator[None]:
        """Only within a model's call, since the weights may be changed between two."""
        self._in_model = True
        try:
            yield
        finally:
            self._in_model, self._ahead = False, self._ahead if self.apart else {}

    def rejoin(self) -> None:
        """Gather for the other ranks until all of them have finished."""
        try:
            while self.apart and self._serve(-1):
                pass
        finally:
            self.apart, self._ahead = False, {}

    def _run(self, number: int, call: Call) -> object:
        shards = _slots(call.target)
        inner = {x: own for x in trees.submodules(call.target)[1:] if (own := hooks.attached(x, HookOrder.WEIGHTS))}
        try:
            if shards:
                _put(self._serve(number)[number] if self.apart else self._fetch(number))
            for part in inner:  # so that the block can be one compiled graph
                hooks.detach(part, HookOrder.WEIGHTS)
            return call()
        finally:
            _put(shards)
            for part, handler in inner.items():
                hooks.attach(part, HookOrder.WEIGHTS, handler)

    def _serve(self, mine: int) -> dict[int, list[_Slot]]:
        """Gather whichever modules the ranks need now."""
        wanted = self.requests.all_gather(torch.tensor([mine])).unique().tolist() if self.requests else []
        return {number: self._fetch(number) for number in wanted if number >= 0}

    def _fetch(self, number: int) -> list[_Slot]:
        whole = (self._ahead.pop(number, None) or self._start(number))()
        following = self._following.get(number, -1)
        if (self._in_model or self.apart) and following in self._modules and following not in self._ahead:
            self._ahead = {following: self._start(following)}
        return whole

    def _start(self, number: int) -> _Fetch:
        assert self.transfers is not None
        slots = _slots(self._modules[number])
        wait = _gather([weight for *_, weight in slots], self.transfers)
        return lambda: [(table, name, whole) for (table, name, _), whole in zip(slots, wait(), strict=True)]


class _Guard:
    """Sits on a module that has sharded weights, and refuses what would lose some of them in silence."""

    def __init__(self, module: Module) -> None:
        self.module, self.state_dict_hook = weakref.ref(module), module.register_state_dict_post_hook(_withhold_shards)

    def __call__(self, *args: object, **kwargs: object) -> object:
        """`to` and its like come here. They give each weight a new storage, which would hide an assignment."""
        module = self.module()
        assert module is not None
        _check_storages(module)
        getattr(type(module), internals.MODULE_APPLY)(module, *args, **kwargs)
        _storages.update(weight.untyped_storage() for *_, weight in _slots(module))
        return module

    def __reduce__(self) -> NoReturn:
        raise ValueError(_UNSAVED)


class _Withheld(Tensor):
    """A sharded weight in a `state_dict`. Loading a LoRA reads only its shape; whatever needs its values is refused."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> object:
        if func.__name__ not in ("__get__", "__repr__", "size", "dim", "numel", "element_size", "is_floating_point"):
            raise ValueError(_UNSAVED)
        return super().__torch_function__(func, types, args, kwargs)


def _withhold_shards(module: Module, state: dict[str, object], prefix: str, _: object) -> None:
    for name, w in module.named_parameters(recurse=False, remove_duplicate=False):
        if _is_sharded(w):
            empty = torch.empty((), dtype=w.dtype, device=w.device)
            state[prefix + name] = empty.expand(w.shape).as_subclass(_Withheld)


def _check_storages(module: Module) -> None:
    """Assigning to a DTensor's `data` changes only its storage, which nothing reads."""
    for *_, weight in _slots(module):
        if weight.untyped_storage() not in _storages:
            name = next(name for name, each in module.named_parameters() if each is weight)
            raise ValueError(
                f"{type(module).__name__}.{name} was replaced while it was sharded, which has no effect; "
                "call disable_parallelism, make the change again, and then enable it"
            )


def _units(module: Module) -> Iterator[tuple[Module, int]]:
    """What is gathered together: each block, with its place in its list, and each module without blocks, with -1."""
    for place, child in enumerate(map(trees.unwrapped, module.children())):
        runs = type(child).forward is not Module.forward
        if runs and isinstance(module, nn.ModuleList) and not isinstance(child, _LAYERS):
            yield child, place
        elif runs and not any(isinstance(part, nn.ModuleList) for part in child.modules()):
            yield child, -1
        else:
            yield from _units(child)


def _can_shard(weight: Tensor) -> bool:
    """Plain weights can be, and quantised ones that say what they are made of and take shards in its place."""
    if parts(weight)[0] is weight:
        return type(weight) is nn.Parameter
    mesh = DeviceMesh.from_group(dist.group.WORLD, weight.device.type)  # type: ignore[arg-type]
    try:
        return _is_sharded(nn.Parameter(map_parts(functools.partial(_rows_of, mesh, weight.device), weight), False))
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return False


def _is_sharded(weight: Tensor | None) -> bool:
    return is_shard(weight) or any(map(is_shard, parts(weight)))


def _slots(module: Module) -> list[_Slot]:
    tables = map(internals.weight_table, trees.submodules(module))
    return [(table, name, weight) for table in tables for name, weight in table.items() if _is_sharded(weight)]


def _put(slots: list[_Slot]) -> None:
    for table, name, weight in slots:
        table[name] = weight


def _replace(model: Module, change: Callable[[Tensor], Tensor]) -> None:
    """Change each weight, and let go of it before the next. Tied weights stay tied."""
    places = defaultdict(list)
    for table in map(internals.weight_table, model.modules()):
        for name in (name for name in table if table[name] is not None):
            places[id(table[name])].append((table, name))
    for tied in places.values():
        old = tied[0][0][tied[0][1]]
        if (new := change(old)) is not old:
            new = nn.Parameter(new, old.requires_grad)
            _put([(table, name, new) for table, name in tied])


def _rows_of(mesh: DeviceMesh, device: torch.device, x: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor, Shard  # slow to import

    if not x.ndim or not x.numel():
        return x.to(device)
    rows, stride = -(-len(x) // mesh.size()), torch.empty_like(x, device="meta").stride()
    local = x.detach()[mesh.get_local_rank() * rows :][:rows].to(device, copy=True)
    return DTensor.from_local(local, mesh, [Shard(0)], shape=x.shape, stride=stride)


def _gather(weights: list[Tensor], group: RankGroup) -> Callable[[], list[Tensor]]:
    """Start one all-gather of the bytes of these sharded weights. The result waits for them, whole."""
    shards: list[Any] = [x for weight in weights for x in parts(weight) if is_shard(x)]
    sizes = [-(-len(x) // group.size) * x.numel() // len(x) * x.element_size() for x in shards]
    with torch.no_grad():
        mine = [x.to_local().contiguous().view(-1).view(torch.uint8) for x in shards]
    wait = group.start_all_gather(
        torch.cat([F.pad(x, (0, n - len(x))) if n > len(x) else x for x, n in zip(mine, sizes, strict=True)])
    )

    def whole(pieces: Iterator[Tensor], x: Tensor) -> Tensor:
        if not is_shard(x):
            return x
        flat = next(pieces).clone(memory_format=torch.contiguous_format).view(-1).view(x.dtype)
        values = flat[: x.numel()].view(x.shape)
        return values if values.stride() == x.stride() else values.new_empty_strided(x.shape, x.stride()).copy_(values)

    @torch.inference_mode(False)  # quantised weights cannot be made in it
    @torch.no_grad()
    def finish() -> list[Tensor]:
        rebuild = functools.partial(whole, iter(wait().split(sizes, 1)))
        return [nn.Parameter(map_parts(rebuild, weight), requires_grad=False) for weight in weights]

    return finish
