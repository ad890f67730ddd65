"""A user's processors, forwards and hooks under guidance parallelism, where a rank sees only some of the calls.

That is right for code that treats each call by itself, and for hooks that only watch. This notices the rest.
"""

import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.models import internals
from cache_dit.parallel.context.user_hooks import UserHooks
from cache_dit.parallel.user_code import SCALARS, Structure, is_library_code

PLAIN = (*SCALARS, enum.Enum)


class CustomCode:
    """The user's code in a model. The list holds until `structure` is no longer current."""

    def __init__(self, model: Module) -> None:
        self.structure = Structure(model, model.children())
        parts = list(model.modules())[1:]
        self.processors = [part.processor for part in parts if getattr(part, "processor", None) is not None]
        self._inside = [*{id(code): code for owner in parts + self.processors for code in _custom_in(owner)}.values()]
        self.edited = False  # whether a hook changed a value in the last call

    def custom(self, model: Module) -> list[object]:
        """The user's functions and objects that a call runs. TeaCache, for one, replaces the model's own `forward`."""
        return _custom_in(model) + self._inside

    @contextmanager
    def checking_state(self, model: Module, found: UserHooks) -> Iterator[None]:
        """Raises ValueError if code that affects the result has changed its own state during the `with` block."""
        compiled = found.found and any(map(hooks.is_compiled, model.modules()))  # a graph cannot call our wrapper
        entries = [] if compiled else [(table, key, table[key], hook, pre) for table, key, hook, _, pre in found.found]
        custom = self.custom(model)
        before = {id(code): _state(code) for code in (*custom, *(entry[3] for entry in entries))}
        editing: dict[int, object] = {}
        for table, key, installed, hook, is_pre_hook in entries:
            table[key] = functools.partial(_run_hook, installed, is_pre_hook, {id(hook): hook}, editing)
        try:
            yield
        finally:
            for table, key, installed, *_ in entries:
                if key in table:  # it may have removed itself
                    table[key] = installed
        self.edited = bool(editing)
        for code in (*custom, *editing.values()):
            if _state(code) != before[id(code)]:
                raise ValueError(
                    f"{name_of(code)} counts or remembers its calls, but with the "
                    "guidance branches shared out each rank sees only some of them; pass cfg_size=1"
                )


def name_of(code: object) -> str:
    return getattr(code, "__name__", type(code).__name__)


def _custom_in(owner: object) -> list[object]:
    """The user's own forwards on a module or processor. With any, or a class of the user's, the owner too."""
    found = [getattr(type(owner), "forward", None) or type(owner).__call__]
    found += internals.wrapped_forwards(owner) if isinstance(owner, Module) else []
    found += [inspect.unwrap(code) for code in found if hasattr(code, "__wrapped__")]
    custom = [code for code in found if not is_library_code(code)]
    return [owner, *custom] if custom or not is_library_code(owner) else []


def _run_hook(
    hook: Callable[..., object], is_pre_hook: bool, entry: dict[int, object], editing: dict[int, object],
    module: Module, *given: object,
) -> object:  # fmt: skip
    def versions() -> list[int]:
        return [x._version for x in trees.tensors(given).values() if type(x) is torch.Tensor and not x.is_inference()]

    replaceable, before = given[-1] if not is_pre_hook or len(given) == 1 else given, versions()
    result = hook(module, *given)
    old, new = ([id(x) for _, x in trees.leaves(tree)] for tree in (replaceable, result))
    if versions() != before or (result is not None and old != new):
        editing.update(entry)
    return result


def _state(code: object) -> list[object]:
    """The values that an object, or a function through its closure, defaults and globals, could keep a count in."""
    held: list[object] = []
    if isinstance(code, functools.partial):
        held, code = [code.args, code.keywords], code.func
    code = getattr(code, "__self__", code)
    if inspect.isfunction(code):
        names = inspect.getclosurevars(code)
        held += names.nonlocals, names.globals, code.__defaults__, code.__kwdefaults__
    held.append({name: x for name, x in getattr(code, "__dict__", {}).items() if name not in hooks.MODULE_ATTRIBUTES})
    return [(path, leaf if isinstance(leaf, PLAIN) else id(leaf)) for path, leaf in trees.leaves(held)]
