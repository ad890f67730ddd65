"""Moved."""

from cache_dit.caching.bare.fingerprint import is_sharded_by_caller as is_sharded_by_caller
