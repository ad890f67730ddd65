"""What every parallel feature shares: the groups of ranks, sharded tensors, and agreement between the ranks."""

from cache_dit.parallel.comm import operations  # noqa: F401  it fills the sharded tensor's table
