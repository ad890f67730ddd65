"""Forecasts as weighted sums: scalars on the host, then one tensor expression."""

from collections.abc import Iterable, MutableMapping, Sequence

import torch

DAMPING = 0.75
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


class LinearForecaster:
    """Extends the line through a tensor's last two values, damped. `store` holds them, by step."""

    def __init__(self, store: MutableMapping[object, torch.Tensor] | None = None) -> None:
        self._store = {} if store is None else store
        self._sizes: dict[int, int] = {}  # reading the store can be a copy from the host

    def record(self, step: int, tensor: torch.Tensor) -> None:
        kept = [known for known in self._sizes if known < step][-1:]
        for known in self._sizes.keys() - kept:
            del self._store[known], self._sizes[known]
        self._store[step], self._sizes[step] = tensor.detach().clone(), tensor.nbytes

    def forecast(self, step: int) -> torch.Tensor:
        steps, values = list(self._sizes), [self._store[known] for known in self._sizes]
        if len(values) == 1 or not values[-1].is_floating_point():
            return values[-1].clone()
        k = DAMPING * (step - steps[1]) / (steps[1] - steps[0])
        return weighted_sum([-k, 1 + k], values).to(values[-1].dtype)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())
