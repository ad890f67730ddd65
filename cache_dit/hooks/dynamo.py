"""Keep torch.compile out of our own code, carry a user's compile settings over to a model's blocks, and compile those.

This needs private parts of TorchDynamo, so only this file touches them.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._dynamo import eval_frame

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# Where torch has this counter, fullgraph=True raises if a call runs no graph, as a skipped call does not. -1 is off.
_swap_count = getattr(eval_frame, "set_fullgraph_compiled_frame_count", lambda count: -1)


def untraced(method: Callable[..., object]) -> Callable[..., object]:
    """Make `method` run eagerly under `torch.compile`. Its first argument is the enclosing compiler, or None."""

    def call(self: object, *args: object, **kwargs: object) -> object:
        callback = eval_frame.set_eval_frame(None)
        counting = bool(callback) and _swap_count(-1) >= 0
        try:
            return method(self, functools.partial(_resumed, callback) if callback else None, args, kwargs)
        finally:
            if counting:
                _swap_count(1)
            eval_frame.set_eval_frame(callback)

    return call


@functools.cache
def exempt(function: Callable[..., object]) -> None:
    """Stop Dynamo from tracing `function`. Call it before an `untraced` method runs; on import it would be slow."""
    torch._dynamo.eval_frame.skip_code(function.__code__)


def _resumed(callback: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        before = eval_frame.set_eval_frame(callback)
        try:
            return function(*args, **kwargs)
        finally:
            eval_frame.set_eval_frame(before)

    return call


def compiler_of(compiled: Callable[..., object]) -> Compiler | None:
    """The compiler, with its backend and options, that made this result of `torch.compile`."""
    context = inspect.getclosurevars(compiled).nonlocals.get("self") if inspect.isfunction(compiled) else None
    return context if isinstance(context, torch._dynamo.eval_frame.OptimizeContext) else None


def compiled_call(**options: Any) -> Callable[..., object]:
    """What `module.compile(**options)` makes, as a function of the module and its arguments, so that it holds none."""
    return torch.compile(torch.nn.Module._call_impl, **options)


def failures() -> tuple[type[Exception], ...]:
    """What a compiled function raises if it cannot be traced or lowered, or has been compiled too often."""
    errors = torch._dynamo.exc
    return errors.TorchDynamoException, getattr(errors, "FailOnRecompileLimitHit", errors.TorchDynamoException)


def would_skip() -> bool:
    """Under a dispatch mode, such as a FLOP counter, Dynamo compiles nothing, and never tries that code again."""
    return torch._C._len_torch_dispatch_stack() > 0


def uses_cuda_graphs() -> bool:
    """Whether Inductor's global settings ask for CUDA graphs."""
    return bool(sys.modules.get("torch._inductor.config") and torch._inductor.config.triton.cudagraphs)


@contextmanager
def block_settings(fullgraph: bool, quantized: bool) -> Iterator[None]:
    """The settings under which a block is compiled and run. torch has them only as global flags."""
    dynamo = torch._dynamo.config
    settings: list[tuple[object, str, object]] = [
        (dynamo, "skip_nnmodule_hook_guards", False),  # or a hook on one block is lost in the graph of its twins
        (dynamo, "cache_size_limit", max(dynamo.cache_size_limit, 64)),  # each new shape of LoRA needs a graph
        (importlib.import_module("torch.fx.experimental._config"), "use_duck_shape", False),  # sizes equal by chance
    ]
    if quantized:  # torchao recommends these for its kernels
        inductor = importlib.import_module("torch._inductor.config")
        settings += [(inductor, f"coordinate_descent_{name}", True) for name in ("tuning", "check_all_directions")]
    # Older releases share the flags between threads. Only the thread that changed one puts it back.
    changes = [(owner, name, old, new) for owner, name, new in settings if (old := getattr(owner, name)) != new]
    count = _swap_count(1 if fullgraph else -1)  # running no graph, as where compilation is disabled, is no error here
    try:
        for owner, name, _, new in changes:
            setattr(owner, name, new)
        yield
    finally:
        for owner, name, old, _ in changes:
            setattr(owner, name, old)
        _swap_count(count)
