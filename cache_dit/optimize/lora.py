"""Give a graph each LoRA's scale as an input. As a Python number it would be a constant, compiled for each value."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from cache_dit import trees
from cache_dit.models import internals


class _Scales(dict):
    """In place of a peft layer's `scaling`. It holds the same numbers; only the compiler is given the tensors."""

    def __init__(self, numbers: dict[str, float]) -> None:
        super().__init__(numbers)
        self.tensors: dict[str, Tensor] = {}  # empty after a change, so that no graph of a user finds old values
        self.kept: dict[str, Tensor] = {}
        self.kept_for: object = None

    def __getitem__(self, name: str) -> Any:
        if torch.compiler.is_dynamo_compiling() and name in self.tensors:
            return self.tensors[name]
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: float) -> None:
        super().__setitem__(name, value)
        self.tensors = {}

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self.items()),)

    def refresh(self, device: torch.device) -> None:
        """diffusers sets every scale anew at each step, mostly to the same value, which then costs no kernel."""
        # After `enable_lora_hotswap` a scale is a tensor already. It changes in place, so a copy would go stale.
        numbers = {name: x for name, x in self.items() if not isinstance(x, Tensor)}
        if self.kept_for != (wanted := (device, numbers)):
            with torch.inference_mode(False):
                self.kept = {name: torch.full((), float(x), device=device) for name, x in numbers.items()}
            self.kept_for = wanted
        self.tensors = self.kept


def pass_scales_as_tensors(parts: Iterable[Module], arguments: object) -> None:
    """Call it before each run of a graph, with that run's arguments."""
    layers = [part for part in parts if "lora_A" in internals.child_table(part) and "scaling" in vars(part)]
    inputs = list(trees.tensors(arguments).values()) if layers else []
    for layer in layers if inputs else ():
        scales = vars(layer)["scaling"]
        if not isinstance(scales, _Scales):
            scales = vars(layer)["scaling"] = _Scales(scales)
        scales.refresh(inputs[0].device)


def restore_scales(parts: Iterable[Module]) -> None:
    for part in parts:
        if isinstance(scales := vars(part).get("scaling"), _Scales):
            vars(part)["scaling"] = dict(scales.items())
