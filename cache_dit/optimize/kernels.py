"""Try diffusers' attention backends on the tensors of one real attention."""

import importlib
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from cache_dit.models import attention
from cache_dit.models.tolerance import allclose
from cache_dit.optimize import outliers

_MOST_SCORES = 2**28  # for the math kernel, which holds one for every query and key


def is_lossy(name: str) -> bool:
    return "sage" in name or "fp8" in name


def exact_backends() -> list[str]:
    """Those whose packages are installed, but for any that fetches a kernel from the Hub or has to compile one."""
    found = []
    for name in attention.backends():
        if not is_lossy(name) and "hub" not in name and name != "flex":
            with suppress(attention.MissingBackendError):
                attention.check_installed(name)
                found.append(name)
    return found


@dataclass
class AttentionSample:
    """The default backend's result, and the arguments of `scaled_dot_product_attention` that gave it."""

    expected: Tensor
    query: Tensor  # [batch, heads, tokens, dim]
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def run(self, name: str) -> Tensor:
        dispatch: Any = importlib.import_module(attention.DISPATCH).dispatch_attention_fn
        q, k, v = (x.transpose(1, 2) for x in (self.query, self.key, self.value))
        options = self.attn_mask, self.dropout_p, self.is_causal, self.scale, self.enable_gqa
        return dispatch(q, k, v, *options, backend=attention.backends()[name]).transpose(1, 2)

    def error(self, name: str) -> float:
        """For a lossy backend: the error of the typical token."""
        return outliers.typical_error(self.run(name).flatten(0, 2), self.expected.flatten(0, 2))

    def seconds(self, name: str, may_mask: bool) -> float:
        """The best of a few runs, or infinity if the backend fails here or is not as exact as the default."""
        if name == "_native_math" and self.query[..., 0].numel() * self.key.shape[2] > _MOST_SCORES:
            return math.inf
        try:
            if not self._agrees(name) or (may_mask and not self._masked()._agrees(name)):
                return math.inf
            return min(self._time(name) for _ in range(3))
        except Exception:  # each kernel has its own way to refuse a device, a dtype or a mask
            return math.inf

    def _agrees(self, name: str) -> bool:
        return allclose(self.run(name), self.expected, margin=1 / 4)  # one operation, and not a whole model

    def _masked(self) -> "AttentionSample":
        """The same attention with padding among its keys, which some backends refuse and some ignore."""
        keys = torch.arange(self.key.shape[2], device=self.key.device)
        masked = replace(self, attn_mask=(keys % 3 == 0).expand(len(self.key), 1, 1, -1), is_causal=False)
        return replace(masked, expected=masked.run("native"))

    def _time(self, name: str) -> float:
        device = torch.get_device_module(self.query.device)
        device.synchronize()
        start = perf_counter()
        self.run(name)
        device.synchronize()
        return perf_counter() - start
