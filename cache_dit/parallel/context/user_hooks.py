"""A user's forward hooks on a sharded model. Inside a block they see a shard, so what they change must be token-wise.

Trial runs leave them out: a hook may count its calls, or start to change values at any step. Instead each call is
followed as it happens. What it raises is held back until the model's call ends, so that the ranks stay in step.
"""

import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module

from cache_dit import trees
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.sharded_tensor import Args, Function
from cache_dit.parallel.context.attention.intercept import current, intercepted_by
from cache_dit.parallel.context.tokenwise import TokenwiseTracker
from cache_dit.parallel.user_code import Structure, is_library_code

_skipped: ContextVar[bool] = ContextVar("cache_dit_skip_user_hooks", default=False)


@contextmanager
def skipped() -> Iterator[None]:
    """For trial runs: leave out the user's hooks inside blocks."""
    token = _skipped.set(True)
    try:
        yield
    finally:
        _skipped.reset(token)


class UserHooks:
    """The user's hooks on a model, for one call of it."""

    def __init__(self, structure: Structure) -> None:
        everywhere = [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
        tables = zip(structure.hook_tables, structure.hook_owners, itertools.cycle((True, False)))
        in_use = itertools.compress(tables, structure.hook_tables)
        self.found = [
            (table, key, hook, block, is_pre_hook)
            for table, block, is_pre_hook in (*in_use, (everywhere[0], None, True), (everywhere[1], None, False))
            for key, hook in table.items()
            if not is_library_code(hook)
        ]
        self.outside_blocks = any(block is None for *_, block, _ in self.found)
        is_global = any(table is other for table, *_ in self.found for other in everywhere)
        self.blocks = set(structure.kinds) if is_global else {block for *_, block, _ in self.found if block is not None}
        self.block_of, self.probed, self.thread = structure.block_of, structure.probed_hooks, threading.get_ident()
        self.error: Exception | None = None
        # What the hooks changed, and with which tensors of their own. The ranks must agree on both.
        self.edits: list[object] = []
        self.constants: list[Tensor] = []

    @contextmanager
    def followed(self) -> Iterator[None]:
        for table, key, hook, _, is_pre_hook in self.found:
            table[key] = functools.partial(torch.compiler.disable(self._call), key, hook, is_pre_hook)
        try:
            yield
        finally:
            for table, key, hook, *_ in self.found:
                if key in table:  # it may have removed itself
                    table[key] = hook

    def _call(self, key: int, hook: Function, is_pre_hook: bool, module: Module, *given: object) -> object:
        if threading.get_ident() != self.thread:
            return hook(module, *given)
        if _skipped.get() and module in self.block_of:
            return None
        running = current.interceptor
        try:
            with intercepted_by(None):
                if module not in self.block_of:
                    return hook(module, *given)
                result, idle = self._follow(hook, is_pre_hook, module, given)
                if idle and running and (idle.tested_a_sum or idle.read_length):
                    case = key, id(module), *(x.shape for x in trees.tensors(given).values())
                    if idle.tested_a_sum or case not in self.probed:
                        self._probe(hook, is_pre_hook, module, given, running.full_lengths())
                        self.probed.add(case)
                return result
        except Exception as error:
            self.error = self.error or error
            return None

    def _follow(
        self, hook: Function, is_pre_hook: bool, module: Module, given: Args
    ) -> tuple[object, TokenwiseTracker | None]:
        """The hook's result and, if it changed nothing, what it read."""
        replaceable = given[-1] if not is_pre_hook or len(given) == 1 else given
        before = [leaf for _, leaf in trees.leaves(replaceable)]
        with TokenwiseTracker(trees.tensors(given).values()) as tracker:
            result = hook(module, *given)
        after = [leaf for _, leaf in trees.leaves(replaceable if result is None else result)]
        changed = [(old, new) for old, new in zip(before, after, strict=False) if old is not new]
        if len(before) == len(after) and not changed and not tracker.wrote:
            return result, tracker
        if len(before) != len(after) or tracker.read or not all(tracker.replaces(*pair) for pair in changed):
            raise _refusal(hook, module)
        self.edits.append((type(module).__name__, tracker.operations))
        self.constants += tracker.constants
        return result, None

    def _probe(self, hook: Function, is_pre_hook: bool, module: Module, given: Args, lengths: dict[int, int]) -> None:
        """Call a hook on the shard repeated to the full length, in case it acts only at that length or above a norm."""

        def repeated(_: trees.Path, x: Tensor) -> Tensor:
            dim = max((dim for dim, n in enumerate(x.shape[:-1]) if n in lengths), default=None)
            if dim is None:
                return x.clone()
            return x.index_select(dim, torch.arange(lengths[x.shape[dim]], device=x.device) % x.shape[dim])

        with suppress(RuntimeError, ValueError, AssertionError):  # that length may not suit a hook that only watches
            self._follow(hook, is_pre_hook, module, trees.map_tensors(repeated, given))


def _refusal(hook: Function, module: Module) -> Unshardable:
    return Unshardable(
        f"has a forward hook on {type(module).__name__}, {getattr(hook, '__name__', type(hook).__name__)}, "
        "that changes values in a way that may depend on other tokens or on their positions"
    )
