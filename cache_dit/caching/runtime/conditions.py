"""Compare a model's calls, to notice when its conditioning changes and to recognise CFG branches."""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.models import internals, registry
from cache_dit.models.conventions import matches
from cache_dit.trees import Arguments

_PLAIN = (type(None), bool, int, float, str, bytes, frozenset, enum.Enum, torch.dtype, torch.device)
_COPIED = (set, np.ndarray, np.generic)  # compared by value, since nothing else shows an edit
_OPAQUE = (torch.Tensor, *_PLAIN, ModuleType)
_ADAPTER_STATE = {*internals.LORA_STATE, "scale"}
_DEEPEST = 8  # keys from a call down to a value; a K/V cache's tensors lie at 4
_SAMPLE = 2**20  # the most values of one inference tensor that are copied


class Snapshot:
    """A reference to a value and, for a tensor, what shows an in-place edit.

    That is its version counter. A tensor made under `inference_mode` has none, so its values are copied instead: all
    of them, or evenly spaced ones if it is large.
    """

    def __init__(self, value: object) -> None:
        self.value: Any = value
        self._version, self.sample = 0, None
        if isinstance(value, torch.Tensor):
            self._version = internals.write_count(value)
            if not self._version and value.is_inference():
                self.sample = _sample(value).clone()
        elif isinstance(value, _COPIED):
            self.value = frozenset(value) if isinstance(value, set) else value.tobytes()

    def same(self, earlier: "Snapshot") -> bool:
        """Whether both hold the same plain value, object or tensor view. Only inference tensors cause a host sync."""
        a, b = self.value, earlier.value
        if a is b:
            return self._version == earlier._version and self._samples_agree(earlier)
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return self.same_view(earlier) and self._version == earlier._version and self._samples_agree(earlier)
        return isinstance(a, _PLAIN) and isinstance(b, _PLAIN) and a == b

    def same_view(self, earlier: "Snapshot") -> bool:
        """Whether both hold one tensor's memory, edited or not."""
        a, b = self.value, earlier.value
        return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and (a is b or _view(a) == _view(b))

    def equal(self, earlier: "Snapshot | None") -> bool:
        """Like `same`, but also compares the values of tensors that a pipeline makes anew, which costs a host sync."""
        if earlier is None or self.same(earlier):
            return earlier is not None
        a, b = self.value, earlier.value
        if not (torch.is_tensor(a) and torch.is_tensor(b)):
            return False
        unedited = self._samples_agree(earlier) if b.is_inference() else internals.write_count(b) == earlier._version
        return unedited and a.device == b.device and torch.equal(a, b)

    def changed_rows(self, earlier: "Snapshot", batch: int) -> torch.Tensor | None:
        """A mask, on the host, of the rows that differ. None unless both are intact tensors with `batch` rows."""
        a, b = self.value, earlier.value
        if not (torch.is_tensor(a) and torch.is_tensor(b) and a.ndim > 1 and len(a) == batch > 1):
            return None
        rows = (a != b).flatten(1).any(1).cpu()
        return rows if rows.any() and Snapshot(b).same(earlier) else None

    def _samples_agree(self, earlier: "Snapshot") -> bool:
        if earlier.sample is None:
            return True
        return torch.equal(_sample(self.value) if self.sample is None else self.sample, earlier.sample)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() <= _SAMPLE:
        return tensor
    return tensor.reshape(-1)[:: math.ceil(tensor.numel() / _SAMPLE) | 1]  # odd, so that it meets every channel


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    if type(tensor) is torch.Tensor and tensor.is_inference():  # its views do not know their base
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return id(internals.view_base(tensor)), tensor.storage_offset(), tensor.shape, tensor.stride()


def snapshots(tree: object) -> dict[trees.Path, Snapshot]:
    return dict(_walk(tree, (), set()))


def _snapshots(arguments: Arguments, names: Iterable[object]) -> dict[trees.Path, Snapshot]:
    found: dict[trees.Path, Snapshot] = {}
    for name in names:
        if isinstance(value := arguments.get(name), _OPAQUE):
            found[name,] = Snapshot(value)
        else:
            found.update(_walk(value, (name,), set()))
    return found


def _walk(tree: object, start: trees.Path, seen: set[int]) -> Iterator[tuple[trees.Path, Snapshot]]:
    """A snapshot of each leaf, including the attributes of objects such as K/V caches."""
    for path, leaf in trees.leaves(tree, start):
        opaque = isinstance(leaf, _OPAQUE) or callable(leaf) or id(leaf) in seen
        if opaque or len(path) >= _DEEPEST or (attributes := _attributes(leaf)) is None:
            yield path, Snapshot(leaf)
        else:
            seen.add(id(leaf))
            yield from _walk(attributes, path, seen)


