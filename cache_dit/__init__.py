"""Caching and context parallelism for diffusers' image and video transformers: `cache_dit.enable_cache(pipe)`."""

from cache_dit import compat
from cache_dit.api import disable_cache, enable_cache, reset, summary
from cache_dit.caching.calibrate import calibrate
from cache_dit.caching.config import BasicCacheConfig, CacheType, DBCacheConfig
from cache_dit.caching.layers import LayerCacheConfig
from cache_dit.caching.plan import Plan
from cache_dit.parallel import ParallelismBackend, ParallelismConfig, disable_parallelism, enable_parallelism
from cache_dit.paths import find_submodules
from cache_dit.registry import register
from cache_dit.summary import CacheStats

__version__ = "2.0.0"

__all__ = [
    "BasicCacheConfig",
    "CacheStats",
    "CacheType",
    "DBCacheConfig",
    "LayerCacheConfig",
    "ParallelismBackend",
    "ParallelismConfig",
    "Plan",
    "calibrate",
    "disable_cache",
    "disable_parallelism",
    "enable_cache",
    "enable_parallelism",
    "find_submodules",
    "register",
    "reset",
    "summary",
]

compat._maybe_patch_find_submodule()
