"""Context parallelism: each rank holds a shard of the tokens, which are exchanged inside attention."""
