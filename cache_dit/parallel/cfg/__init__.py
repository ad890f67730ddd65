"""CFG parallelism: two groups of ranks compute the guidance branches at the same time."""
