"""Makes diffusers' image and video transformers faster: `cache_dit.enable_cache(pipe)`."""

from cache_dit import compat
from cache_dit.api import disable_cache, enable_cache, override, reset, summary
from cache_dit.caching.blocks.calibrators import (
    CalibratorConfig,
    DMDCalibratorConfig,
    FoCaCalibratorConfig,
    TaylorSeerCalibratorConfig,
)
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType, DBCacheConfig
from cache_dit.caching.blocks.prune import DBPruneConfig
from cache_dit.caching.layers import LayerCacheConfig
from cache_dit.caching.plans.calibrate import calibrate
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.samplers.sampler import wrap_sampler
from cache_dit.caching.scheduler import wrap_scheduler
from cache_dit.legacy import import_paths
from cache_dit.legacy.adapter import BlockAdapter, ForwardPattern, PatchFunctor
from cache_dit.legacy.families import BlockAdapterRegister, get_adapter, supported_pipelines
from cache_dit.legacy.labels import strify
from cache_dit.legacy.masks import steps_mask
from cache_dit.legacy.refresh import refresh_context
from cache_dit.legacy.settings import (
    cache_type,
    load_attn_backend_config,
    load_cache_config,
    load_configs,
    load_options,
    load_parallelism_config,
    load_quantize_config,
)
from cache_dit.legacy.translate import ParamsModifier
from cache_dit.legacy.tuning import set_attn_backend, set_compile_configs
from cache_dit.logger import init_logger
from cache_dit.models.paths import find_submodules
from cache_dit.models.registry import register
from cache_dit.optimize import QuantizeBackend, QuantizeConfig, quantize
from cache_dit.parallel import ParallelismBackend, ParallelismConfig, disable_parallelism, enable_parallelism
from cache_dit.tuning.compare import compare
from cache_dit.tuning.tune import tune

__version__ = "2.2.0"
version_tuple = tuple(map(int, __version__.split(".")[:3]))

NONE, DBCache, DBPrune = CacheType
Pattern_0, Pattern_1, Pattern_2, Pattern_3, Pattern_4, Pattern_5 = ForwardPattern

__all__ = [  # noqa: RUF022
    "enable_cache", "disable_cache", "override", "reset", "summary", "CacheStats", "calibrate", "Plan",
    "LayerCacheConfig", "enable_parallelism", "disable_parallelism", "ParallelismBackend", "ParallelismConfig",
    "wrap_sampler", "wrap_scheduler", "register", "find_submodules", "quantize", "QuantizeConfig", "QuantizeBackend",
    "compare", "tune",
    # The block cache, and the rest of cache-dit 1.5.3's names.
    "BasicCacheConfig", "DBCacheConfig", "DBPruneConfig", "CacheType", "NONE", "DBCache", "DBPrune", "cache_type",
    "CalibratorConfig", "DMDCalibratorConfig", "FoCaCalibratorConfig", "TaylorSeerCalibratorConfig", "ParamsModifier",
    "BlockAdapter", "BlockAdapterRegister", "get_adapter", "supported_pipelines", "PatchFunctor", "ForwardPattern",
    "Pattern_0", "Pattern_1", "Pattern_2", "Pattern_3", "Pattern_4", "Pattern_5", "refresh_context", "steps_mask",
    "load_attn_backend_config", "load_cache_config", "load_configs", "load_options", "load_parallelism_config",
    "load_quantize_config", "set_attn_backend", "set_compile_configs", "strify", "init_logger",
]  # fmt: skip
__getattr__ = import_paths.attribute

compat._maybe_patch_find_submodule()