def _attributes(leaf: object) -> dict[str, object] | None:
    slots = {name: getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())}
    return getattr(leaf, "__dict__", slots or None)


def time_names(model: Module, arguments: Arguments) -> list[str]:
    """The arguments that are given, and named or registered as a time. The likeliest is first."""
    roles = registry.lookup(trees.unwrapped(model)).arguments
    names = [name for name, value in arguments.items() if matches("time", name, roles) and value is not None]
    if names[1:]:
        names.sort(key=lambda n: (n not in roles, not matches("timestep", n), not _is_plain_time(n), len(n)))
    return names


def _is_plain_time(name: object) -> bool:
    return matches("timestep", name) or matches("bare_time", name)


def is_cfg_branch(call: Call, first: Arguments, expected: bool = False) -> bool:
    """Whether `call` has the latents and timestep of a step's `first` call, but other conditioning.

    Where such a branch is `expected`, its latents may differ, and there need be no timestep.
    """

    def equal(names: Iterable[object]) -> bool:
        ours, theirs = _snapshots(call.arguments, names), _snapshots(first, names)
        return ours.keys() == theirs.keys() and all(ours[path].equal(theirs[path]) for path in ours)

    time = time_names(call.target, first)
    alike = equal(time) if expected else bool(time) and equal([*list(first)[:1], *time])
    return alike and not equal(list(call.arguments | first))


