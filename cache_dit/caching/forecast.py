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


def line_weights(nodes: Sequence[float], at: float) -> list[float]:
    """Weights on the values at `nodes` that extend the line through the last two, damped, to `at`."""
    if len(nodes) < 2 or nodes[-1] == nodes[-2]:
        return [0.0] * (len(nodes) - 1) + [1.0]
    k = DAMPING * (at - nodes[-1]) / (nodes[-1] - nodes[-2])
    return [0.0] * (len(nodes) - 2) + [-k, 1 + k]


class LinearForecaster:
    """Extrapolates a tensor's last two values over the step number. `store` holds them, by step."""

    def __init__(self, store: MutableMapping[object, torch.Tensor] | None = None) -> None:
        self._store = {} if store is None else store
        self._sizes: dict[int, int] = {}  # reading the store can be a copy from the host

    def record(self, step: int, tensor: torch.Tensor) -> None:
        kept = [known for known in self._sizes if known < step][-1:]
        for known in self._sizes.keys() - kept:
            del self._store[known], self._sizes[known]
        self._store[step], self._sizes[step] = tensor.detach().clone(), tensor.nbytes

    def forecast(self, step: int) -> torch.Tensor:
        values = [self._store[known] for known in self._sizes]
        if not values[-1].is_floating_point():
            return values[-1].clone()
        return weighted_sum(line_weights(list(self._sizes), step), values).to(values[-1].dtype)

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.values())
