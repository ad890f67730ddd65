"""What is on for each model. It is kept beside the model, so that a copy or a pickle has none of this state."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from cache_dit import hooks
from cache_dit.hooks import Call, HookOrder
from cache_dit.logger import Notes

Check = Callable[[Call], None]


@dataclass(eq=False)
class ModelState:
    """Also the model's outermost handler while it has checks. It must not hold the model."""

    notes: Notes = field(default_factory=Notes)
    compiler: Any = None
    backend: Any = None
    checks: dict[str, Check] = field(default_factory=dict)  # each sees a call before it is made
    lock: threading.RLock = field(default_factory=threading.RLock)

    def __call__(self, call: Call) -> object:
        with self.lock:  # other threads wait for a trial, which changes the model for its length
            for check in list(self.checks.values()):
                check(call)
        return call()


_states: weakref.WeakKeyDictionary[Module, ModelState] = weakref.WeakKeyDictionary()


def state_of(model: Module) -> ModelState:
    return _states.get(model) or _states.setdefault(model, ModelState())


def set_check(model: Module, name: str, check: Check | None) -> None:
    """Show `check` every call of the model, until it is replaced by None."""
    state = state_of(model)
    if check:
        state.checks[name] = check
        hooks.attach(model, HookOrder.TRIAL, state)
    elif state.checks.pop(name, None) and not state.checks:
        hooks.detach(model, HookOrder.TRIAL)
