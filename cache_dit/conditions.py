"""Compare a model's calls: is it still the same function of latent and time, or another guidance branch?"""

import re
import weakref
from typing import Any

import torch

from cache_dit import trees

_TIME = re.compile(r"t|(\w+_)?(timesteps?|time|sigmas?)")


def _time_arguments(arguments: dict[Any, Any]) -> dict[Any, Any]:
    return {name: value for name, value in arguments.items() if _TIME.fullmatch(str(name))}


class Conditions:
    """Tells, without reading the device, when a branch stops being the same function of latent and time."""

    def __init__(self) -> None:
        self._shapes: dict[trees.Path, Any] = {}
        self._last: dict[trees.Path, Any] = {}
        self._before: dict[trees.Path, Any] = {}

    def changed(self, arguments: dict[Any, Any]) -> bool:
        shapes = {path: (t.shape, t.dtype, t.device) for path, t in trees.tensors(arguments).items()}
        moving = {*list(arguments)[:1], *_time_arguments(arguments)}
        now = {path: _Stamp(leaf) for path, leaf in trees.leaves(arguments) if path[0] not in moving}
        changed = (
            shapes != self._shapes
            or now.keys() != self._last.keys()
            or any(self._jumped(path, stamp, path in shapes) for path, stamp in now.items())
        )
        self._shapes, self._before, self._last = shapes, self._last, now
        return changed

    def _jumped(self, path: trees.Path, stamp: "_Stamp", is_tensor: bool) -> bool:
        """Some arguments are made anew at every step. Those that held still, or take turns, are conditions."""
        last, before = self._last[path], self._before.get(path)
        is_option = len(path) > 1 and not is_tensor  # such as the LoRA scale in the attention kwargs
        return not stamp.matches(last) and (is_option or last.matches(before) or stamp.matches(before))


class _Stamp:
    """A plain value, or else an object's identity and its count of in-place changes."""

    def __init__(self, leaf: Any) -> None:
        self._alive = weakref.ref(leaf) if type(leaf).__weakrefoffset__ else None
        self._value = id(leaf) if self._alive else leaf
        self._version = leaf._version if isinstance(leaf, torch.Tensor) and not leaf.is_inference() else 0

    def matches(self, earlier: "_Stamp | None") -> bool:
        if earlier is None or self._version != earlier._version:
            return False
        # Python hands out one weak reference per object, and that outlives it, whereas ids are used again.
        return self._alive is earlier._alive and self._value == earlier._value


def guides(arguments: dict[Any, Any], first: dict[Any, Any]) -> bool:
    """Whether a call is another guidance branch of the `first`: the same latent and time, but not the same call."""

    def same(names: Any) -> bool:
        ours, theirs = (dict(trees.leaves({name: call.get(name) for name in names})) for call in (arguments, first))
        return ours.keys() == theirs.keys() and all(_equal(ours[path], theirs[path]) for path in ours)

    time = _time_arguments(first)
    return bool(time) and same([*list(first)[:1], *time]) and not same({*arguments, *first})


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a is b or torch.equal(a, b)
    return _Stamp(a).matches(_Stamp(b))
