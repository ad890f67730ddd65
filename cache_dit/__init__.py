"""Make diffusers transformers fast."""

__version__ = "2.0.0"
