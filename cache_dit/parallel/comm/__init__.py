"""What every parallel feature shares: the groups of ranks, their shards, and agreement between them."""
