"""Follow the torch functions that a hook calls, to see whether it treats each token by itself."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cache_dit import trees
from cache_dit.parallel.comm import sharded_tensor
from cache_dit.parallel.comm.sharded_tensor import Args, Function, Kwargs
from cache_dit.parallel.user_code import SCALARS

_POINTWISE = {*sharded_tensor.ARITHMETIC, *sharded_tensor.COPIES, "abs", "sigmoid", "relu", "gelu", "exp", "lerp"}
_POINTWISE |= {"detach", "data", "copy", "zero", "fill", "zeros_like", "ones_like", "full_like", "nan_to_num", "where"}
_POINTWISE |= {"gt", "lt", "ge", "le", "half", "bfloat16", "double"}
_ON_FEATURES = {"mean", "sum", "norm", "std", "var", "amax", "amin"}
_SUMS = {"sum", "nansum", "count_nonzero", "norm", "linalg_norm", "linalg_vector_norm"}
_SAME_ON_A_SHARD = {"dtype", "device", "ndim", "dim", "is_cuda", "requires_grad", "is_floating_point"}


class TokenwiseTracker(TorchFunctionMode):
    """Follows which of a hook's tensors are token-wise functions of what it was given."""

    def __init__(self, given: Iterable[Tensor]) -> None:
        super().__init__()
        self.tokenwise, self.derived = WeakIdKeyDictionary(dict.fromkeys(given)), WeakIdKeyDictionary()
        self.derived.update(self.tokenwise)
        self.storages = [x.untyped_storage() for x in self.tokenwise]
        self.wrote = False  # into what it was given
        self.read = False  # a length or a value of the shard, or wrote anything else than token-wise
        self.read_length = False
        self.summed = self.tested_a_sum = False  # a sum over a shard is less than the full one
        self.operations: list[object] = []
        self.constants: list[Tensor] = []

    def replaces(self, old: object, new: object) -> bool:
        return isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape and new in self.tokenwise

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        result, operands = func(*args, **kwargs), list(trees.tensors((args, kwargs)).values())
        name = sharded_tensor.function_name(func)
        if name in _SAME_ON_A_SHARD or not any(x in self.derived for x in operands):
            return result
        self.read_length |= name in ("shape", "size", "numel", "__len__")
        augmented = name.startswith("__i") and name[3:-2] in (*_POINTWISE, "and", "or", "xor", "mod", "floordiv")
        in_place = augmented or name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if in_place or kwargs.get("inplace") else kwargs.get("out")
        base = name[3:-2] if augmented or (name.startswith("__r") and name[3:-2] in _POINTWISE) else name.strip("_")
        tokenwise = self._is_tokenwise(base, args, kwargs, operands)
        self.summed |= name in _SUMS and not tokenwise
        self.tested_a_sum |= self.summed and name == "__bool__"
        outputs = WeakIdKeyDictionary(dict.fromkeys(trees.tensors((result, target)).values()))
        self.derived.update(outputs)
        if tokenwise:
            self.tokenwise.update(outputs)
            self.operations.append((base, [x for _, x in trees.leaves((args, kwargs)) if _is_setting(x)]))
            self.constants += [x for x in operands if x not in self.derived]
        for x in trees.tensors(target).values():
            self.wrote |= name == "__set__" or any(x.untyped_storage() is storage for storage in self.storages)
        self.read |= not tokenwise and (target is not None or not outputs)
        return result

    def _is_tokenwise(self, name: str, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> bool:
        if name in ("linear", "layer_norm", "rms_norm"):
            on_last_axis = len(args) > 1 and (args[1].ndim == 2 if name == "linear" else len(args[1]) == 1)
            return on_last_axis and args[0] in self.tokenwise and not any(x in self.derived for x in operands[1:])
        if not all(x in self.tokenwise if x in self.derived else _same_for_all_tokens(x) for x in operands):
            return False
        if name in ("getitem", "setitem"):
            return _keeps_tokens(args[1], args[0].ndim)
        if name in _ON_FEATURES:
            dim = kwargs.get("dim", args[1] if len(args) == 2 and name != "norm" else None)
            return dim in (-1, args[0].ndim - 1) and kwargs.get("keepdim") is True
        return name in _POINTWISE and (name != "where" or len(args) > 1)


def _is_setting(x: object) -> bool:
    return isinstance(x, (*SCALARS, slice)) and not isinstance(x, torch.device)


def _same_for_all_tokens(x: Tensor) -> bool:
    """Whether only its features vary, or with three axes or more its batch too."""
    return all(n == 1 for n in x.shape[x.ndim > 2 : -1])


def _keeps_tokens(index: object, ndim: int) -> bool:
    """Whether an index only slices the features, or with three axes or more the batch."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (ndim - len(parts) + (... in parts))
    return all(part == slice(None) for part in parts[ndim > 2 : -1])
