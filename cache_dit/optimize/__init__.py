"""Make a computed step faster: compilation, quantisation and the attention backend. Nothing here skips any work."""

from cache_dit.optimize.api import applied, available, check, named_backend, notes, prepare, quantize, temporarily, undo
from cache_dit.optimize.config import QuantizeBackend, QuantizeConfig

__all__ = [
    "QuantizeBackend",
    "QuantizeConfig",
    "applied",
    "available",
    "check",
    "named_backend",
    "notes",
    "prepare",
    "quantize",
    "temporarily",
    "undo",
]
