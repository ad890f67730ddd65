"""Attention over all ranks: taking over the call, the exchange, and the kernel on each rank."""
