"""A model's output that other ranks are still computing, so that this rank can go on to the next guidance branch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cache_dit import trees

_METADATA = {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "size", "dim", "numel", "__len__"}
_METADATA |= {"is_floating_point", "is_complex", "element_size", "nbytes", "is_inference", "__hash__"}
_METADATA |= {"new_empty", "new_zeros", "new_ones", "empty_like", "zeros_like", "ones_like"}
# What pipelines and caches do with one branch's output before they call the next. None reads a value on the host.
_DEFERRED = {"__getitem__", "chunk", "split", "unbind", "view", "reshape", "permute", "transpose", "flatten", "cat"}
_DEFERRED |= {"squeeze", "unsqueeze", "stack", "contiguous", "clone", "detach", "float", "to", "neg", "mul", "div"}


class PendingOutput:
    """Stands in for an output shaped like `template`. When its values are needed, `wait` must `fill` it."""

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
        """Put in the real values. Every stand-in, and all that was derived from one, becomes a plain tensor."""
        self.release()
        _copy(self.output, output)
        for operation, result in self._operations:
            _copy(result, operation())

    def release(self) -> None:
        for x in self._tensors:
            vars(x).pop("pending", None)
            x.__class__ = Tensor

    def _mark(self, tree: Any) -> Any:
        for x in trees.tensors(tree).values():
            x.__class__, vars(x)["pending"] = PendingTensor, self
            self._tensors.append(x)
        return tree


class PendingTensor(Tensor):
    """Its memory is allocated but not yet written. Slices, casts and copies are deferred; any other use waits."""

    pending: PendingOutput

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        args, kwargs = trees.map_tensors(lambda _, x: x, (args, kwargs or {}))  # the caller may reuse its lists
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = trees.tensors((args, kwargs)).values()
        waiting = [x.pending for x in tensors if isinstance(x, PendingTensor)]
        if name in _METADATA or (name in _DEFERRED and len(waiting) == len(tensors) and "out" not in kwargs):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs) if name in _METADATA else waiting[0].defer(lambda: func(*args, **kwargs))
        waiting[0].wait()
        return func(*args, **kwargs)


@torch.inference_mode()  # which may write to tensors that were made in either mode
def _copy(targets: object, sources: object) -> None:
    for target, source in zip(trees.tensors(targets).values(), trees.tensors(sources).values(), strict=True):
        if target.data_ptr() != source.data_ptr():  # a view has its values already
            target.copy_(source)
