"""Keep torch.compile out of our own code, carry a user's compile settings over to blocks, and give it ours."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from cache_dit.models import internals

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


def untraced(method: Callable[..., object]) -> Callable[..., object]:
    """Make `method` run eagerly under `torch.compile`. Its first argument is the enclosing compiler, or None."""

    def call(self: object, *args: object, **kwargs: object) -> object:
        callback = internals.set_eval_frame(None)
        counting = bool(callback) and internals.swap_graph_count(-1) >= 0  # a skipped call runs no graph
        try:
            return method(self, functools.partial(_resumed, callback) if callback else None, args, kwargs)
        finally:
            if counting:
                internals.swap_graph_count(1)
            internals.set_eval_frame(callback)

    return call


@functools.cache
def exempt(function: Callable[..., object]) -> None:
    """Stop Dynamo from tracing `function`. Call it before an `untraced` method runs; on import it would be slow."""
    internals.never_trace(function)


def _resumed(callback: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        before = internals.set_eval_frame(callback)
        try:
            return function(*args, **kwargs)
        finally:
            internals.set_eval_frame(before)

    return call


def compiler_of(compiled: Callable[..., object]) -> Compiler | None:
    """The compiler, with its backend and options, that made this result of `torch.compile`."""
    context = inspect.getclosurevars(compiled).nonlocals.get("self") if inspect.isfunction(compiled) else None
    return context if internals.is_compiler(context) else None


@functools.cache
def _config(name: str) -> ModuleType:
    return importlib.import_module(internals.COMPILER_CONFIGS[name])


def uses_cuda_graphs() -> bool:
    """Whether Inductor's global settings ask for CUDA graphs."""
    return bool(_config("inductor").triton.cudagraphs)


@contextmanager
def block_settings(fullgraph: bool, quantized: bool) -> Iterator[None]:
    """The settings under which a block is compiled and run. torch has them only as global flags."""
    dynamo = _config("dynamo")
    settings: list[tuple[object, str, object]] = [
        (dynamo, "skip_nnmodule_hook_guards", False),  # or a hook on one block is lost in the graph of its twins
        (dynamo, "cache_size_limit", max(dynamo.cache_size_limit, 64)),  # each new shape of LoRA needs a graph
        (_config("shapes"), "use_duck_shape", False),  # sizes equal by chance
    ]
    if quantized:  # torchao recommends these for its kernels
        inductor = _config("inductor")
        settings += [(inductor, f"coordinate_descent_{name}", True) for name in ("tuning", "check_all_directions")]
    # Older releases share the flags between threads. Only the thread that changed one puts it back.
    changes = [(owner, name, old, new) for owner, name, new in settings if (old := getattr(owner, name)) != new]
    count = internals.swap_graph_count(1 if fullgraph else -1)  # where compilation is disabled, no graph is no error
    try:
        for owner, name, _, new in changes:
            setattr(owner, name, new)
        yield
    finally:
        for owner, name, old, _ in changes:
            setattr(owner, name, old)
        internals.swap_graph_count(count)
