"""Context parallelism: each rank holds a share of the tokens, and they meet in attention."""

from cache_dit.parallel.api import apply_config, config_of, disable_parallelism, enable_parallelism, shardable
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig

__all__ = [
    "ParallelismBackend",
    "ParallelismConfig",
    "apply_config",
    "config_of",
    "disable_parallelism",
    "enable_parallelism",
    "shardable",
]
