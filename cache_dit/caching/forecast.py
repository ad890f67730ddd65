"""Forecasts as weighted sums: scalars on the host, then one tensor expression."""

from collections.abc import Iterable, Sequence

import torch

_THINNED = 1024  # about this many numbers tell two tensors apart


def weighted_sum(weights: Iterable[float | torch.Tensor], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A fresh float32 tensor. A weight is a number, or a tensor with one for each sample. A 0 skips its term."""
    total = None
    for weight, tensor in zip(weights, tensors, strict=True):
        if not isinstance(weight, torch.Tensor) and not weight:
            continue
        if total is None:
            total = tensor * weight if tensor.dtype is torch.float32 else tensor.float().mul_(weight)
        elif isinstance(weight, torch.Tensor):
            total.addcmul_(tensor, weight)
        else:
            total.add_(tensor, alpha=weight)
    return torch.zeros_like(tensors[0], dtype=torch.float32) if total is None else total


def thinned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a few evenly spaced elements. The stride is odd, so that it meets every channel."""
    return tensor.flatten()[:: max(tensor.numel() // _THINNED, 8) | 1].clone()
