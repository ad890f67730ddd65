"""Find how a block's arguments split across ranks, and verify that by trial runs on random inputs."""
