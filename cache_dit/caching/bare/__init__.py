"""Read a loop from the calls of a bare model, which no pipeline call surrounds."""
