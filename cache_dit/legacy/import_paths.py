"""The import paths of cache-dit 1.5.3 and of earlier releases, served without a file for each."""

import functools
import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from cache_dit import caching
from cache_dit.caching.runtime import stats
from cache_dit.legacy import unsupported

# cache-dit's packages, with their modules. Each offers all of its names that we have, or else a stand-in.
_PACKAGES = {
    "caching": "cache_interface cache_types forward_pattern load_configs params_modifier",
    "caching.block_adapters": "block_adapters block_registers",
    "caching.cache_adapters": "cache_adapter",
    "caching.cache_blocks": "pattern_0_1_2 pattern_3_4_5 pattern_base",
    "caching.cache_contexts": "cache_config cache_context cache_manager calibrators prune_config prune_manager",
    "caching.cache_contexts.calibrators": "base taylorseer",
    "caching.patch_functors": "functor_base",
    "compile": "utils",
    "distributed": "backend config",
    "parallelism": "backend config",
    "platforms": "platform",
    "quantization": "config",
    **dict.fromkeys(("envs", "metrics", "offload", "profiler", "utils"), ""),
}
_OLD = {*_PACKAGES, *(f"{package}.{name}" for package, names in _PACKAGES.items() for name in names.split())}
_HOMES = {  # of the names that the package itself does not export
    "current_platform": "legacy.platforms",
    "FakeDiffusionPipeline": "legacy.adapter",
    "CachedContextManager": "caching.blocks.decision",
    "CachedAdapter": "legacy.subclassing",
    **{f"CachedBlocks_Pattern_{name}": "legacy.subclassing" for name in ("Base", "0_1_2", "3_4_5")},
}
# Modules that show the whole contents of another.
_PATHS = {
    "caching.cache_contexts": "caching.blocks.config",
    "distributed": "parallel.config",
    "parallelism": "parallel.config",
    # Where release 2.0.0 defined public names.
    **{name: f"models.{name}" for name in ("paths", "registry")},
    **{f"caching.{name}": f"caching.plans.{name}" for name in ("calibrate", "plan")},
    **{f"legacy.{name}": f"caching.blocks.{name}" for name in ("calibrators", "prune")},
    "caching.config": "caching.blocks.config",
    "caching.rules": "caching.blocks.decision",
    # And release 2.1.0.
    **{f"caching.steps.{name}": f"caching.plans.{name}" for name in ("calibrate", "plan")},
    "caching.steps.sampler": "caching.samplers.sampler",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        known = package == "cache_dit" and (rest in _PATHS or rest in _OLD)
        return ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.partition(".")[2]
        if path in _PATHS:
            home = importlib.import_module(f"cache_dit.{_PATHS[path]}")
            vars(module).update({name: value for name, value in vars(home).items() if name[0] != "_"})
        if path in _OLD:
            vars(module)["__getattr__"] = functools.partial(_find, module.__name__)


def _find(module: str, name: str) -> Any:
    """What cache-dit's `module` has under this name: one of ours, an old module, or a stand-in."""
    package, path = sys.modules["cache_dit"], f"{module}.{name}".partition(".")[2]
    if path not in _PATHS and name in vars(package).get("__all__", ()):
        return vars(package)[name]
    if path in _PATHS or path in _OLD:
        return importlib.import_module(f"cache_dit.{path}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"cache_dit.{_HOMES[name]}"), name)
    if found := unsupported.stand_in(name):
        return found
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


attribute = functools.partial(_find, "cache_dit")  # the package's `__getattr__`
vars(caching)["__getattr__"] = functools.partial(_find, "cache_dit.caching")
sys.meta_path.append(_OldPaths())
sys.modules["cache_dit.summary"] = stats  # a real import would replace the function `cache_dit.summary` by the module
