"""Which of a model's blocks are alike, which run custom code, and whether any of that has changed since the last call.

What diffusers' own blocks compute follows from their modules and settings. Custom code may depend on anything.
"""

import functools
import inspect
import itertools
import operator
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.models import internals

SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_LIBRARIES = {"torch", "diffusers", "accelerate", "peft", "torchao", "bitsandbytes", "optimum", "cache_dit"}
_BOOKKEEPING = hooks.MODULE_ATTRIBUTES - {"training"}
_FUNCTIONS = (FunctionType, MethodType, functools.partial)


class BlockKind(NamedTuple):
    description: tuple[object, ...]  # equal for blocks that may share a plan
    custom: bool


class Structure:
    """A model's kinds of block, hook tables and adapters. It holds the submodules, but not the model itself."""

    def __init__(self, model: Module, blocks: Iterable[Module]) -> None:
        self.kinds = {block: _kind(trees.unwrapped(block)) for block in blocks}
        self.block_of = {part: block for block in self.kinds for part in block.modules()}
        self.custom = any(kind.custom for kind in self.kinds.values())
        modules = list(model.modules())
        self.hook_tables = [table for m in modules for table in (m._forward_pre_hooks, m._forward_hooks)]
        self.hook_owners = [self.block_of.get(m) for m in modules for _ in range(2)]
        owners = [owner for part in self.block_of for owner in _with_processor(part)]
        processors = [owner for module in modules for owner in _with_processor(module)[1:]]
        self._adapters = [(vars(m), name) for m in modules[1:] for name in internals.LORA_STATE if name in vars(m)]
        self._adapters += [(vars(owner), "scale") for owner in processors if "scale" in vars(owner)]
        self._adapter_text = "", ""
        # Hot-swapping a LoRA changes nothing but its weights, all of them, so two layers are enough to tell.
        lora = [m.get_submodule("lora_B") for m in modules if "lora_B" in m._modules]
        self.lora_samples = lora[:1] + lora[-1:]
        custom = [
            owner
            for part, block in self.block_of.items()
            if self.kinds[block].custom
            for owner in _with_processor(part)
        ]
        self._functions = {function for owner in custom for function in _users_functions(owner)}
        self._held = {
            id(x): x for owner in custom for x in _attributes(owner).values() if type(x) is dict or _is_users_object(x)
        }
        self.probed_hooks: set[object] = set()  # see `UserHooks`

        # `is_current` runs at every call of the model, so it is a few loops in C over these flat lists.
        children: list[dict[str, Any]] = [m._modules for m in modules if type(m) is not nn.Linear]
        entries = [(table, name) for table in children for name in table]
        entries += [(vars(owner), name) for owner in owners for name in _compared(owner)]
        self._tables, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._values = list(map(dict.get, self._tables, self._names))
        self._sized = [*children, *map(vars, processors), *(v for v in self._values if type(v) is list)]
        self._sizes = list(map(len, self._sized))
        self._classes = {(type(owner), _entry_point(owner)) for owner in owners}
        self._methods = [getattr(*pair) for pair in self._classes]
        self._owners, self._types = owners, list(map(type, owners))

    def is_current(self) -> bool:
        return (
            all(map(operator.is_, map(dict.get, self._tables, self._names), self._values))
            and list(map(len, self._sized)) == self._sizes
            and list(map(type, self._owners)) == self._types
            and list(itertools.starmap(getattr, self._classes)) == self._methods
        )

    def switches(self) -> int:
        """A digest of the scalars that custom code can read from its closures, its globals and the objects it holds."""
        values = [*self._held.values(), *(value for function in self._functions for value in _read_by(function))]
        return hash(tuple(_scalars(value, depth=2) for value in values))

    def adapters(self) -> str:
        """A digest of which LoRAs and IP-Adapters are active, and at what scales, which no argument shows."""
        values = [table.get(name) for table, name in self._adapters]
        if (text := repr(values)) != self._adapter_text[0]:
            # diffusers multiplies a LoRA's scale before each call and divides it afterwards, which can round
            leaves = [(path, f"{x:.6g}" if type(x) in (int, float) else x) for path, x in trees.leaves(values)]
            digest = zlib.crc32(repr([leaf for leaf in leaves if isinstance(leaf[1], SCALARS)]).encode())
            self._adapter_text = text, f", adapters and their scales {digest:08x}" * bool(values)
        return self._adapter_text[1]


def is_library_code(code: object) -> bool:
    """Whether a function, hook or module comes from torch, diffusers or a library that they use.

    Under one of their decorators, such as `torch.no_grad()`, a user's function is still the user's.
    """
    while isinstance(code, functools.partial) or inspect.ismethod(code):
        code = code.func if isinstance(code, functools.partial) else code.__func__
    if not inspect.isfunction(code):
        return _in_library(code.__module__ if inspect.isbuiltin(code) else type(code).__module__)
    wrapped = vars(code).get("__wrapped__")
    return _in_library(code.__globals__.get("__name__")) and (wrapped is None or is_library_code(wrapped))


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def is_plain_linear(module: Module) -> bool:
    """An `nn.Linear`, or a quantiser's subclass of it."""
    return isinstance(module, nn.Linear) and not _is_custom(module)


def mutable_state(block: Module) -> tuple[object, ...]:
    """The plain values that a block's code could count its calls in, down into the objects that it holds."""
    return tuple(_settings(_attributes(owner), depth=2) for part in block.modules() for owner in _with_processor(part))


