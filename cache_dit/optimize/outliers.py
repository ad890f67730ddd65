"""Find the layers that quantisation would ruin.

An outlier sets the scale for all the values that share one, and those then round to nothing. It also dominates any
norm, so a layer can be noise for most tokens and still have a small error as a whole. We take the error of the median
token and of the median channel instead.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from cache_dit.hooks import Call
from cache_dit.models.weights import is_plain
from cache_dit.optimize import trial
from cache_dit.optimize.state import set_check, state_of

TOLERANCE = 0.25  # 8 bits err by 0.01 to 0.04 on ordinary values, and 4 bits by up to 0.15
_SAMPLE = 32


def typical_error(result: Tensor, expected: Tensor) -> float:
    """The relative error of a matrix's median row or median column, whichever is worse. NaN counts as infinite."""
    if not result.isfinite().all():
        return float("inf")
    difference, expected = result.float() - expected.float(), expected.float()
    errors = [(difference.norm(dim=dim) / expected.norm(dim=dim)).nanmedian() for dim in (0, 1)]  # 0 / 0 is padding
    return float(torch.stack(errors).nan_to_num(0).max())


def weight_error(new: Tensor, weight: Tensor) -> float:
    """Reads some of the quantised columns back by running the layer, which every type can do."""
    columns = _spread(weight.shape[1], weight.device)
    one_hot = F.one_hot(columns, weight.shape[1]).to(weight.dtype)
    return typical_error(F.linear(one_hot, new), weight[:, columns].T)


def _spread(count: int, device: torch.device) -> Tensor:
    return torch.linspace(0, count - 1, _SAMPLE, device=device).long()


def check_inputs(names: list[str], call: Call) -> None:
    """Before a model's first call, measure on trial what rounding their real inputs does to these layers."""
    model = call.target
    set_check(model, "outliers", None)
    errors: dict[str, float] = {}

    def see(name: str, output: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        if not is_plain(weight) and input.numel() and input.isfinite().all():
            x, y = input.reshape(-1, input.shape[-1]), output.reshape(-1, output.shape[-1])
            rows = _spread(len(x), x.device)
            exact = getattr(weight, "original_weight_tensor", weight).dequantize().float()  # torchao 0.17 nests it
            expected = F.linear(x[rows].float(), exact, None if bias is None else bias.float())
            error = typical_error(y[rows], expected) if y.isfinite().all() else float("inf")
            errors[name] = max(error, errors.get(name, 0))

    def watch(name: str, inner: Call) -> object:
        with trial.Watch(F.linear, functools.partial(see, name)):
            return inner()

    failure = trial.run(call, {_layer(model, name): functools.partial(watch, name) for name in names})
    notes, owner = state_of(model).notes, type(model).__name__
    if ruined := sorted((name for name in errors if errors[name] > TOLERANCE), key=lambda name: -errors[name]):
        notes.warn_once(
            "quantization_outliers",
            f"Quantisation may turn {owner}'s result to noise: outliers in their inputs give {len(ruined)} layers a"
            f" typical error of up to {errors[ruined[0]]:.0%}. Load the model again, and use a per-row float8 type or a"
            f" weight-only type, or add these to exclude_layers: {', '.join(ruined[:8])}{', ...' * bool(ruined[8:])}",
        )
    elif failure:
        notes.warn_once("trial_failed", f"{owner}'s quantised layers were not checked for outliers ({failure}).")


def _layer(model: Module, name: str) -> Module:
    """A LoRA that is loaded or unloaded after quantising moves a layer to or from `base_layer`."""
    layer = model.get_submodule(name.removesuffix(".base_layer"))
    return getattr(layer, "base_layer", layer)
