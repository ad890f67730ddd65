"""A VAE whose feature maps are sharded along their height."""
