"""Take over a block's attention calls, whether they go through diffusers' backends or straight to torch."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cache_dit.models import internals
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs
from cache_dit.parallel.context.attention.kernels import SDPA, Kernel


class AttentionCall(NamedTuple):
    """Queries, keys and values are [batch, tokens, heads, dim], and a mask has four axes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    kernel: Kernel


class Interceptor(TorchFunctionMode):
    """Gets this thread's calls of diffusers' backends while it is `current.interceptor`, and torch's while entered."""

    def attend(self, call: AttentionCall) -> Tensor:
        raise NotImplementedError

    def run(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """Any other torch function."""
        return func(*args, **kwargs)

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func is Tensor.unflatten:  # under a mode, torch.compile cannot trace the method
            func = torch.unflatten
        if current.interceptor is None:
            return func(*args, **(kwargs or {}))
        if func is internals.TORCH_SDPA:
            out = self.attend(_attention_call(SDPA, {}, *args, **(kwargs or {})))
            return self.run(torch.transpose, (out, 1, 2), {})
        return self.run(func, args, kwargs or {})


class _Current(threading.local):  # torch.compile can read this, but not a ContextVar
    def __init__(self) -> None:
        self.interceptor: Interceptor | None = None


current = _Current()


@contextmanager
def intercepted_by(interceptor: Interceptor | None) -> Iterator[None]:
    """None pauses the one that is current."""
    before, current.interceptor = current.interceptor, interceptor
    try:
        yield
    finally:
        current.interceptor = before


def _attention_call(
    backend: str,
    options: Mapping[str, object],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> AttentionCall:
    if is_causal or dropout_p:
        raise Unshardable("uses causal attention" if is_causal else "uses dropout in attention")
    if query.ndim != 4 or key.shape != value.shape:
        raise Unshardable("does not give attention keys and values of one shape, with axes for batch and heads")
    if options.get("return_lse") or not (attn_mask is None or isinstance(attn_mask, Tensor)):
        raise Unshardable(f"asks the {backend!r} attention backend for its log-sum-exp, or gives it a block mask")
    if backend == SDPA:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    if attn_mask is not None:
        if backend != SDPA and attn_mask.ndim == 2 and attn_mask.shape[0] == query.shape[0]:  # [batch, keys]
            attn_mask = attn_mask[:, None, None]
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)]
    return AttentionCall(query, key, value, attn_mask, Kernel(backend, scale, options))


_STANDARD = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


@functools.cache
def _routed(backend: str, function: Function) -> Function:
    def routed(*args: object, **kwargs: object) -> object:
        interceptor = current.interceptor
        if interceptor is None or args:  # diffusers passes keywords only
            return function(*args, **kwargs)
        standard: Kwargs = {name: value for name, value in kwargs.items() if name in _STANDARD}
        options = {name: value for name, value in kwargs.items() if name not in (*_STANDARD, internals.PARALLEL_CONFIG)}
        return interceptor.attend(_attention_call(backend, options, **standard))

    return routed


class _Routing:
    """While a sharded model runs, each of diffusers' backends first asks for the thread's interceptor.

    The table of backends is global, so a thread with no interceptor passes through, and the last to leave restores it.
    """

    def __init__(self) -> None:
        self.lock, self.users = threading.Lock(), 0
        self.originals: dict[Callable[..., object], Callable[..., object]] = {}

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            for name, function in (table := internals.attention_backends()).items():
                if function not in self.originals:
                    table[name] = _routed(str.__str__(name), function)
                    self.originals[table[name]] = function

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                table = internals.attention_backends()
                table.update({name: self.originals.get(function, function) for name, function in table.items()})
                self.originals.clear()


routing = _Routing()
