"""Attention on one rank, by the kernel that one process would use. Tensors are [batch, tokens, heads, dim]."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from cache_dit.models import internals
from cache_dit.parallel.comm.errors import Unshardable

SDPA = "sdpa"  # in place of a backend's name, where a processor calls scaled_dot_product_attention itself
# The backends that only call scaled_dot_product_attention, and the kernel that each pins.
TORCH_BACKENDS = {
    SDPA: None,
    "native": None,
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "_native_math": SDPBackend.MATH,
}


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
        if self.backend in TORCH_BACKENDS:
            pinned = TORCH_BACKENDS[self.backend]
            with nullcontext() if pinned is None else sdpa_kernel(pinned):
                out, lse = _torch_with_lse(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, self.scale)
            return out.transpose(1, 2), lse.transpose(1, 2)
        if mask is not None or self.options:
            raise Unshardable(
                f"gives the {self.backend!r} attention backend a mask or options, which may not hold for a chunk of "
                "the keys; use ulysses_size alone, or the 'native' backend"
            )
        function = internals.attention_backends()[self.backend]
        heads_first = _lse_has_heads_first(self.backend, function, q.shape[3], q.dtype, q.device)
        out, lse = self._dispatch(q, k, v, None, {"return_lse": True})
        lse = lse.reshape(lse.shape[:3])
        return out, lse.transpose(1, 2) if heads_first else lse

    def _dispatch(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Mapping[str, object]) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        grouped = k.shape[2] != q.shape[2]
        return dispatch_attention_fn(q, k, v, mask, 0.0, False, self.scale, grouped, options, backend=self.backend)


@functools.cache
def _lse_has_heads_first(backend: str, function: object, dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Backends differ in whether they return the log-sum-exp, and in its layout, so each is tried once."""
    q, k, v = torch.randn(3, 1, 128, 2, dim, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    expected = (torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * dim**-0.5).logsumexp(-1).flatten()
    with_reason = f"uses the {backend!r} attention backend, which does not return the log-sum-exp that ring needs"
    refusal = Unshardable(f"{with_reason}; use ulysses_size alone")
    try:
        result = Kernel(backend)._dispatch(q, k, v, None, {"return_lse": True})
    except (ValueError, NotImplementedError, AttributeError) as error:  # some take the option and then trip over it
        raise refusal from error
    lse = result[1] if isinstance(result, tuple) else None
    if lse is None or lse.shape[:3] not in ((1, 2, 128), (1, 128, 2)):
        raise refusal
    heads_first = lse.shape[1] == 2
    if not ((lse if heads_first else lse.transpose(1, 2)).flatten() - expected).abs().max() < 0.2:  # sage is int8
        raise refusal
    return heads_first


def _torch_with_lse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> tuple[Tensor, Tensor]:
    """Only the kernels under scaled_dot_product_attention return the log-sum-exp. Here heads come before tokens."""
    q, aten, (tokens, dim) = q if q.stride(-1) == 1 else q.contiguous(), torch.ops.aten, q.shape[2:]
    scale, unseen = dim**-0.5 if scale is None else scale, None
    if mask is not None:
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask.logical_not(), -torch.inf)
        unseen = mask.isneginf().all(-1)  # kernels report 0 or NaN for a query with no key to see
        mask = mask.expand(-1, -1, -1, k.shape[2])
    if q.is_cuda:
        q, k, v = (F.pad(x, (0, -dim % 8)) if dim % 8 else x for x in (q, k, v))
        mask = None if mask is None else _aligned(mask).expand(*q.shape[:3], -1)
    choice = SDPBackend(torch._fused_sdp_choice(q, k, v, mask, scale=scale))
    if choice == SDPBackend.CUDNN_ATTENTION:
        out, lse = aten._scaled_dot_product_cudnn_attention(q, k, v, mask, True, scale=scale)[:2]
    elif choice == SDPBackend.EFFICIENT_ATTENTION:
        out, lse = aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, scale=scale)[:2]
    elif choice == SDPBackend.FLASH_ATTENTION and q.is_cpu:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=scale)
    elif choice == SDPBackend.FLASH_ATTENTION and mask is None:
        out, lse = aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[:2]
    else:
        wide = torch.promote_types(q.dtype, torch.float32)
        with torch.autocast(q.device.type, enabled=False):
            scores = q.to(wide) @ k.to(wide).mT * scale + (0 if mask is None else mask)
            out, lse = scores.softmax(-1) @ v.to(wide), scores.logsumexp(-1)
    out, lse = out.narrow(3, 0, dim), lse.flatten(2).narrow(2, 0, tokens)  # some kernels pad it, or add an axis
    if unseen is None:
        return out, lse
    return out.masked_fill(unseen.unsqueeze(3), 0), lse.masked_fill(unseen, -torch.inf)


def _aligned(mask: Tensor) -> Tensor:
    """CUDA's kernels want each row of a bias aligned in memory, and they scale it, which must not overflow."""
    keys = mask.shape[3]
    return F.pad(mask.clamp(min=torch.finfo(mask.dtype).min / 4), (0, -keys % 16)).contiguous().narrow(3, 0, keys)
