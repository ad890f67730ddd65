"""Find a model's blocks from its structure alone, so also on the meta device."""

import re
from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from cache_dit import trees
from cache_dit.models import conventions, internals, registry
from cache_dit.models.paths import find_submodules


def find_stacks(model: nn.Module) -> dict[str, list[nn.Module]]:
    """The lists that hold the model's main blocks, by path: the registered ones, or else the heaviest."""
    model = trees.unwrapped(model)
    if paths := registry.lookup(model).blocks:
        return {path: blocks_at(model, path) for path in paths}
    families: dict[tuple[str, ...], dict[str, list[nn.Module]]] = defaultdict(dict)
    for path, blocks in _lists(model):
        words = re.findall(r"[a-z]+|\d+", path.lower())
        families[tuple(word for word in words if not conventions.matches("stack_part", word))][path] = blocks
    if not families:
        name = type(model).__name__
        raise ValueError(
            f"found no list of blocks in {name}. Say where they are:"
            f" cache_dit.register({name}, blocks='path.to.blocks.*')"
        )
    if len(families) == 1:
        return next(iter(families.values()))
    hints = internals.repeated_blocks(model)

    def rank(stacks: dict[str, list[nn.Module]]) -> tuple[bool, bool, int]:
        blocks = [trees.unwrapped(block) for stack in stacks.values() for block in stack]
        named = any(type(block).__name__ in hints for block in blocks)
        attends = any(conventions.matches("attention", name) for name, _ in blocks[0].named_modules())
        return named, attends, sum(map(_size, blocks))

    return max(families.values(), key=rank)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for stack in find_stacks(model).values() for block in stack]


def blocks_at(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules at `path`. A `ModuleList` gives its members, since it is never called itself."""
    found = find_submodules(trees.unwrapped(model), path)
    return [block for module in found for block in (module if isinstance(module, nn.ModuleList) else [module])]


def _size(block: nn.Module) -> int:
    weights = (p for part in trees.submodules(block) for p in internals.weight_table(part).values())
    return sum(p.numel() for p in weights if p is not None)


def _lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, list[nn.Module]]]:
    """The outermost lists of callable modules that have parts of their own."""
    for name, child in module.named_children():
        members = list(child.children())
        is_list = isinstance(child, nn.ModuleList | nn.Sequential | nn.ModuleDict)
        if is_list and members and all(_is_block(member) for member in members):
            # A path that ends at a Sequential names one block, since it can be called.
            yield prefix + name + (".*" if isinstance(child, nn.Sequential) else ""), members
        else:
            yield from _lists(child, f"{prefix}{name}.")


def _is_block(module: nn.Module) -> bool:
    return type(trees.unwrapped(module)).forward is not nn.Module.forward and any(
        child is not None for child in internals.child_table(module).values()
    )
