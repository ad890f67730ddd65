"""Intercept a module's calls, ahead of its forward hooks, offloading and compiled graph.

Our hook sits where torch puts a module's compiled graph, which `Module.__call__` tries first, and which torch leaves
out of copies and pickles.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch.nn import Module

from cache_dit import trees
from cache_dit.hooks import dynamo, scope
from cache_dit.hooks.call import Call, Handler, HookOrder
from cache_dit.hooks.scope import Scope
from cache_dit.models.internals import COMPILED_CALL, child_table, plain_call

_Handlers = Mapping[Module, Handler | None]
_ORDER_COUNT = len(HookOrder)
_ORDERS_FROM = [tuple(range(first, _ORDER_COUNT)) for first in range(_ORDER_COUNT + 1)]

_scoped: ContextVar[tuple[_Handlers, ...]] = ContextVar("cache_dit_hooks", default=({},) * _ORDER_COUNT)  # by order
_compiler: ContextVar[dynamo.Compiler | None] = ContextVar("cache_dit_compiler", default=None)
_separate: ContextVar[frozenset[Module]] = ContextVar("cache_dit_separate", default=frozenset())
_lock = threading.RLock()


class _Hook:
    """A block cache puts one on every block at every call, so making one and passing through it are kept cheap."""

    __slots__ = ("__weakref__", "attached", "compiled", "module", "users")

    def __init__(self, module: Module, compiled: Callable[..., object] | None) -> None:
        self.module = weakref.ref(module)  # no cycle, so `del model` frees its memory at once
        self.compiled = compiled
        self.attached: list[Handler | None] = [None] * _ORDER_COUNT
        self.users: set[object] = set()  # not a count, so that releasing twice is harmless

    def _enter(
        self, outer: dynamo.Compiler | None, args: tuple[object, ...], kwargs: dict[str, object], first: int = 0
    ) -> object:
        """Run the next handler, or else the module. Each is looked up only now, so one can add a later one."""
        module, handlers, scopes = self.module(), _scoped.get(), scope.open_scopes()
        assert module is not None
        try:
            for order in _ORDERS_FROM[first]:
                if handler := handlers[order].get(module, self.attached[order]):
                    return handler(Call(module, args, kwargs, functools.partial(self._proceed, outer, order + 1)))
            if self.compiled or outer or _compiler.get():
                return self._run_compiled(module, outer, args, kwargs)
            return plain_call(module)(*args, **kwargs)
        except BaseException:
            scope.unwind(scopes)
            raise

    __call__ = dynamo.untraced(_enter)

    def _proceed(self, outer: dynamo.Compiler | None, first: int, /, *args: object, **kwargs: object) -> object:
        return self._enter(outer, args, kwargs, first)

    def _run_compiled(
        self, module: Module, outer: dynamo.Compiler | None, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        graph = self.compiled or (outer and outer(plain_call(module)))
        if not graph and (compiler := _compiler_for(module)) and not _has_hooks_inside(module):
            output = compiler(plain_call(module))(*args, **kwargs)
            return trees.map_tensors(lambda _, t: t.clone(), output)  # the next block may replay this CUDA graph
        if not graph or not _has_hooks_inside(module):
            return (graph or plain_call(module))(*args, **kwargs)
        with scope.setting(_compiler, dynamo.compiler_of(self.compiled) if self.compiled else outer):
            return plain_call(module)(*args, **kwargs)  # a graph would not call those hooks


def _has_hooks_inside(module: Module) -> bool:
    parts = trees.submodules(trees.unwrapped(module))[1:]
    return any(any(map(handlers.get, parts)) for handlers in _scoped.get() if handlers)


class _Compile:
    """Shadows `module.compile`, which would overwrite the hook. A copy of the module gets the plain method."""

    def __init__(self, hook: _Hook) -> None:
        self.hook = hook

    def __call__(self, *args: object, **kwargs: object) -> None:
        module = self.hook.module()
        assert module is not None
        type(module).compile(module, *args, **kwargs)
        self.hook.compiled, vars(module)[COMPILED_CALL] = vars(module)[COMPILED_CALL], self.hook

    def __reduce__(self) -> tuple[object, ...]:
        module = self.hook.module()
        assert module is not None
        return functools.partial, (type(module).compile, module)


def _hook(module: Module) -> _Hook | None:
    hook = vars(module).get(COMPILED_CALL)
    return hook if isinstance(hook, _Hook) else None


def _acquire(modules: Iterable[Module], user: object, lasting: bool = True) -> None:
    """A hook is `lasting` if user code, which might compile the module, runs before it is released."""
    dynamo.exempt(_Hook.__call__)
    with _lock:
        for module in modules:
            attributes = module.__dict__
            if not isinstance(hook := attributes.get(COMPILED_CALL), _Hook):
                hook = _Hook(module, hook)
            hook.users.add(user)
            attributes[COMPILED_CALL] = hook
            if lasting:
                attributes["compile"] = _Compile(hook)


def _release(modules: Iterable[Module], user: object) -> None:
    with _lock:
        for module in modules:
            attributes = module.__dict__
            if isinstance(hook := attributes.get(COMPILED_CALL), _Hook):
                hook.users.discard(user)
                if not hook.users:
                    attributes.pop("compile", None)
                    if hook.compiled:
                        attributes[COMPILED_CALL] = hook.compiled
                    else:
                        del attributes[COMPILED_CALL]


def scoped(order: HookOrder, handlers: _Handlers) -> Scope:
    """Send this thread's calls of each module through its handler, inside the `with` block.

    A handler replaces any other of the same order. None disables that other one.
    """
    modules, user = list(handlers), object()
    outer = None

    def do() -> None:
        nonlocal outer
        outer = _scoped.get()
        _scoped.set((*outer[:order], {**outer[order], **handlers}, *outer[order + 1 :]))
        _acquire(modules, user, lasting=order is HookOrder.STEPS)

    def undo() -> None:
        if outer:
            _scoped.set(outer)
        _release(modules, user)

    return Scope(do, undo)


def attach(module: Module, order: HookOrder, handler: Handler) -> None:
    """Send every call of `module` through `handler`, until `detach`. The handler should not hold the module."""
    with _lock:
        _acquire([module], order)
        vars(module)[COMPILED_CALL].attached[order] = handler


def detach(module: Module, order: HookOrder) -> None:
    with _lock:
        if hook := _hook(module):
            hook.attached[order] = None
            _release([module], order)


def attached(module: Module, order: HookOrder) -> Handler | None:
    hook = _hook(module)
    return hook.attached[order] if hook else None


def is_handled(module: Module, order: HookOrder) -> bool:
    """Whether a call of `module` in this thread would now meet a handler of this order."""
    return bool(_scoped.get()[order].get(module, attached(module, order)))


def graph_of(module: Module) -> Callable[..., object] | None:
    """What `module.compile()` or `set_graph` has made the module's calls run, inside any handlers."""
    graph = vars(module).get(COMPILED_CALL)
    return graph.compiled if isinstance(graph, _Hook) else graph


