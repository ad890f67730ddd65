"""Attention on one rank, by the kernel that one process would use. Tensors are [batch, tokens, heads, dim]."""

import functools
import itertools
import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from cache_dit.models import internals
from cache_dit.models.attention import SDPA, TORCH_BACKENDS
from cache_dit.models.tolerance import allclose
from cache_dit.parallel.comm.errors import Unshardable

# Of a log-sum-exp: batch, heads and queries. Kernels for packed sequences use the last.
_LAYOUTS = ("bhq", "bqh", "hbq")


class Kernel(NamedTuple):
    """One of diffusers' attention backends, with the arguments that are not tensors."""

    backend: str = SDPA
    scale: float | None = None
    options: Mapping[str, object] = {}  # the backend's own, such as `window_size`

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if self.backend != SDPA:
            return self._dispatch(q, k, v, mask, self.options)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale, enable_gqa=k.shape[1] != q.shape[1])
        return out.transpose(1, 2)

    def with_lse(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Attention, and each query's log-sum-exp as [batch, tokens, heads], by which ring merges its chunks."""
        scale = q.shape[3] ** -0.5 if self.scale is None else self.scale
        if self.backend in TORCH_BACKENDS:
            pinned = TORCH_BACKENDS[self.backend]
            with nullcontext() if pinned is None else sdpa_kernel(pinned):
                return _torch_with_lse(q, k, v, mask, scale)
        if mask is not None or self.options:
            raise Unshardable(
                f"gives the {self.backend!r} attention backend a mask or options, which may not hold for a chunk of "
                "the keys; use ulysses_size alone, or the 'native' backend"
            )
        return _checked(_Backend(self.backend, internals.attention_backends()[self.backend]), q, k, v, None, scale)

    def _dispatch(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Mapping[str, object]) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        grouped = k.shape[2] != q.shape[2]
        return dispatch_attention_fn(q, k, v, mask, 0.0, False, self.scale, grouped, options, backend=self.backend)


def check_ring(backend: str) -> None:
    """Raise Unshardable if ring cannot use this backend. It runs on this rank's GPU, wherever the model is now."""
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if backend not in TORCH_BACKENDS:
        x = torch.zeros(1, 128, 1, 64, dtype=dtype, device=device)
        Kernel(backend).with_lse(x, x, x, None)


class _Backend(NamedTuple):
    """One of diffusers' backends, asked for the log-sum-exp, in the form of torch's kernels: heads before tokens."""

    name: str
    function: object  # so that another under the same name is tried anew

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        options = {"return_lse": True, "return_attn_probs": True}  # diffusers passes on the one that a backend takes
        out, lse = Kernel(self.name, scale)._dispatch(q, k, v, None, options)
        return out.transpose(1, 2), lse


_Fused = internals.FusedAttention | _Backend


def _checked(
    kernel: _Fused, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Run a kernel, and return its log-sum-exp as a natural logarithm, in our layout."""
    layout, factor = _lse_form(kernel, q.shape[3], q.dtype, q.device)
    out, lse = kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scale)
    return out.transpose(1, 2), _arranged(lse, layout, q) * factor


def _arranged(lse: Tensor, layout: str, q: Tensor) -> Tensor:
    sizes = [-1 if axis == "q" else q.shape["bqh".index(axis)] for axis in layout]  # some kernels pad the queries
    return lse.reshape(sizes).permute(*map(layout.index, "bqh")).narrow(1, 0, q.shape[1])


@functools.cache
def _lse_form(kernel: _Fused, dim: int, dtype: torch.dtype, device: torch.device) -> tuple[str, float]:
    """Kernels differ in whether they return the log-sum-exp, in its layout and in its base, so each is tried once."""
    q, k, v = torch.randn(3, 2, 64, 3, dim, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    scale = 2 * dim**-0.5  # which sets the queries' values well apart
    expected = (torch.einsum("bqhd,bkhd->bqhk", q.float(), k.float()) * scale).logsumexp(-1)
    cause = None
    try:
        lse = kernel(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, scale)[1]
        for layout, factor in itertools.product(_LAYOUTS, (1, math.log(2))):
            if allclose(_arranged(lse, layout, q) * factor, expected, torch.float16):  # sage computes in 8 bits
                return layout, factor
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:  # some take the option and then trip over it
        cause = error
    raise Unshardable(
        f"uses the {getattr(kernel, 'name', 'native')!r} attention backend, which does not return the "
        "log-sum-exp that ring needs; use ulysses_size alone"
    ) from cause


def _torch_with_lse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Only the kernels under scaled_dot_product_attention return the log-sum-exp."""
    q, dim, unseen = q if q.stride(-1) == 1 else q.contiguous(), q.shape[3], None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask.logical_not(), -torch.inf)
        unseen = mask.isneginf().all(-1).mT  # kernels report 0 or NaN for a query with no key to see
        mask = mask.expand(-1, -1, -1, k.shape[1])
    if q.is_cuda:
        q, k, v = (F.pad(x, (0, -dim % 8)) if dim % 8 else x for x in (q, k, v))
        mask = None if mask is None else _aligned(mask).expand(len(q), q.shape[2], q.shape[1], -1)
    if kernel := internals.fused_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, scale):
        out, lse = _checked(kernel, q, k, v, mask, scale)
    else:
        q, k, v = (x.transpose(1, 2).to(torch.promote_types(q.dtype, torch.float32)) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            scores = q @ k.mT * scale + (0 if mask is None else mask)
            out, lse = (scores.softmax(-1) @ v).transpose(1, 2), scores.logsumexp(-1).mT
    out = out.narrow(3, 0, dim)
    if unseen is None:
        return out, lse
    return out.masked_fill(unseen.unsqueeze(3), 0), lse.masked_fill(unseen, -torch.inf)


def _aligned(mask: Tensor) -> Tensor:
    """CUDA's kernels want each row of a bias aligned in memory, and they scale it, which must not overflow."""
    keys = mask.shape[3]
    return F.pad(mask.clamp(min=torch.finfo(mask.dtype).min / 4), (0, -keys % 16)).contiguous().narrow(3, 0, keys)
