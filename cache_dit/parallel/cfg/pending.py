"""A model's output that other ranks are still computing, so that this rank can go on to the next guidance branch."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from cache_dit import trees
from cache_dit.models import internals
from cache_dit.parallel.comm.sharded_tensor import METADATA, RULES, Args, Function, Kwargs, function_name, is_in_place

_Tree = TypeVar("_Tree")


class PendingOutput:
    """Takes the place of an output shaped like `template`. When its values are needed, `wait` must `fill` it."""

    def __init__(self, template: object, device: torch.device, wait: Callable[[], object]) -> None:
        self.wait = wait
        self._tensors: list[Tensor] = []
        self._operations: list[tuple[Callable[[], object], object]] = []
        self.output = self._mark(trees.map_tensors(lambda _, x: torch.empty_like(x, device=device), template))

    def defer(self, operation: Callable[[], object]) -> object:
        """Run `operation` now for the shape of its result, and again in `fill` for the values."""
        result = self._mark(operation())
        self._operations.append((operation, result))
        return result

    def fill(self, output: object) -> None:
        """Put in the real values. The output, and all that was derived from it, becomes a plain tensor."""
        self.release()
        _copy(self.output, output)
        for operation, result in self._operations:
            _copy(result, operation())

    def release(self) -> None:
        for x in self._tensors:
            vars(x).pop("pending", None)
            x.__class__ = Tensor

    def _mark(self, tree: _Tree) -> _Tree:
        for x in trees.tensors(tree).values():
            x.__class__, vars(x)["pending"] = PendingTensor, self
            self._tensors.append(x)
        return tree


class PendingTensor(Tensor):
    """Its memory is allocated but not yet written.

    What could run on a shard reads no value on the host, so on pending tensors alone it is deferred. Other uses wait.
    """

    pending: PendingOutput

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        args, given = trees.map_tensors(lambda _, x: x, (args, kwargs or {}))  # the caller may reuse its lists
        name, tensors = function_name(func), list(trees.tensors((args, given)).values())
        waiting = [x.pending for x in tensors if isinstance(x, PendingTensor)]
        with internals.as_plain_tensors():
            if name in METADATA or (name in RULES and name.endswith(("_like", "empty", "zeros", "ones"))):
                return func(*args, **given)
            alone = len(waiting) == len(tensors) and all(x.is_floating_point() for x in tensors)
            if name in RULES and alone and not is_in_place(func, given) and "out" not in given:
                return waiting[0].defer(lambda: func(*args, **given))
        waiting[0].wait()
        return func(*args, **given)


@torch.inference_mode()  # which may write to tensors that were made in either mode
def _copy(targets: object, sources: object) -> None:
    for target, source in zip(trees.tensors(targets).values(), trees.tensors(sources).values(), strict=True):
        if target.data_ptr() != source.data_ptr():  # a view has its values already
            target.copy_(source)
