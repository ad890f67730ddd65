"""Stand-ins for attention and linear layers during trial runs. Both are cheap, and treat each token by itself."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from cache_dit.hooks import Call
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs
from cache_dit.parallel.context.attention.intercept import AttentionCall, Interceptor, intercepted_by

_WIDTH = 16  # of a random projection


class AttentionProbe(Interceptor):
    """Shows each attention call to `on_attention`, with its index, and answers it with its queries."""

    def __init__(self, on_attention: Callable[[int, AttentionCall], None]) -> None:
        super().__init__()
        self.on_attention = on_attention
        self.operations = self.attentions = 0

    def attend(self, call: AttentionCall) -> Tensor:
        with intercepted_by(None):
            self.on_attention(self.attentions, call)
        self.attentions += 1
        return call.query.clone(memory_format=torch.contiguous_format)

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        self.operations += 1
        return func(*args, **kwargs)


def linear_stand_in(call: Call) -> Tensor:
    """A random map of low rank in place of an `nn.Linear`.

    So a trial holds for any weights, and need not load them. Nor does it see a quantiser that takes its scale or its
    outliers from all the tokens, which on a shard changes only the rounding.
    """
    layer, (x, *_) = call.target, call.arguments.values()
    with intercepted_by(None):
        down, up = (_projection(n, x.dtype, x.device) for n in (layer.in_features, layer.out_features))
    return (x @ down * (layer.out_features / _WIDTH) ** 0.5) @ up.T


def sketch(x: Tensor) -> Tensor:
    """A few random projections of each token's features, which is enough to compare tokens and far smaller."""
    if x.ndim < 2 or x.shape[-1] <= _WIDTH or not x.is_floating_point():
        return x.clone()
    return x @ _projection(x.shape[-1], x.dtype, x.device)


def _projection(features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _random_matrix(features).to(device, dtype)


@functools.lru_cache(64)
def _random_matrix(features: int) -> Tensor:
    generator = torch.Generator().manual_seed(features)
    return torch.randn(features, _WIDTH, generator=generator, dtype=torch.float32, device="cpu") / features**0.5
