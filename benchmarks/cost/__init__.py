"""Time and memory on one device."""
