"""Keep torch.compile out of our own code, carry a user's compile settings over to blocks, and give it ours."""

import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cache_dit.models import internals

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
_Setting = tuple[object, str, object]  # a config of torch's, a flag and its value
_MOST_GRAPHS = 64 if internals.TWINS_SHARE_GRAPHS else 4096  # of a kind of block; each new shape of LoRA needs one


def untraced(method: Callable[..., object]) -> Callable[..., object]:
    """Make `method` run eagerly under `torch.compile`. Its first argument is the enclosing compiler, or None."""

    def call(self: object, *args: object, **kwargs: object) -> object:
        callback = internals.set_eval_frame(None)
        counting = bool(callback) and internals.swap_graph_count(-1) >= 0  # a skipped call runs no graph
        try:
            outer = _for_each_block(functools.partial(_resumed, callback)) if callback else None
            return method(self, outer, args, kwargs)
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
    return _for_each_block(context) if context and internals.is_compiler(context) else None


def uses_cuda_graphs() -> bool:
    """Whether Inductor's global settings ask for CUDA graphs."""
    return bool(internals.compiler_config("inductor").triton.cudagraphs)


@contextmanager
def block_settings(fullgraph: bool, quantized: bool) -> Iterator[None]:
    """The settings under which a block is compiled and run. torch has them only as global flags."""
    settings: list[_Setting] = [
        # Or a hook on one block is lost in the graph of its twins.
        (internals.compiler_config("dynamo"), "skip_nnmodule_hook_guards", False),
        (internals.compiler_config("shapes"), "use_duck_shape", False),  # sizes equal by chance
        *_limits(),
    ]
    if quantized:  # torchao recommends these for its kernels
        inductor = internals.compiler_config("inductor")
        settings += [(inductor, f"coordinate_descent_{name}", True) for name in ("tuning", "check_all_directions")]
        dynamo = internals.compiler_config("dynamo")
        if hasattr(dynamo, "invalidate_compile_context_weakrefs"):  # see `_collect`; by default only for some backends
            settings.append((dynamo, "invalidate_compile_context_weakrefs", True))
    callbacks = internals.after_compilation() if quantized else []
    callbacks.append(_collect)
    count = internals.swap_graph_count(1 if fullgraph else -1)  # where compilation is disabled, no graph is no error
    try:
        with _applied(settings):
            yield
    finally:
        internals.swap_graph_count(count)
        callbacks.remove(_collect)


def _collect(*_: object) -> None:
    """An abandoned trace keeps weak references to the weights, and offload cannot move a quantised one that has any."""
    gc.collect()


def _for_each_block(compiler: Compiler) -> Compiler:
    """A user's compiler, able to take the blocks one by one where each needs a graph of its own."""
    return compiler if internals.TWINS_SHARE_GRAPHS else lambda function: _applied(_limits())(compiler(function))


def _limits() -> list[_Setting]:
    dynamo = internals.compiler_config("dynamo")
    names = ("cache_size_limit", "accumulated_cache_size_limit")
    return [(dynamo, name, max(getattr(dynamo, name), _MOST_GRAPHS)) for name in names]


@contextmanager
def _applied(settings: list[_Setting]) -> Iterator[None]:
    """Older releases share the flags between threads. Only the thread that changed one puts it back."""
    changes = [(owner, name, old, new) for owner, name, new in settings if (old := getattr(owner, name)) != new]
    try:
        for owner, name, _, new in changes:
            setattr(owner, name, new)
        yield
    finally:
        for owner, name, old, _ in changes:
            setattr(owner, name, old)
