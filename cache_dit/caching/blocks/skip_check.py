"""Check that a model uses its middle blocks only through the last of them, so that those can be skipped.

After a computed call, the model's `forward` runs once more with no block doing any work. The blocks that would be
skipped return their placeholders, and the others what they returned before. Nothing else may change: neither the
output, nor what the later blocks are given.
"""

import functools
from collections import deque
from typing import Any

import torch
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.caching.blocks.stack import Placeholders, StackForward
from cache_dit.caching.runtime import conditions
from cache_dit.caching.storage import template
from cache_dit.hooks import Call, HookOrder
from cache_dit.hooks.scope import Scope
from cache_dit.models import blocks
from cache_dit.models.tolerance import allclose

LONG_SKIP = "its output depends on a middle block other than through the next one"
SKIP_ERRORS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)  # a placeholder may cause these
_Numbers = dict[tuple[Module, str], float]


class SkipCheck:
    """Stands in for the handlers of one computed call. Afterwards `fault` is why skipping is wrong, or None."""

    def __init__(self, forwards: list[StackForward]) -> None:
        self.forwards = forwards
        self.fault: str | None = None
        self._answers: deque[tuple[Any, Any, list[torch.Tensor]]] = deque()  # template, output, inputs' L1 norms
        self._placeholders = Placeholders()
        self._gaps: list[bool] = []

    def handlers(self) -> dict[Module, hooks.Handler]:
        return {block: functools.partial(self._record, each) for each in self.forwards for block in each.state.members}

    def _record(self, forward: StackForward | None, call: Call) -> object:
        in_middle = forward and forward.first <= forward.block_calls < forward.end
        has_placeholder = forward and forward.has_placeholder(forward.block_calls)
        sizes = [] if in_middle else _sizes(call)
        output = forward(call) if forward else call()
        self._answers.append(
            (template(output), None if has_placeholder else trees.map_tensors(_on_host, output), sizes)
        )
        return output

    def __call__(self, call: Call) -> object:
        """Make the model's call, and then replay it."""
        args, kwargs = trees.map_tensors(lambda _, t: t.clone(), (call.args, call.kwargs))  # it may edit its inputs
        objects = conditions.snapshots((args, kwargs))
        devices = list({t.device for t in trees.tensors((args, kwargs)).values() if t.is_cuda})
        states = torch.get_rng_state(), [torch.cuda.get_rng_state(device) for device in devices]
        members = [block for forward in self.forwards for block in forward.state.members]
        others = _other_blocks(call.target, members)
        counters = _numbers(call.target)
        with hooks.scoped(HookOrder.BLOCKS, dict.fromkeys(others, functools.partial(self._record, None))):
            output = call()
        if not all(forward.is_regular and not forward.saved for forward in self.forwards):
            return output
        after = conditions.snapshots((args, kwargs))
        if after.keys() != objects.keys() or not all(after[path].same(objects[path]) for path in after):
            return output  # it writes into an object, such as a K/V cache, and must not do so twice
        handlers = dict.fromkeys(members + others, self._answer)
        rewound = _rewound(call.target, counters)
        with torch.no_grad(), torch.random.fork_rng(devices), hooks.scoped(HookOrder.BLOCKS, handlers), rewound:
            torch.set_rng_state(states[0])
            for device, state in zip(devices, states[1], strict=True):
                torch.cuda.set_rng_state(state, device)
            try:
                replayed = call.proceed(*args, **kwargs)
            except (*SKIP_ERRORS, AssertionError, RuntimeError) as error:  # the real call has just succeeded
                self.fault = f"that raises {error!r}"
            else:
                self.fault = LONG_SKIP if any(self._gaps) or _differ(replayed, output) else None
        return output

    def _answer(self, call: Call) -> object:
        like, kept, sizes = self._answers.popleft()
        hooks.run_offload_hooks(hooks.offloaded_parts(call.target))
        if sizes:
            self._gaps.append(_differ(_sizes(call), sizes))
        if kept is None:
            return self._placeholders.like(like)
        devices = {path: tensor.device for path, tensor in trees.tensors(like).items()}
        return trees.map_tensors(lambda path, tensor: tensor.to(devices[path]), kept)


def _other_blocks(model: Module, members: list[Module]) -> list[Module]:
    """The model's blocks that are in no cached stack."""
    try:
        found = blocks.find_blocks(model)
    except ValueError:
        return []
    cached = {part for block in members for part in trees.submodules(block)}
    return [block for block in found if cached.isdisjoint(trees.submodules(block))]


def _numbers(model: Module) -> _Numbers:
    parts = trees.submodules(model)
    return {(part, name): v for part in parts for name, v in vars(part).items() if isinstance(v, int | float)}


def _rewound(model: Module, before: _Numbers) -> Scope:
    """Give the model's counters their earlier values for a `with` block, so that it counts the replayed call once."""
    now = _numbers(model)
    earlier = {(part, name): before.get((part, name), getattr(type(part), name, v)) for (part, name), v in now.items()}
    changed = [key for key in now if earlier[key] != now[key]]

    def assign(values: _Numbers) -> None:
        for part, name in changed:
            vars(part)[name] = values[part, name]

    return Scope(lambda: assign(earlier), lambda: assign(now))


def _on_host(_: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _sizes(call: Call) -> list[torch.Tensor]:
    tensors = trees.tensors((call.args, call.kwargs)).values()
    return [tensor.detach().abs().sum(dtype=torch.float32) for tensor in tensors if tensor.is_floating_point()]


def _differ(got: object, expected: object) -> bool:
    """The margin is narrow, since the kernels are the same. Still, they need not give the same bits twice."""
    ours, theirs = ({path: x.nan_to_num(0, 0, 0) for path, x in trees.tensors(y).items()} for y in (got, expected))
    return ours.keys() != theirs.keys() or not all(allclose(ours[at], theirs[at], margin=1 / 16) for at in ours)
