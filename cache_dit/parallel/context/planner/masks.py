"""Record how a block computes its attention mask, so that every rank can rebuild the full one."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cache_dit import trees
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs
from cache_dit.parallel.context.attention.intercept import TORCH_SDPA, AttentionCall
from cache_dit.parallel.context.planner.probe import AttentionProbe

_BRANCHES = {"__bool__", "__int__", "__float__", "__index__", "item", "equal", "allclose", "is_nonzero"}
_SELECTIONS = {"tolist", "numpy", "nonzero", "argwhere"}


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor. Views of one storage have the same `base`."""

    name: int
    base: int


class _Step(NamedTuple):
    func: Function
    inputs: tuple[Args, Kwargs]  # with slots for tensors
    outputs: dict[trees.Path, _Slot]


@dataclass
class MaskGraph:
    """The operations by which a block made a mask from its arguments.

    Given a shard, a block may build a mask among that shard's tokens only, such as a sliding window. Each rank then
    replays these operations on the full arguments.
    """

    sources: dict[trees.Path, _Slot]
    steps: list[_Step]
    result: _Slot

    def __call__(self, argument: Callable[[trees.Path], Tensor]) -> Tensor:
        values = {slot: argument(path) for path, slot in self.sources.items()}
        for func, inputs, outputs in self.steps:
            args, kwargs = _filled(inputs, values)
            results = trees.tensors(func(*args, **kwargs))
            values |= {slot: results[path] for path, slot in outputs.items()}
        return values[self.result]


def _filled(tree: object, values: dict[_Slot, Tensor]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(item, values) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return type(tree)(_filled(item, values) for item in tree)
    return values[tree] if isinstance(tree, _Slot) else tree


class MaskTracer(AttentionProbe):
    """Also records whatever is computed from the arguments without weights, as masks are. It keeps no tensor alive."""

    def __init__(self, on_attention: Callable[[int, AttentionCall], None], arguments: trees.Arguments) -> None:
        super().__init__(on_attention)
        self.names, self.slots = itertools.count(), WeakIdKeyDictionary()
        self.sources = {path: self._slot(x, []) for path, x in trees.tensors(arguments).items()}
        self.derived = WeakIdKeyDictionary(dict.fromkeys(self.slots))  # from the arguments, by any route
        self.steps: list[_Step] = []
        self.graphs: list[MaskGraph | None] = []  # for each attention's mask

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with self if func is TORCH_SDPA else nullcontext():  # to record the axes that its mask is given, too
            return super().__torch_function__(func, types, args, kwargs)

    def attend(self, call: AttentionCall) -> Tensor:
        self.graphs.append(self._graph(call.mask) if call.mask is not None and call.mask in self.slots else None)
        return super().attend(call)

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        inputs = list(trees.tensors((args, kwargs)).values())
        known, derived = all(x in self.slots for x in inputs), any(x in self.derived for x in inputs)
        name = getattr(func, "__name__", "")
        # A trial holds only for the path that it took. Routing tokens to experts selects too, but by weights.
        if derived and (name in _BRANCHES or (known and name in _SELECTIONS)):
            raise Unshardable(f"decides what to compute from its inputs' values (it calls {name.strip('_')})")
        result = func(*args, **kwargs)
        outputs = trees.tensors(result)
        if derived:
            self.derived.update(dict.fromkeys(outputs.values()))
        if known and (outputs or name == "__setitem__"):
            slots = trees.map_tensors(lambda _, x: self.slots[x], (args, kwargs))
            self.steps.append(_Step(func, slots, {path: self._slot(x, inputs) for path, x in outputs.items()}))
        return result

    def _slot(self, x: Tensor, inputs: list[Tensor]) -> _Slot:
        if x not in self.slots:
            name = next(self.names)
            aliases = (self.slots[y].base for y in inputs if y.untyped_storage() is x.untyped_storage())
            self.slots[x] = _Slot(name, next(aliases, name))
        return self.slots[x]

    def _graph(self, mask: Tensor) -> MaskGraph:
        """The steps that wrote to the mask's storage, or to anything that those steps read."""
        needed, steps = {self.slots[mask].base}, []
        for step in reversed(self.steps):
            if any(slot.base in needed for slot in step.outputs.values() or step.inputs[0][:1]):
                needed |= {slot.base for slot in _slots_in(step.inputs)}
                steps.append(step)
        sources = {path: slot for path, slot in self.sources.items() if slot.base in needed}
        return MaskGraph(sources, steps[::-1], self.slots[mask])


def _slots_in(tree: object) -> list[_Slot]:
    if isinstance(tree, dict | tuple | list):
        return [slot for item in (tree.values() if isinstance(tree, dict) else tree) for slot in _slots_in(item)]
    return [tree] if isinstance(tree, _Slot) else []
