"""Whether programs and settings for cache-dit 1.5.3 give the same results."""
