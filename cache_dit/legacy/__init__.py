"""cache-dit 1.5.3's names, as translations onto the block cache. `cache_dit.lazy` loads each on first use."""
