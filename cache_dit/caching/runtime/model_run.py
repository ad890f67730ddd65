"""Moved."""

from cache_dit.caching.bare.model_run import ModelRun as ModelRun
from cache_dit.caching.bare.run import BARE as BARE