def set_graph(module: Module, graph: Callable[..., object] | None) -> None:
    with _lock:
        if hook := _hook(module):
            hook.compiled = graph
        elif graph:
            vars(module)[COMPILED_CALL] = graph
        else:
            vars(module).pop(COMPILED_CALL, None)


def _has_graph(module: Module) -> bool:
    return trees.unwrapped(module) is not module or graph_of(module) is not None


def is_compiled(module: Module) -> bool:
    """Whether `module` would now run as a compiled graph, inside which the hooks of its submodules do not fire."""
    return bool(_has_graph(module) or _compiler_for(module)) and not _has_hooks_inside(module)


def bypass_graphs(model: Module, parts: Container[Module]) -> AbstractContextManager[None]:
    """Run the compiled modules that contain `parts` eagerly while those have handlers, so that the handlers fire."""
    graphs, user = list(_graphs_around(model, parts)), object()
    return Scope(lambda: _acquire(graphs, user), lambda: _release(graphs, user)) if graphs else nullcontext()


def _graphs_around(model: Module, parts: Container[Module]) -> Iterator[Module]:
    modules = [] if model in parts else [model]
    for module in modules:
        inner = trees.unwrapped(module)
        if inner is not module or (COMPILED_CALL in vars(module) and graph_of(module)):
            yield inner
        modules += [m for m in child_table(module).values() if m not in parts and m is not None and child_table(m)]


def compile_separately(modules: Iterable[Module]) -> Scope:
    """Where a graph around these hooked modules is bypassed, compile each by itself, with that graph's settings."""
    return scope.setting(_separate, _separate.get().union(modules))


def _compiler_for(module: Module) -> dynamo.Compiler | None:
    compiler = _compiler.get()
    return compiler if compiler and module in _separate.get() and not _has_graph(module) else None


def graph_is_bypassed() -> bool:
    """Whether the current call is inside a compiled module that is running eagerly for the sake of our hooks."""
    return _compiler.get() is not None
