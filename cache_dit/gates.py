"""Stand in front of a module's calls, and step aside again.

A gate sits in `module._compiled_call_impl`, which torch calls before any hook, `forward` wrapper or compiled graph,
and leaves out of copies and pickles. That attribute is private to torch, so only this file touches it.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from torch.nn import Module

from cache_dit import dynamo, trees


class Layer(IntEnum):
    """The order in which features meet a call, outermost first, whatever order they were enabled in."""

    STEPS = 0  # a skipped step needs no communication
    PARALLEL = 1
    BLOCKS = 2  # block and layer caches see token shards on both sides


@dataclass
class Call:
    """A call on its way to `target`, a module or a pipeline. `proceed` takes any arguments further in."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    proceed: Callable[..., Any]

    def __call__(self) -> Any:
        return self.proceed(*self.args, **self.kwargs)

    @functools.cached_property
    def arguments(self) -> dict[Any, Any]:
        """A module's arguments by name. The class's `forward` is read, because hooks hide the instance's signature."""
        return trees.by_name(type(trees.unwrapped(self.target)).forward, self.args, self.kwargs)


Handler = Callable[[Call], Any]

_scoped: ContextVar[Mapping[Module, Mapping[Layer, Handler | None]]] = ContextVar("cache_dit_gates")
_compiler: ContextVar[dynamo.Compiler | None] = ContextVar("cache_dit_compiler", default=None)
_apart: ContextVar[frozenset[Module]] = ContextVar("cache_dit_apart", default=frozenset())
_lock = threading.RLock()


def chain(
    target: Any, handler_at: Callable[[Layer], Handler | None], innermost: Callable[..., Any], first: int = 0
) -> Callable[..., Any]:
    """`innermost` behind the handlers. Each is looked up as the call reaches it, so an outer one can add an inner."""

    def enter(*args: Any, **kwargs: Any) -> Any:
        for layer in list(Layer)[first:]:
            if handler := handler_at(layer):
                return handler(Call(target, args, kwargs, chain(target, handler_at, innermost, layer + 1)))
        return innermost(*args, **kwargs)

    return enter


class _Gate:
    def __init__(self, module: Module) -> None:
        self.module = weakref.ref(module)  # no cycle, so `del model` frees its memory at once
        self.compiled = module._compiled_call_impl
        self.standing: dict[Layer, Handler] = {}
        self.users = 0
        dynamo.exempt(_Gate.__call__)

    @dynamo.untraced
    def __call__(self, outer: dynamo.Compiler | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module()
        assert module is not None

        def handler_at(layer: Layer) -> Handler | None:
            return _scoped.get({}).get(module, {}).get(layer, self.standing.get(layer))

        def innermost(*args: Any, **kwargs: Any) -> Any:
            graph = self.compiled or (outer and outer(module._call_impl))
            if not graph and (compiler := _compiler_for(module)) and not _has_gates_inside(module):
                output = compiler(module._call_impl)(*args, **kwargs)
                return trees.map_tensors(lambda _, t: t.clone(), output)  # the next block may replay this CUDA graph
            if not graph or not _has_gates_inside(module):
                return (graph or module._call_impl)(*args, **kwargs)
            token = _compiler.set(dynamo.compiler_of(self.compiled) if self.compiled else outer)
            try:  # a graph would not pass those gates
                return module._call_impl(*args, **kwargs)
            finally:
                _compiler.reset(token)

        return chain(module, handler_at, innermost)(*args, **kwargs)


def _has_gates_inside(module: Module) -> bool:
    handled = {part for part, handlers in _scoped.get({}).items() if any(handlers.values())}
    return any(not handled.isdisjoint(child.modules()) for child in trees.unwrapped(module).children())


class _Compile:
    """Shadows `module.compile`, which would overwrite the gate. A copy of the module gets the plain method."""

    def __init__(self, gate: _Gate) -> None:
        self.gate = gate

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        module = self.gate.module()
        assert module is not None
        type(module).compile(module, *args, **kwargs)
        self.gate.compiled, module._compiled_call_impl = module._compiled_call_impl, self.gate

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.gate.module()
        assert module is not None
        return functools.partial, (type(module).compile, module)


def _gate(module: Module) -> _Gate | None:
    gate = vars(module).get("_compiled_call_impl")
    return gate if isinstance(gate, _Gate) else None


def _acquire(module: Module) -> _Gate:
    with _lock:
        gate = _gate(module)
        if gate is None:
            gate = _Gate(module)
            vars(module).update(_compiled_call_impl=gate, compile=_Compile(gate))
        gate.users += 1
        return gate


def _release(module: Module, gate: _Gate) -> None:
    with _lock:
        gate.users -= 1
        if not gate.users:
            del vars(module)["compile"], vars(module)["_compiled_call_impl"]
            if gate.compiled:
                vars(module)["_compiled_call_impl"] = gate.compiled


@contextmanager
def _held(modules: Iterable[Module]) -> Iterator[None]:
    held = []
    try:
        for module in modules:
            held.append((module, _acquire(module)))
        yield
    finally:
        for module, gate in held:
            _release(module, gate)


@contextmanager
def gated(layer: Layer, handlers: Mapping[Module, Handler | None]) -> Iterator[None]:
    """Send this thread's calls of each module through its handler, until the block ends.

    It takes the place of any other handler at that layer; None just hides that one.
    """
    outer = _scoped.get({})
    token = _scoped.set({**outer, **{m: {**outer.get(m, {}), layer: h} for m, h in handlers.items()}})
    try:
        with _held(handlers):
            yield
    finally:
        _scoped.reset(token)


def attach(module: Module, layer: Layer, handler: Handler) -> None:
    """Send every call of `module` through `handler`, until `detach`. The handler should not hold the module."""
    with _lock:
        detach(module, layer)
        _acquire(module).standing[layer] = handler


def detach(module: Module, layer: Layer) -> None:
    with _lock:
        gate = _gate(module)
        if gate and gate.standing.pop(layer, None):
            _release(module, gate)


def attached(module: Module, layer: Layer) -> Handler | None:
    gate = _gate(module)
    return gate.standing.get(layer) if gate else None


def _has_graph(module: Module) -> bool:
    gate = _gate(module)
    return trees.unwrapped(module) is not module or (gate.compiled if gate else module._compiled_call_impl) is not None


def is_compiled(module: Module) -> bool:
    """Whether `module` would now run as a compiled graph, which calls its submodules without passing their gates."""
    return bool(_has_graph(module) or _compiler_for(module)) and not _has_gates_inside(module)


@contextmanager
def reachable(model: Module, parts: Container[Module]) -> Iterator[None]:
    """Compiled modules around `parts` get gates too, which set their graphs aside while the parts have handlers."""
    with _held(list(_graphs_around(model, parts))):
        yield


def _graphs_around(module: Module, parts: Container[Module]) -> Iterator[Module]:
    if module not in parts:
        if _has_graph(module):
            yield trees.unwrapped(module)
        for child in module.children():
            yield from _graphs_around(child, parts)


@contextmanager
def compiled_apart(modules: Iterable[Module]) -> Iterator[None]:
    """Where a graph around these gated modules is set aside, each is compiled by itself, with the same settings."""
    token = _apart.set(_apart.get().union(modules))
    try:
        yield
    finally:
        _apart.reset(token)


def _compiler_for(module: Module) -> dynamo.Compiler | None:
    return _compiler.get() if module in _apart.get() and not _has_graph(module) else None


def set_aside() -> bool:
    """Whether a graph was set aside for the current call to be reached."""
    return _compiler.get() is not None
