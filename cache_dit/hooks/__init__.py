"""Intercept calls of modules, pipelines and schedulers, and undo that again. Nothing here knows about caching."""

from types import ModuleType

from cache_dit.hooks import module, pipeline
from cache_dit.hooks.call import Call, Handler, HookOrder
from cache_dit.hooks.module import (
    bypass_graphs,
    compile_separately,
    graph_is_bypassed,
    graph_of,
    is_compiled,
    is_handled,
    scoped,
    set_graph,
)
from cache_dit.hooks.scheduler import attach_step, can_hook_step, hook_step
from cache_dit.hooks.subclass import original_class
from cache_dit.hooks.submodules import call_with_submodule_hooks, offloaded_parts, run_offload_hooks
from cache_dit.models.pipelines import is_pipeline
from cache_dit.models.protocols import Target

__all__ = [
    "Call",
    "Handler",
    "HookOrder",
    "attach",
    "attach_step",
    "attached",
    "bypass_graphs",
    "call_with_submodule_hooks",
    "can_hook_step",
    "compile_separately",
    "detach",
    "graph_is_bypassed",
    "graph_of",
    "hook_step",
    "is_compiled",
    "is_handled",
    "offloaded_parts",
    "original_class",
    "run_offload_hooks",
    "scoped",
    "set_graph",
]


def attach(target: Target, order: HookOrder, handler: Handler) -> None:
    """Send every call of a module or a pipeline through `handler`, in every thread, until `detach`."""
    _kind(target).attach(target, order, handler)


def detach(target: Target, order: HookOrder) -> None:
    _kind(target).detach(target, order)


def attached(target: Target, order: HookOrder) -> Handler | None:
    return module.attached(target, order) or pipeline.attached(target, order)  # type: ignore[arg-type]


def _kind(target: Target) -> ModuleType:
    return pipeline if is_pipeline(target) else module
