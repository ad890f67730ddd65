"""What the block and layer caches share: they skip modules inside a model, which runs its own `forward`."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.nn import Module

from cache_dit import gates, trees
from cache_dit.gates import Call, Handler, Layer


def run_with(call: Call, handlers: Mapping[Module, Handler], compile_parts: bool = True) -> Any:
    """Make a model's call with `handlers` in front of its parts, but behind anything that context parallelism does.

    A model that is compiled as a whole runs without its graph; with `compile_parts`, each part gets one instead.
    """
    if compile_parts:
        handlers = {part: functools.partial(_compiled, handler) for part, handler in handlers.items()}

    def inside(call: Call) -> Any:
        with gates.gated(Layer.BLOCKS, handlers):
            return call()

    with gates.reachable(call.target, handlers), gates.gated(Layer.BLOCKS, {trees.unwrapped(call.target): inside}):
        return call()


def _compiled(handler: Handler, call: Call) -> Any:
    compiler = gates.set_aside()
    if compiler is None or gates.is_compiled(call.target):
        return handler(call)

    def proceed(*args: Any, **kwargs: Any) -> Any:
        output = compiler(call.target._call_impl)(*args, **kwargs)
        return trees.map_tensors(lambda _, tensor: tensor.clone(), output)  # the next block replays the same CUDA graph

    return handler(replace(call, proceed=proceed))


def pass_over(module: Module) -> None:
    """Run a skipped module's group-offload hooks where other modules count on them to load, prefetch or unload."""
    for part in module.modules():
        hook = part._diffusers_hook.get_hook("group_offloading") if "_diffusers_hook" in vars(part) else None
        if hook and (len(hook.group.modules) > 1 or hook.group.stream is not None):
            hook.pre_forward(part)
            hook.post_forward(part, None)
