"""Tell a user's hooks, processors and classes, called foreign code, from those of torch, diffusers and their like."""

import functools
import inspect
from types import FunctionType, MethodType

from torch.nn import Module

from cache_dit.models import internals

LIBRARIES = {"torch", "diffusers", "transformers", "accelerate", "peft", "cache_dit"}
LIBRARIES |= {"torchao", "bitsandbytes", "optimum", "sdnq", "modelopt"}
_BOOKKEEPING = internals.MODULE_ATTRIBUTES - {"training"} | {internals.ATTENTION_BACKEND, internals.PARALLEL_CONFIG}


def is_library_code(code: object) -> bool:
    """Whether a function, hook or module comes from torch, diffusers or a library that they use.

    Under one of their decorators, such as `torch.no_grad()`, a user's function is still the user's.
    """
    while isinstance(code, functools.partial | MethodType):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    if not isinstance(code, FunctionType):
        return _in_library(code.__module__ if inspect.isbuiltin(code) else type(code).__module__)
    wrapped = vars(code).get("__wrapped__")
    return _in_library(code.__globals__.get("__name__")) and (wrapped is None or is_library_code(wrapped))


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def foreign_code(module: Module) -> str | None:
    """The name of any foreign code that this module or its processor runs. Its children and hooks are not searched."""
    for owner in with_processor(module):
        code = [owner, getattr(type(owner), entry_point(owner))]
        code += (x for x in attributes(owner).values() if callable(x) and not isinstance(x, type))
        code += internals.wrapped_forwards(owner) if isinstance(owner, Module) else []
        for each in code:
            if not is_library_code(each):
                return getattr(each, "__name__", type(each).__name__)
    return None


def with_processor(module: Module) -> list[object]:
    """The module, and its attention processor, which need not be a module."""
    processor = vars(module).get("processor", internals.child_table(module).get("processor"))
    return [module, processor] if hasattr(processor, "__dict__") else [module]


def entry_point(owner: object) -> str:
    """The method that calling a module or a processor runs."""
    return "forward" if isinstance(owner, Module) and type(owner).forward is not Module.forward else "__call__"


def attributes(owner: object) -> dict[str, object]:
    """Those of a module or a processor that may affect what it computes."""
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING}
