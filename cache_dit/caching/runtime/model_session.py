"""Moved."""

from cache_dit.caching.bare.session import ModelSession as ModelSession
