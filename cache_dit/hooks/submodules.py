"""Hook a model's submodules for one call, so that the block and layer caches can skip them inside its own `forward`."""

from collections.abc import Iterable, Mapping

from torch.nn import Module

from cache_dit.hooks.call import Call, Handler, HookOrder
from cache_dit.hooks.module import attached, bypass_graphs, compile_separately, scoped
from cache_dit.models import internals


def call_with_submodule_hooks(
    call: Call, handlers: Mapping[Module, Handler], compile_parts: bool = True, around: Handler = Call.__call__
) -> object:
    """Make a model's call with `handlers` on its submodules. They and `around` run inside context parallelism's hooks.

    A model that is compiled as a whole runs eagerly; with `compile_parts`, each submodule is compiled instead.
    """

    def with_hooks(call: Call) -> object:
        with scoped(HookOrder.BLOCKS, handlers), compile_separately(handlers if compile_parts else ()):
            return around(call)

    with bypass_graphs(call.target, handlers):
        if not attached(call.target, HookOrder.PARALLEL):
            return with_hooks(call)
        with scoped(HookOrder.BLOCKS, {call.target: with_hooks}):
            return call()


def offloaded_parts(module: Module) -> list[Module]:
    """The parts of `module` whose group-offload hooks other modules count on to load, prefetch or unload."""
    groups = {part: hook.group for part in internals.hooked_parts(module) if (hook := internals.offload_hook(part))}
    shared = {part for part, group in groups.items() if len(group.modules) > 1 or group.stream is not None}
    return [part for part in module.modules() if part in shared] if shared else []


def run_offload_hooks(parts: Iterable[Module]) -> None:
    """Stand in for the calls of a skipped module's `offloaded_parts`."""
    for part in parts:
        if hook := internals.offload_hook(part):
            hook.pre_forward(part)
            hook.post_forward(part, None)
