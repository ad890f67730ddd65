"""One generation on several ranks. Four features, which know nothing of each other and share `comm/`:

- `context/` shards the tokens, and exchanges them inside attention;
- `cfg/` gives each half of the ranks one guidance branch;
- `vae/` shards a VAE's feature maps along their height;
- `fsdp` shards the weights.

`api`, `layout`, `components` and `pipeline` put them together. `user_code` has the rule for hooks and processors.
"""

from cache_dit.parallel.api import apply_config, config_of, disable_parallelism, enable_parallelism, prepare, shardable
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig

__all__ = [
    "ParallelismBackend",
    "ParallelismConfig",
    "apply_config",
    "config_of",
    "disable_parallelism",
    "enable_parallelism",
    "prepare",
    "shardable",
]
