"""Measure settings on a user's own pipeline and requests (`compare`), and search for the fastest (`tune`)."""
