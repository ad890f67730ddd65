"""Time and memory on several ranks."""
