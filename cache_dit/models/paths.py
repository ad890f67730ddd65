"""Find submodules by paths such as `blocks.1:-1.attn*`."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from cache_dit.models.internals import child_table, unwrapped

_INDEX = re.compile(r"-?[0-9]+")
_SLICE = re.compile(r"(-?[0-9]+)?:(-?[0-9]+)?(?::(-?0*[1-9][0-9]*)?)?")


def find_submodules(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules at `path`, in the model's order, each once.

    Dots join the parts of a path. A part is a name, an index (`0`, `-1`), a slice (`1:3`), `*` or a glob pattern
    (`attn*`). `""` is the model, and a path that ends at a `ModuleDict` gives its values.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, such as pipe.transformer; got {type(model).__name__}")
    if not isinstance(path, str):
        raise TypeError(f"path must be a string, such as 'blocks.*.attn'; got {path!r}")
    found = [(type(unwrapped(model)).__name__, model)]
    for part in path.split(".") if path else ():
        parents, found = found, []
        for where, parent in parents:
            children = _select(parent, part)
            if children is None:
                raise ValueError(f"Cannot follow {path!r}: {_why_not(parent, part, where)}")
            found += [(f"{where}.{name}", child) for name, child in children if child is not None]
    return list({id(member): member for _, module in found for member in dict_values(module)}.values())


def is_plain_dict(module: object) -> bool:
    """Whether this is a `ModuleDict` that can only hold modules. A subclass with a `forward` is a layer like any."""
    return isinstance(module, nn.ModuleDict) and type(module).forward is nn.Module.forward


def dict_values(module: nn.Module) -> Iterator[nn.Module]:
    """The module itself or, for a `ModuleDict` (which is never called), its values at any depth."""
    if not is_plain_dict(module):
        yield module
        return
    for child in module.children():
        yield from dict_values(child)


def _select(parent: nn.Module, part: str) -> list[tuple[str, nn.Module | None]] | None:
    """The named children that one part picks, or None if the part is wrong here."""
    if child_table(parent).get(part) is not None:  # first, because a key may look like a slice or a pattern
        return [(part, child_table(parent)[part])]
    parent = unwrapped(parent)
    children = list(child_table(parent).items())
    if isinstance(parent, nn.ModuleList | nn.Sequential):
        if _INDEX.fullmatch(part):
            in_range = -len(children) <= int(part) < len(children)
            return [children[int(part)]] if in_range and children[int(part)][1] is not None else None
        if bounds := _SLICE.fullmatch(part):
            return children[slice(*(int(bound) if bound else None for bound in bounds.groups()))]
    if part == "*" and isinstance(parent, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        return children
    if isinstance(alias := getattr(parent, part, None), nn.Module):  # a property, or a wrapper's `__getattr__`
        return [(part, alias)]
    return [(name, child) for name, child in children if child is not None and fnmatchcase(name, part)] or None


def _why_not(parent: nn.Module, part: str, where: str) -> str:
    parent = unwrapped(parent)
    names = [name for name, child in child_table(parent).items() if child is not None]
    numbered = len(names) > 2 and names == [str(i) for i in range(len(names))]
    children = f"0 to {names[-1]}" if numbered else ", ".join(names)
    if hasattr(parent, part):
        fault = f"{part!r} in {where} is a {type(getattr(parent, part)).__name__}, not a module"
    else:
        fault = f"{part!r} matches nothing in {where}"
    return f"{fault}. Children of this {type(parent).__name__}: {children or 'none'}."
