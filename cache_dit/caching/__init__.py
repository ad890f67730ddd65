"""The cache policies: whole steps, blocks and layers."""
