"""Which of a model's blocks are alike, where it has foreign code, and whether any of that has changed since."""

import functools
import inspect
import itertools
import operator
import zlib
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn import Module

from cache_dit import trees
from cache_dit.models import internals
from cache_dit.models.user_code import attributes, entry_point, foreign_code, is_library_code, with_processor

SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)
Kind = tuple[object, ...]  # equal for blocks that may share a plan


class Structure:
    """A model's blocks, hooks and adapters. It holds the submodules, but not the model itself."""

    def __init__(self, model: Module, blocks: Iterable[Module]) -> None:
        self.blocks, modules = list(blocks), list(model.modules())
        self.parts = modules[1:]
        self.block_of = {part: block for block in self.blocks for part in block.modules()}
        self.foreign = {block: name for part, block in self.block_of.items() if (name := foreign_code(part))}
        self._outside = [part for part in self.parts if part not in self.block_of]
        self._weights = [*filter(None, map(internals.weight_table, modules))]
        self._hooks = [table for module in modules for table in internals.hook_tables(module)]
        self.processors = [owner for module in modules for owner in with_processor(module)[1:]]
        self._adapters = [(vars(m), name) for m in self.parts for name in internals.LORA_STATE if name in vars(m)]
        self._adapters += [(vars(owner), "scale") for owner in self.processors if "scale" in vars(owner)]
        self._adapter_text = "", ""
        # Hot-swapping a LoRA changes nothing but its weights, all of them, so two layers are enough to tell.
        lora = [m.get_submodule("lora_B") for m in modules if "lora_B" in internals.child_table(m)]
        self.lora_samples = lora[:1] + lora[-1:]

        # `is_current` runs at every call of the model, so it is a few loops in C over these flat lists.
        self._owners = [owner for part in self.block_of for owner in with_processor(part)]
        children = [internals.child_table(m) for m in modules if type(m) is not nn.Linear]
        entries = [(table, name) for table in children for name in table]
        entries += [(vars(owner), name) for owner in self._owners for name in _watched(owner)]
        self._tables, self._names = [table for table, _ in entries], [name for _, name in entries]
        self._values = list(map(dict.get, self._tables, self._names))
        lists = (value for value in self._values if type(value) is list)
        self._sized = [*children, *map(vars, filter(is_library_code, self.processors)), *lists]
        self._sizes, self._types = list(map(len, self._sized)), list(map(type, self._owners))
        self._classes = {(type(owner), entry_point(owner)) for owner in self._owners}
        self._methods = [getattr(*pair) for pair in self._classes]

    @functools.cached_property
    def kinds(self) -> dict[Module, Kind]:
        """Of the blocks that a trial can vouch for."""
        own = {*self.foreign, *(block for part, block in self.block_of.items() if _has_table(part))}
        return {block: _kind(trees.unwrapped(block)) for block in self.blocks if block not in own}

    @functools.cached_property
    def by_block(self) -> "dict[Module, Structure]":
        return {block: Structure(block, [block]) for block in self.blocks}

    def is_current(self) -> bool:
        return (
            all(map(operator.is_, map(dict.get, self._tables, self._names), self._values))
            and list(map(len, self._sized)) == self._sizes
            and list(map(type, self._owners)) == self._types
            and list(itertools.starmap(getattr, self._classes)) == self._methods
        )

    def writes(self) -> int:
        """How many writes into its weights torch has counted."""
        return sum(internals.write_count(x) for table in self._weights for x in table.values() if x is not None)

    def has_foreign_code(self, model: Module) -> bool:
        return bool(self.foreign or self.hooked() or any(map(foreign_code, (model, *self._outside))))

    def hooked(self) -> set[int]:
        """The modules that now have foreign forward hooks, by their place in `model.modules()`."""
        if any(not is_library_code(hook) for table in internals.hook_tables(None) for hook in table.values()):
            return set(range(1 + len(self.parts)))
        in_use = itertools.compress(enumerate(self._hooks), self._hooks)
        return {index // 2 for index, table in in_use if not all(map(is_library_code, table.values()))}

    def adapters(self) -> str:
        """A digest of which LoRAs and IP-Adapters are active, and at what scales, which no argument shows."""
        values = [table.get(name) for table, name in self._adapters]
        if (text := repr(values)) != self._adapter_text[0]:
            # diffusers multiplies a LoRA's scale before each call and divides it afterwards, which can round
            leaves = [(path, f"{x:.6g}" if type(x) in (int, float) else x) for path, x in trees.leaves(values)]
            digest = zlib.crc32(repr([leaf for leaf in leaves if isinstance(leaf[1], SCALARS)]).encode())
            self._adapter_text = text, f", adapters and their scales {digest:08x}" * bool(values)
        return self._adapter_text[1]


def settings_of(module: Module) -> list[object]:
    """What decides a layer's result besides its weights: its code, and settings such as `padding_mode`."""
    return [foreign_code(module), *((type(x).__name__, _settings(attributes(x))) for x in with_processor(module))]


def _has_table(module: Module) -> bool:
    """A buffer with two axes may be a table of positions. No trial can vouch for what its values will be."""
    return not isinstance(module, nn.Linear) and any(buffer.ndim > 1 for buffer in module.buffers(recurse=False))


def _watched(owner: object) -> list[str]:
    """The attributes in which a change calls for another look."""
    if type(owner) is nn.Linear:  # most modules are, and they have no setting that matters
        return ["forward"]
    settings = attributes(owner) if is_library_code(owner) else {}  # foreign code stays foreign
    bases = (base for base in type(owner).__mro__ if base not in Module.__mro__)
    methods = (name for base in bases for name in vars(base) if name[:2] != "__")  # an instance may get its own
    return ["forward", *methods, *(name for name, value in settings.items() if not trees.tensors(value))]


def _kind(block: Module) -> Kind:
    """A block's classes, code and settings, less the integers that it never reads, such as a `layer_id`."""
    cls: type = type(block)
    unread = {name for name, value in vars(block).items() if type(value) is int} - _names_used(cls)
    parts: list[object] = [name for name, _ in (*block.named_modules(), *block.named_parameters())]
    parts += (name for name, _ in block.named_buffers())
    for owner in (owner for part in block.modules() for owner in with_processor(part)):
        own = {name: value for name, value in attributes(owner).items() if owner is not block or name not in unread}
        parts += type(owner), getattr(type(owner), entry_point(owner)), _settings(own)
    return tuple(parts)


def _settings(value: object) -> object:
    """The scalars in `value` and its lists, and where it has tensors, in a form that can be hashed."""
    if type(value) not in (list, tuple, dict):
        return value if isinstance(value, SCALARS) else Ellipsis if isinstance(value, torch.Tensor) else ()
    items = value.items() if isinstance(value, dict) else enumerate(value)  # type: ignore[arg-type]
    entries = ((str(key), _settings(item)) for key, item in items if type(item) is not dict)
    return tuple(entry for entry in entries if entry[1] != ())


@functools.cache
def _names_used(cls: type) -> set[str]:
    members = (member for base in cls.__mro__ for name, member in vars(base).items() if name != "__init__")
    codes = [inspect.unwrap(f).__code__ for m in members if inspect.isfunction(f := getattr(m, "fget", m))]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}
