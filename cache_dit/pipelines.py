"""Stand in front of one pipeline's calls, and find the models that it denoises with."""

import functools
import re
from typing import Any

from torch.nn import Module

from cache_dit.gates import Handler, Layer, chain

_HANDLERS = "_cache_dit_handlers"
_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\d+)?|prior")


def denoisers(target: Any) -> dict[str, Module]:
    """The transformers or UNets of a pipeline, by attribute name. A bare model is its own."""
    if isinstance(target, Module) and not is_pipeline(target):
        return {"transformer": target}
    found = {name: part for name, part in parts(target).items() if _DENOISER.fullmatch(name)}
    if not found or not callable(target) or isinstance(target, type):
        raise TypeError(
            f"expected a pipeline with a transformer or unet, or a torch.nn.Module; got {type(target).__name__}"
        )
    return found


def parts(pipe: Any) -> dict[str, Module]:
    """The modules that a pipeline holds, in alphabetical order."""
    held = {**getattr(pipe, "__dict__", {}), **getattr(pipe, "_modules", {})}
    return {name: held[name] for name in sorted(held) if isinstance(held[name], Module)}


def is_pipeline(target: Any) -> bool:
    """Some servers' pipelines are modules too; their scheduler gives them away."""
    return not isinstance(target, Module) or (hasattr(target, "scheduler") and hasattr(target, "transformer"))


def attach(pipe: Any, layer: Layer, handler: Handler) -> None:
    """Send every call of this pipeline through `handler`. Copies of the pipeline keep it if `handler.portable`."""
    if _HANDLERS not in vars(pipe):
        pipe.__class__ = _gated_class(own_class(pipe))
    vars(pipe)[_HANDLERS] = {**vars(pipe).get(_HANDLERS, {}), layer: handler}


def detach(pipe: Any, layer: Layer) -> None:
    if attached(pipe, layer) is None:
        return
    vars(pipe)[_HANDLERS] = {other: handler for other, handler in vars(pipe)[_HANDLERS].items() if other != layer}
    if not vars(pipe)[_HANDLERS]:
        del vars(pipe)[_HANDLERS]
        pipe.__class__ = own_class(pipe)


def attached(pipe: Any, layer: Layer) -> Handler | None:
    return vars(pipe).get(_HANDLERS, {}).get(layer)


def namesake(cls: type, **members: Any) -> type:
    """A subclass that passes for `cls`. Giving it to one instance changes no other."""
    same = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(cls)(cls.__name__, (cls,), same | members | {"_own_class": cls})


def own_class(instance: Any) -> type:
    """The class that `instance` had before it was given a namesake."""
    return vars(type(instance)).get("_own_class", type(instance))


@functools.cache
def _gated_class(cls: type) -> type:
    """`pipe(...)` looks `__call__` up on the class, so the instance gets a subclass of the same name."""

    @functools.wraps(cls.__call__)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return chain(self, vars(self).get(_HANDLERS, {}).get, functools.partial(cls.__call__, self))(*args, **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = dict(vars(self))
        kept = {layer: h for layer, h in state.pop(_HANDLERS, {}).items() if getattr(h, "portable", False)}
        return _blank, (cls, bool(kept)), state | ({_HANDLERS: kept} if kept else {})

    return namesake(cls, __call__=call, __reduce_ex__=reduce)


def _blank(cls: type, gated: bool) -> Any:
    return object.__new__(_gated_class(cls) if gated else cls)