class Conditions:
    """Tracks a branch's conditioning: its adapters, and all arguments but latents, timestep and ControlNet residuals.

    Any change of an option or an adapter counts, and with `fixed_prompt` of the prompt too. Other tensors and numbers
    may change at every step, as a second stream of latents does; they count once they stay constant or alternate.
    A further argument that is only named like a time, such as `start_time`, passes for one while it moves with the
    timestep. That is checked at the second call and at computed ones, so that a skipped call needs no host sync.
    """

    def __init__(self, fixed_prompt: bool) -> None:
        self.rows: torch.Tensor | None = None  # a mask of the batch, if the last update's change was only in those
        self._fixed_prompt = fixed_prompt
        self._roles: Mapping[str, str] = {}
        self._shapes: dict[trees.Path, Any] | None = None
        self._last: dict[trees.Path, Snapshot] = {}
        self._before: dict[trees.Path, Snapshot] = {}
        self._moves: dict[trees.Path, bool] = {}  # whether it has changed at every call so far
        self._given: set[object] = set()  # the names of all arguments, of the time, and of the conditioning
        self._time: list[str] = []
        self._compared: list[object] = []
        self._times: dict[trees.Path, tuple[Snapshot, ...]] = {}  # at the last two calls
        self._has_more_times = False  # only then are those needed
        self._timelike: set[trees.Path] = set()  # further times, until one holds still
        self._calls = 0
        self._adapters = _Adapters()

    def update(self, call: Call) -> str | None:
        """Record the branch's next call. Returns what has changed since the last one, if anything."""
        grad = torch.is_grad_enabled()  # only a computed call shows whether its output needs a gradient
        tensors = trees.tensors(call.arguments).items()
        shapes = {path: (t.shape, t.dtype, t.device, grad, grad and t.requires_grad) for path, t in tensors}
        if shapes != self._shapes or self._given != call.arguments.keys():
            self._sort_arguments(call)
        now, adapters = _snapshots(call.arguments, self._compared), self._adapters.update(call.target)
        if self._has_more_times:
            times = _snapshots(call.arguments, self._time)
            self._times = {path: (*self._times.get(path, ())[-1:], snapshot) for path, snapshot in times.items()}
        found: list[trees.Path] = []
        self.rows = None
        if shapes != self._shapes or now.keys() != self._last.keys():
            if self._shapes is not None:
                found = [
                    *(now.keys() ^ self._last.keys()),
                    *(path for path, _ in shapes.items() ^ self._shapes.items()),
                ]
            self._last, self._moves, self._calls = {}, {}, 0
            given = (path for path, snapshot in now.items() if snapshot.value is not None)
            self._timelike = {path for path in given if matches("time", path[0], self._roles)}
        else:
            now |= {path: self._last[path] for path in now if self._can_wait(now[path], self._last[path])}
            found = [path for path in now if path not in self._timelike and self._track(path, now[path])]
            if found and not adapters and torch.is_tensor(latents := next(iter(call.arguments.values()))):
                masks = [
                    now[path].changed_rows(self._last[path], len(latents) if latents.ndim else 0) for path in found
                ]
                self.rows = None if any(mask is None for mask in masks) else functools.reduce(operator.or_, masks)
        first, self._shapes, self._before, self._last = self._shapes is None, shapes, self._last, now
        self._calls += 1
        if self._calls == 2:
            self._find_still_times()
        if found:
            return f"its `{min(str(path[0]) for path in found)}` changes"
        return "its adapters change" if adapters and not first else None

    def written(self, call: Call) -> str | None:
        """Which argument the call that has just returned wrote a tensor into. A skipped call would not write it."""
        if self._calls > 2 and (still := self._find_still_times()):
            return f"its `{still[0][0]}` changes"  # and then stays, so that was a jump
        for path, snapshot in _snapshots(call.arguments, self._compared).items():
            if torch.is_tensor(snapshot.value) and not (path in self._last and snapshot.same(self._last[path])):
                if path in self._last and self._can_wait(snapshot, self._last[path]):
                    self._last[path] = snapshot
                return f"it writes into its `{path[0]}`"
        return None

    def overwritten(self, tensor: object, copy: torch.Tensor) -> None:
        """`tensor` has been edited in place. Compare it with this earlier `copy`, which shows in which rows."""
        self._last |= {path: Snapshot(copy) for path, snapshot in self._last.items() if snapshot.value is tensor}

    def _sort_arguments(self, call: Call) -> None:
        """The time is what is registered as one, or else the one argument that is plainly named so."""
        self._roles = registry.lookup(call.target).arguments
        times = time_names(call.target, call.arguments)
        self._time = [name for name in times if name in self._roles] or list(filter(_is_plain_time, times[:1]))
        others = [name for name in list(call.arguments)[1:] if name not in self._time]
        self._compared = [name for name in others if not matches("control", name, self._roles)]
        self._given, self._has_more_times = set(call.arguments), len(times) > len(self._time)

    def _find_still_times(self) -> list[trees.Path]:
        """Track as conditioning, from now on, each further time that has stayed while the timestep has moved."""
        still = [path for path in self._timelike if self._last[path].equal(self._before.get(path))]
        if still and self._times and all(pair[-1].equal(pair[0]) for pair in self._times.values()):
            return []  # timesteps repeat in bf16, and in Heun's method
        self._timelike.difference_update(still)
        self._moves |= dict.fromkeys(still, False)
        return still

    def _can_wait(self, snapshot: Snapshot, last: Snapshot) -> bool:
        """Whether to leave the search for an edit of an accelerator's inference tensor to the next computed call.

        That spares a pipeline's skipped steps a host sync. What its callbacks edit is seen at once, by the run.
        """
        on_device = snapshot.sample is not None and not snapshot.sample.is_cpu
        return on_device and self._fixed_prompt and snapshot.same_view(last)

    def _track(self, path: trees.Path, snapshot: Snapshot) -> bool:
        """Record whether this value has moved. Returns whether that counts as a change of conditioning."""
        name, value = path[0], snapshot.value
        held = snapshot is self._last[path] or snapshot.equal(self._last[path])
        is_count = type(value) in (int, float) and len(path) == 1 and not matches("scale", name, self._roles)
        is_prompt = self._fixed_prompt and matches("prompt", name, self._roles)
        if is_prompt or (isinstance(value, _PLAIN) and not is_count):
            return not held
        if not held and matches("time", name, self._roles) and not self._last[path].equal(self._before.get(path)):
            self._timelike.add(path)  # it moves again, so it had only repeated
        moved = self._moves.get(path)
        self._moves[path] = not held and moved is not False
        if held:
            return bool(moved)  # so its change at the second call was a jump
        return moved is False or snapshot.equal(self._before.get(path))


class _Adapters:
    """The state of a model's LoRA layers and IP-Adapters, which no argument shows."""

    def __init__(self) -> None:
        self._loaded: list[str] | None = None
        self._slots: list[tuple[dict[str, object], str]] = []
        self._state: list[Any] = []

    def update(self, model: Module) -> bool:
        """Record the current state. Returns whether it differs from the last."""
        loaded = list(vars(trees.unwrapped(model)).get("peft_config", ()))
        if loaded != self._loaded:
            self._loaded = loaded
            parts = [m for m in trees.submodules(model) if not m.__dict__.keys().isdisjoint(_ADAPTER_STATE)]
            self._slots = [(vars(m), name) for m in parts for name in _ADAPTER_STATE & vars(m).keys()]
        if not self._slots and not self._state:
            return False
        values = (leaf for _, leaf in trees.leaves([owner.get(name) for owner, name in self._slots]))
        # diffusers multiplies a LoRA's scale before each call and divides it afterwards, which can round
        state = [f"{value:.6g}" if isinstance(value, float) else value for value in values if isinstance(value, _PLAIN)]
        before, self._state = self._state, state
        return state != before
