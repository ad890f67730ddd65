"""Intercept the calls of one pipeline instance."""

import functools
from collections.abc import Callable
from typing import Any

from cache_dit.hooks import scope
from cache_dit.hooks.call import Call, Handler, HookOrder
from cache_dit.hooks.subclass import original_class, same_name_subclass, set_class
from cache_dit.models.protocols import Pipeline

_HANDLERS = "_cache_dit_handlers"


def attach(pipe: Pipeline, order: HookOrder, handler: Handler) -> None:
    """Send every call of this pipeline through `handler`. If that is `portable`, it will `adopt` each copy."""
    set_class(pipe, _hooked_class(original_class(pipe)))
    vars(pipe)[_HANDLERS] = {**vars(pipe).get(_HANDLERS, {}), order: handler}


def detach(pipe: Pipeline, order: HookOrder) -> None:
    if others := {other: handler for other, handler in vars(pipe).get(_HANDLERS, {}).items() if other != order}:
        vars(pipe)[_HANDLERS] = others
        return
    vars(pipe).pop(_HANDLERS, None)
    if type(pipe) is not original_class(pipe):
        set_class(pipe, original_class(pipe))


def attached(pipe: Pipeline, order: HookOrder) -> Handler | None:
    return vars(pipe).get(_HANDLERS, {}).get(order)


@functools.cache
def _hooked_class(cls: type) -> type:
    """`pipe(...)` looks `__call__` up on the class, so the instance gets a subclass of the same name."""

    @functools.wraps(cls.__call__)
    def call(self: Pipeline, *args: object, **kwargs: object) -> object:
        outermost = original_class(self) is cls  # a host may have derived its own class from `type(pipe)`
        handlers = vars(self).get(_HANDLERS, {}) if outermost else {}
        proceed = functools.partial(cls.__call__, self)
        for order in sorted(handlers, reverse=True):
            proceed = functools.partial(_handle, handlers[order], self, proceed)
        return proceed(*args, **kwargs)

    def reduce(self: Pipeline, protocol: int) -> tuple[object, ...]:
        state = dict(vars(self))
        kept = {order: h for order, h in state.pop(_HANDLERS, {}).items() if getattr(h, "portable", False)}
        return _blank, (cls, bool(kept)), state | ({_HANDLERS: kept} if kept else {})

    def restore(self: Pipeline, state: dict[str, Any]) -> None:
        getattr(cls, "__setstate__", lambda *_: vars(self).update(state))(self, state)
        for handler in state.get(_HANDLERS, {}).values():
            handler.adopt(self)

    return same_name_subclass(cls, _hooked_class, __call__=call, __reduce_ex__=reduce, __setstate__=restore)


def _handle(handler: Handler, pipe: Pipeline, proceed: Callable, /, *args: object, **kwargs: object) -> object:
    outer = scope.open_scopes()
    try:
        return handler(Call(pipe, args, kwargs, proceed))
    except BaseException:
        scope.unwind(outer)
        raise


def _blank(cls: type, hooked: bool) -> object:
    return object.__new__(_hooked_class(cls) if hooked else cls)
