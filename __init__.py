"""What ComfyUI imports from a clone of this repository in its `custom_nodes`. The package itself is in `cache_dit/`."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

_SPEC = importlib.util.spec_from_file_location("cache_dit", Path(__file__).parent / "cache_dit" / "__init__.py")


def __getattr__(name: str) -> object:
    """Only ComfyUI asks for these, so a tool that takes the repository for a package loads nothing."""
    if name not in ("NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"):
        raise AttributeError(name)
    return getattr(_node_module(), name)


@functools.cache
def _node_module() -> ModuleType:
    """The node, from this clone. Other nodes may use PyPI's `cache_dit`, so the name is only borrowed.

    The package's `__init__` is not run: the node needs no diffusers, and must not patch it.
    """
    others = _take_modules()
    try:
        sys.modules["cache_dit"] = importlib.util.module_from_spec(_SPEC)
        return importlib.import_module("cache_dit.caching.samplers.comfyui")
    finally:
        _take_modules()
        sys.modules.update(others)


def _take_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "cache_dit"}


if __name__ == "cache_dit":  # a clone of that name hides the package from a program in the folder above it
    sys.modules[__name__] = importlib.util.module_from_spec(_SPEC)
    _SPEC.loader.exec_module(sys.modules[__name__])
