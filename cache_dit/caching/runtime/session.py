"""Moved."""

import sys

from cache_dit.caching import session

sys.modules[__name__] = session
