"""Where a cache keeps activations between steps: on their device, or in pinned host memory."""

import functools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Protocol

import torch

from cache_dit import trees
from cache_dit.caching.forecast import weighted_sum

DAMPING = 0.75  # of the slope that a `LinearForecaster` extends


class TensorForecaster(Protocol):
    """Records one tensor in a `TensorStore` at the computed steps, and predicts it at the skipped ones."""

    def record(self, step: int, tensor: torch.Tensor) -> None: ...

    def forecast(self, step: int) -> torch.Tensor: ...


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class TensorStore(MutableMapping[Any, torch.Tensor]):
    """Tensors by key. With `offload` they are kept in host memory; CUDA's are pinned, and copied on a side stream."""

    def __init__(self, offload: bool = False) -> None:
        self._offload = offload
        self._tensors: dict[Any, tuple[torch.Tensor, torch.device]] = {}
        self._arriving: dict[Any, tuple[torch.Tensor, torch.cuda.Event]] = {}

    def __setitem__(self, key: object, tensor: torch.Tensor) -> None:
        """Store the tensor without a copy; the caller must not change it afterwards."""
        self._arriving.pop(key, None)
        stored = tensor = tensor.detach()
        if self._offload and tensor.is_cuda:
            side = _side_stream(tensor.device)
            side.wait_stream(torch.cuda.current_stream(tensor.device))
            with torch.cuda.stream(side):
                stored = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
            tensor.record_stream(side)
        elif self._offload:
            stored = tensor.cpu()
        self._tensors[key] = stored, tensor.device

    def __getitem__(self, key: object) -> torch.Tensor:
        stored, device = self._tensors[key]
        if not self._offload:
            return stored
        self._fetch(key)
        if key not in self._arriving:
            return stored.to(device)
        (tensor, arrived), main = self._arriving.pop(key), torch.cuda.current_stream(device)
        main.wait_event(arrived)
        tensor.record_stream(main)
        return tensor

    def prefetch(self) -> None:
        """Start copying everything back to its device, overlapped with the model's computation."""
        for key in self._tensors if self._offload else ():
            self._fetch(key)

    def release(self) -> None:
        """Free what was prefetched and not needed."""
        self._arriving.clear()

    def _fetch(self, key: object) -> None:
        stored, device = self._tensors[key]
        if self._offload and device.type == "cuda" and key not in self._arriving:
            side = _side_stream(device)
            with torch.cuda.stream(side):  # the same stream as the copy out, so after it
                self._arriving[key] = stored.to(device, non_blocking=True), side.record_event()

    def __delitem__(self, key: object) -> None:
        self._arriving.pop(key, None)
        del self._tensors[key]

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def nbytes(self) -> int:
        return sum(stored.nbytes for stored, _ in self._tensors.values())


class LastValue:
    """Forecasts the last value."""

    def __init__(self, store: TensorStore) -> None:
        self._store = store

    @property
    def value(self) -> torch.Tensor:
        """The stored tensor itself, to spare a copy where nobody changes it."""
        return self._store["last"]

    @value.setter
    def value(self, tensor: torch.Tensor) -> None:
        self._store["last"] = tensor

    def record(self, step: int, tensor: torch.Tensor) -> None:
        self.value = tensor.clone()

    def forecast(self, step: int) -> torch.Tensor:
        return self.value.clone()


class LinearForecaster:
    """Extends the line through a tensor's last two values, over the step number."""

    def __init__(self, store: TensorStore) -> None:
        self._store = store

    def record(self, step: int, tensor: torch.Tensor) -> None:
        kept = [known for known in self._store if known < step][-1:]
        for known in self._store.keys() - kept:
            del self._store[known]
        self._store[step] = tensor.detach().clone()

    def forecast(self, step: int) -> torch.Tensor:
        steps, values = zip(*self._store.items(), strict=True)
        if len(values) == 1 or not values[-1].is_floating_point():
            return values[-1].clone()
        k = DAMPING * (step - steps[1]) / (steps[1] - steps[0])
        return weighted_sum([-k, 1 + k], values).to(values[-1].dtype)


def template(tree: object) -> object:
    """`tree` with its tensors' shapes, dtypes and devices, but not their memory."""
    return trees.map_tensors(lambda _, tensor: tensor.new_empty(()).expand(tensor.shape), tree)


def shapes(tree: object) -> dict[trees.Path, torch.Size]:
    return {path: tensor.shape for path, tensor in trees.tensors(tree).items()}


class OutputForecaster:
    """Forecasts whatever a module returns, with a forecaster for each tensor in it."""

    def __init__(self, forecaster: Callable[[TensorStore], TensorForecaster], offload: bool = False) -> None:
        self._new, self._offload = forecaster, offload
        self.stores: list[TensorStore] = []
        self._template: Any = None
        self._forecasters: dict[trees.Path, TensorForecaster] = {}
        self._borrowed: dict[trees.Path, torch.Tensor] = {}

    def record(self, step: int, output: object, borrowed: Iterable[torch.Tensor] = ()) -> None:
        """Any of the `borrowed` tensors in `output` belongs to the caller, and is handed back as it is."""
        theirs, tensors = set(map(id, borrowed)), trees.tensors(output)
        self._borrowed = {path: tensor for path, tensor in tensors.items() if id(tensor) in theirs}
        own = [path for path in tensors if path not in self._borrowed]
        if shapes(output) != shapes(self._template) or own != list(self._forecasters):
            self.stores = [TensorStore(self._offload) for _ in own]
            self._forecasters = dict(zip(own, map(self._new, self.stores), strict=True))
        self._template = template(output)
        for path in own:
            self._forecasters[path].record(step, tensors[path])

    def forecast(self, step: int) -> object:
        values = self._borrowed | {path: forecaster.forecast(step) for path, forecaster in self._forecasters.items()}
        return trees.map_tensors(lambda path, _: values[path], self._template)

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self.stores)
