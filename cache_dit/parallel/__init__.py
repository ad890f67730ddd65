"""One generation on several ranks. Four features, which know nothing of each other and share `comm/`:

- `context/` shards the tokens, and exchanges them inside attention;
- `cfg/` gives each half of the ranks one guidance branch;
- `vae/` shards a VAE's feature maps along their height;
- `fsdp` shards the weights.

`api`, `layout`, `components` and `pipeline` put them together. `inspection`, `structure` and `monitor` tell them about
a model. `context/foreign.py` has the rule for users' hooks and processors.
"""

from cache_dit.parallel.api import (
    check_attention_backend,
    config_of,
    disable_parallelism,
    enable_parallelism,
    group_of,
    prepare,
    shardable,
    temporarily,
)
from cache_dit.parallel.comm.errors import RanksLost
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig

__all__ = [
    "ParallelismBackend",
    "ParallelismConfig",
    "RanksLost",
    "check_attention_backend",
    "config_of",
    "disable_parallelism",
    "enable_parallelism",
    "group_of",
    "prepare",
    "shardable",
    "temporarily",
]
