"""What takes the place of attention and linear layers in a trial. Both are cheap, and treat each token by itself."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cache_dit import trees
from cache_dit.hooks import Call
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs
from cache_dit.parallel.context.attention.intercept import AttentionCall, Interceptor, intercepted_by

_WIDTH = 16  # of a random projection
_BRANCHES = {"__bool__", "__int__", "__float__", "__index__", "item", "equal", "allclose", "is_nonzero"}
_SELECTIONS = {"tolist", "numpy", "nonzero", "argwhere"}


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


class SourceProbe(AttentionProbe):
    """Also follows which arguments each tensor comes from. The path () stands for any other, such as a weight."""

    def __init__(self, on_attention: Callable[[int, AttentionCall], None], arguments: trees.Arguments) -> None:
        super().__init__(on_attention)
        self.sources = WeakIdKeyDictionary(
            {x.untyped_storage(): {path} for path, x in trees.tensors(arguments).items()}
        )
        self.mask_sources: list[tuple[trees.Path, ...] | None] = []  # of each attention, if they are arguments only

    def attend(self, call: AttentionCall) -> Tensor:
        paths = self._sources_of(call.mask)
        self.mask_sources.append(None if () in paths else tuple(paths))
        return super().attend(call)

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        paths, name = self._sources_of((args, kwargs)), getattr(func, "__name__", "")
        # A trial holds only for the path that it took. Routing tokens to experts selects too, but by weights.
        if paths - {()} and (name in _BRANCHES or (name in _SELECTIONS and () not in paths)):
            raise Unshardable(f"decides what to compute from its inputs' values (it calls {name.strip('_')})")
        result = func(*args, **kwargs)
        for x in trees.tensors(args[0] if name == "__setitem__" else result).values():
            self.sources[x.untyped_storage()] = paths
        return result

    def _sources_of(self, tree: object) -> set[trees.Path]:
        return {path for x in trees.tensors(tree).values() for path in self.sources.get(x.untyped_storage(), [()])}


def random_linear(call: Call) -> Tensor:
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


@functools.lru_cache(64)
def _projection(features: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    matrix = torch.randn(features, _WIDTH, generator=torch.Generator().manual_seed(features), device="cpu")
    return (matrix / features**0.5).to(device, dtype)