def _kind(block: Module) -> BlockKind:
    owners = [owner for part in block.modules() for owner in _with_processor(part)]
    custom, unread = any(map(_is_custom, owners)), _unread_numbers(block)
    parts: list[object] = [tuple(name for name, _ in block.named_modules())]
    for owner in owners:
        attributes = {
            name: value for name, value in _attributes(owner).items() if owner is not block or name not in unread
        }
        parts += type(owner), getattr(type(owner), _entry_point(owner)), _settings(attributes)
        tensors = {**attributes, **vars(owner).get("_buffers", {}), **vars(owner).get("_parameters", {})}
        names = tuple(name for name, value in tensors.items() if isinstance(value, torch.Tensor))
        parts.append(names)
        if custom:  # a trial holds for one table of positions, or one object's behaviour, and not for another's
            if isinstance(owner, nn.Embedding) or set(names) - {"weight", "bias"}:
                parts.append(id(block))
            objects = (value for value in attributes.values() if not isinstance(value, (*SCALARS, torch.Tensor)))
            parts += (
                id(value)
                for value in objects
                if not (is_library_code(value) or _is_plain(value) or id(value) in map(id, owners))
            )
    return BlockKind(tuple(parts), custom)


def _users_functions(owner: object) -> list[FunctionType]:
    code = [*vars(type(owner)).values(), getattr(type(owner), _entry_point(owner)), *vars(owner).values()]
    functions = (inspect.unwrap(getattr(x, "__func__", x)) for x in code if isinstance(x, (FunctionType, MethodType)))
    return [x for x in functions if isinstance(x, FunctionType) and not is_library_code(x)]


def _is_users_object(x: object) -> bool:
    return hasattr(x, "__dict__") and not isinstance(x, (ModuleType, Module, torch.Tensor)) and not is_library_code(x)


def _read_by(function: FunctionType) -> Iterator[object]:
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents


def _scalars(value: object, depth: int) -> object:
    """The scalars in `value`, down to `depth`. Lists are left out, as code that only watches appends to them."""
    if isinstance(value, SCALARS):
        return repr(value)
    if not depth or not (type(value) is dict or _is_users_object(value)):
        return None
    items = (
        value.values()
        if type(value) is dict
        else _read_by(value)
        if type(value) is FunctionType
        else vars(value).values()
    )
    return tuple(_scalars(item, depth - 1) for item in list(items))


def _is_custom(owner: object) -> bool:
    """A buffer with two axes counts too: it may be a table of positions, whose values decide whether a shard works."""
    buffers = () if isinstance(owner, nn.Linear) else vars(owner).get("_buffers", {}).values()
    if any(buffer is not None and buffer.ndim > 1 for buffer in buffers):
        return True
    functions = (value for value in _attributes(owner).values() if isinstance(value, _FUNCTIONS))
    code = [owner, getattr(type(owner), _entry_point(owner)), *functions]
    return not all(
        map(is_library_code, code + (internals.wrapped_forwards(owner) if isinstance(owner, Module) else []))
    )


def _entry_point(owner: object) -> str:
    return "forward" if isinstance(owner, Module) and type(owner).forward is not Module.forward else "__call__"


def _with_processor(module: Module) -> list[object]:
    """The module, and its attention processor, which need not be a module."""
    processor = vars(module).get("processor", module._modules.get("processor"))
    return [module, processor] if hasattr(processor, "__dict__") else [module]


def _attributes(owner: object) -> dict[str, object]:
    ignored = (internals.ATTENTION_BACKEND, internals.PARALLEL_CONFIG)
    return {name: value for name, value in vars(owner).items() if name not in _BOOKKEEPING and name not in ignored}


def _compared(owner: object) -> Iterator[str]:
    yield "forward"
    if type(owner) is not nn.Linear:  # most modules are, and they have no setting that matters
        yield from (name for name, value in _attributes(owner).items() if not trees.tensors(value))


def _is_plain(value: object) -> bool:
    return all(isinstance(leaf, SCALARS) for _, leaf in trees.leaves(value))


def _settings(value: object, depth: int = 0) -> object:
    """The scalars in `value`, in a form that can be hashed. Objects are entered down to `depth`."""
    if isinstance(value, SCALARS):
        return value
    if type(value) in (list, tuple) or type(value) is dict:
        items = value.items() if isinstance(value, dict) else enumerate(value)  # type: ignore[arg-type]
        entries = ((str(key), _settings(item, depth)) for key, item in items if depth or type(item) is not dict)
        return tuple(entry for entry in entries if entry[1] != ())
    enterable = not (is_library_code(value) or isinstance(value, torch.Tensor))
    return _settings(dict(getattr(value, "__dict__", {})), depth - 1) if depth and enterable else ()


def _unread_numbers(block: Module) -> set[str]:
    """The integers that a block stores but never reads, such as a `layer_id`. They do not set it apart."""
    cls: type = type(block)
    return {name for name, value in vars(block).items() if type(value) is int} - _names_used(cls)


@functools.cache
def _names_used(cls: type) -> set[str]:
    members = (member for base in cls.__mro__ for name, member in vars(base).items() if name != "__init__")
    codes = [inspect.unwrap(f).__code__ for m in members if inspect.isfunction(f := getattr(m, "fget", m))]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
