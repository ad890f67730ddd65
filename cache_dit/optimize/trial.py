"""Run a model once more on a call's real arguments, to look inside: past caches, parallelism, graphs and hooks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from cache_dit import hooks, trees
from cache_dit.hooks import Call, Handler, HookOrder
from cache_dit.models import attention, internals


class SeenEnough(Exception):
    """A watcher raises it to end the trial."""


class Watch(TorchFunctionMode):
    """Shows `see` the result and the arguments of each call of one torch function, in this thread."""

    def __init__(self, function: Callable[..., object], see: Callable[..., None]) -> None:
        super().__init__()
        self.function, self.see = function, see

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = func(*args, **kwargs or {})
        if func is self.function:
            self.see(result, *args, **kwargs or {})
        return result


def run(call: Call, watchers: Mapping[Module, Handler]) -> str | None:
    """Make the trial, with a watcher around each of these submodules. Returns why it could not be made, if so."""
    model = call.target
    if cache := internals.diffusers_cache(model):
        return f"diffusers' {cache} would count it as a step"

    def forward(inner: Call) -> object:
        module = trees.unwrapped(inner.target)
        plain = Call(module, inner.args, inner.kwargs, module.forward)
        with suppress(*[SeenEnough] * (module is model)):
            return watchers.get(module, Call.__call__)(plain)
        return None

    def enter(inner: Call) -> object:
        def proceed(*args: object, **kwargs: object) -> object:
            return forward(Call(inner.target, args, kwargs, inner.proceed))

        gather = hooks.attached(inner.target, HookOrder.WEIGHTS) or Call.__call__
        return gather(Call(inner.target, inner.args, inner.kwargs, proceed))

    try:
        with _leaving_no_trace(model), hooks.scoped(HookOrder.TRIAL, dict.fromkeys(trees.submodules(model), enter)):
            args, kwargs = _copied((call.args, call.kwargs))
            model(*args, **kwargs)
    except Exception as error:  # if the arguments are at fault, the call itself will say so
        return first_line(error)
    return None


def _copied(arguments: Any) -> Any:
    """A model may write into its arguments, such as a K/V cache."""
    tensors = {id(x): x.clone() for x in trees.tensors(arguments).values()}
    return copy.deepcopy(arguments, tensors)


@contextmanager
def _leaving_no_trace(model: Module) -> Iterator[None]:
    """Attention processors get their attributes back, since some count their calls."""
    before = [(processor, dict(vars(processor))) for processor in attention.processors(model)]
    devices = {x.device for x in model.parameters() if x.is_cuda}
    try:
        with torch.no_grad(), torch.random.fork_rng(devices):
            yield
    finally:
        for processor, attributes in before:
            vars(processor).update(attributes)
            for name in vars(processor).keys() - attributes.keys():
                del vars(processor)[name]


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}".rstrip(".: ")
