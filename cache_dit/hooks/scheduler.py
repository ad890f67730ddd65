"""Intercept a scheduler's `step`, for the length of a pipeline call or for as long as a bare model is cached."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from cache_dit import trees
from cache_dit.hooks import scope
from cache_dit.hooks.scope import Scope
from cache_dit.hooks.subclass import original_class, same_name_subclass, set_class
from cache_dit.models.protocols import Scheduler

# Given a scheduler and the arguments of its `step` by name: what to pass in place of the first, the model's output.
StepHandler = Callable[[Scheduler, trees.Arguments], Any]

_users: set[tuple[int, object]] = set()  # each hooked scheduler's id, with each scope or handler that needs it
_lock = threading.RLock()


def _answered(arguments: trees.Arguments, answer: object) -> trees.Arguments:
    """The arguments with `answer` for the output, which Cosmos 1 passes a second time, as `pred_original_sample`."""
    first, output = next(iter(arguments.items()))
    if answer is output:
        return arguments
    again = [name for name, value in arguments.items() if value is output and output is not None]
    return arguments | dict.fromkeys([first, *again], answer)


def _attached(scheduler: Scheduler, arguments: trees.Arguments) -> object:
    """Outside any scope, a step goes through the handlers that `attach_step` has given its scheduler."""
    for owner, user in _users.copy():
        if owner == id(scheduler) and isinstance(user, weakref.WeakMethod) and (handler := user()):
            arguments = _answered(arguments, handler(scheduler, arguments))
    return next(iter(arguments.values()))


_handler: ContextVar[StepHandler | None] = ContextVar("cache_dit_step_handler", default=_attached)


class _HookedStep:
    """A data descriptor, so that it also intercepts a `step` that a user has put on the instance."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        steps = [vars(base)["step"] for base in cls.__mro__ if "step" in vars(base)]
        self.declared = next(filter(trees.positional_names, steps), steps[0])  # a subclass may only say `*args`

    def __get__(self, scheduler: Scheduler | None, owner: type | None = None) -> Any:
        if scheduler is None:
            return self.cls.step
        step = vars(scheduler).get("step") or self.cls.step.__get__(scheduler)

        @functools.wraps(step)  # pipelines look in its signature for `generator` and `eta`
        def hooked(*args: object, **kwargs: object) -> object:
            handler, scopes = _handler.get(), scope.open_scopes()
            try:
                with scope.setting(_handler, None):  # a `step` that calls another is one step; handlers step copies
                    if handler:
                        arguments = trees.by_name(self.declared, args, kwargs)
                        answered = _answered(arguments, handler(scheduler, arguments))
                        args = tuple(answered.values())[: len(args)]
                        kwargs = {name: answered[name] for name in kwargs}
                    return step(*args, **kwargs)
            except BaseException:
                scope.unwind(scopes)
                raise

        return hooked

    def __set__(self, scheduler: Scheduler, step: object) -> None:
        vars(scheduler)["step"] = step

    def __delete__(self, scheduler: Scheduler) -> None:
        del vars(scheduler)["step"]


@functools.cache
def _hooked_class(cls: type) -> type:
    """The hook is on the class, so that copies have it: LTX-2 makes one for audio, and tiling one for each tile."""
    return same_name_subclass(
        cls, _hooked_class, step=_HookedStep(cls), __reduce_ex__=lambda self, _: (_blank, (cls,), vars(self))
    )


def _blank(cls: type) -> object:
    return object.__new__(_hooked_class(cls) if _handler.get() not in (None, _attached) else cls)


def can_hook_step(scheduler: object) -> bool:
    has_step = inspect.isfunction(getattr(type(scheduler), "step", None))
    return has_step and hasattr(scheduler, "__dict__")


def hook_step(handler: StepHandler | None, schedulers: Iterable[Scheduler] = ()) -> Scope:
    """Send this thread's steps of `schedulers`, and of their copies, through `handler`. None disables an outer one."""
    schedulers, outer, user = list(schedulers), _handler.get(), object()

    def do() -> None:
        _handler.set(handler)
        for scheduler in schedulers:
            _acquire(scheduler, user)

    def undo() -> None:
        _handler.set(outer)
        for scheduler in schedulers:
            _release(scheduler, user)

    return Scope(do, undo)


def attach_step(scheduler: Scheduler, method: Any) -> Callable[[], object]:
    """Send every thread's steps of `scheduler` through a bound method, until its object dies or the result is run."""
    user = weakref.WeakMethod(method)
    _acquire(scheduler, user)
    return weakref.finalize(method.__self__, _release, scheduler, user)


def _acquire(scheduler: Scheduler, user: object) -> None:
    with _lock:
        _users.add((id(scheduler), user))
        set_class(scheduler, _hooked_class(original_class(scheduler)))


def _release(scheduler: Scheduler, user: object) -> None:
    with _lock:
        _users.discard((id(scheduler), user))
        if all(other != id(scheduler) for other, _ in _users.copy()):  # a finalizer may come in between
            set_class(scheduler, original_class(scheduler))
