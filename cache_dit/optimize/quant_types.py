"""The quantisation types by name, as torchao's configs, and whether a device can run one."""

import copy
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor, nn

from cache_dit.models.weights import is_plain
from cache_dit.optimize.trial import first_line

_OLDEST_TORCHAO = "0.17"


class QuantType(NamedTuple):
    make: Callable[[Any], Any]  # its config, given `torchao.quantization`
    multiple: int  # of which both sides of a weight must be
    needs_compile: bool  # whether it is known to be slower than no quantisation, unless compiled


def _float8(granularity: Callable[[Any], object]) -> Callable[[Any], Any]:
    return lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity(ao))


def _nvfp4(name: str) -> Callable[[Any], Any]:
    return lambda ao: getattr(importlib.import_module("torchao.prototype.mx_formats"), name)()


TYPES = {  # in the order in which they are suggested
    "float8_per_row": QuantType(_float8(lambda ao: ao.PerRow()), 16, True),
    "int8_per_row": QuantType(lambda ao: ao.Int8DynamicActivationInt8WeightConfig(), 8, True),
    "int8_weight_only": QuantType(lambda ao: ao.Int8WeightOnlyConfig(), 1, True),
    "float8_weight_only": QuantType(lambda ao: ao.Float8WeightOnlyConfig(), 1, True),
    "float8_per_tensor": QuantType(_float8(lambda ao: ao.PerTensor()), 16, True),
    "float8_per_block": QuantType(_float8(lambda ao: [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]), 128, True),
    # Version 1, which is torchao 0.17's default, would ignore the granularity.
    "int8_per_tensor": QuantType(
        lambda ao: ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor(), version=2), 8, True
    ),
    "int4_weight_only": QuantType(lambda ao: ao.Int4WeightOnlyConfig(group_size=32), 32, False),
    "nvfp4": QuantType(_nvfp4("NVFP4DynamicActivationNVFP4WeightConfig"), 16, False),
    "nvfp4_weight_only": QuantType(_nvfp4("NVFP4WeightOnlyConfig"), 16, True),
}


def refuse_svdquant(name: str, value: object) -> NoReturn:
    raise ValueError(
        f"{name}={value!r:.80} needs cache-dit's own SVDQuant kernels, which this package does not have;"
        " use one of torchao's types, such as quant_type='float8_per_row' or 'nvfp4'"
    )


def checked(name: str, value: object) -> Any:
    """A type's name in lower case, or a config of torchao's."""
    if isinstance(value, getattr(sys.modules.get("torchao.core.config"), "AOBaseConfig", ())):
        return value
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a type's name, a QuantizeConfig or a torchao config; got {value!r:.80}")
    if value.lower().startswith("svdq"):
        refuse_svdquant(name, value)
    if value.lower() not in TYPES:
        raise ValueError(f"{name} must be one of torchao's types {', '.join(TYPES)}; got {value!r}")
    return value.lower()


def name_of(kind: object) -> str:
    return kind if isinstance(kind, str) else type(kind).__name__


def suits(kind: object, weight: Tensor) -> bool:
    return not isinstance(kind, str) or all(size % TYPES[kind].multiple == 0 for size in weight.shape)


def quantizes_inputs(kind: object) -> bool:
    return "weightonly" not in name_of(kind).lower().replace("_", "")


def torchao() -> Any:
    advice = f"quantisation needs torchao {_OLDEST_TORCHAO} or later: pip install -U torchao"
    try:
        library = importlib.import_module("torchao.quantization")
    except ImportError as error:
        raise ImportError(f"{advice} ({error})") from error
    if Version(version := sys.modules["torchao"].__version__).release < Version(_OLDEST_TORCHAO).release:
        raise ImportError(f"{advice} (found {version})")
    return library


def quantized(weight: Tensor, kind: object) -> Tensor:
    """A weight of torchao's, or `weight` itself if torchao leaves it out."""
    library = torchao()
    config: Any = TYPES[kind].make(library) if isinstance(kind, str) else copy.copy(kind)
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # it would change global flags for good, in 0.17 also TF32's
    if getattr(config, "activation_value_lb", 0) is None:  # a row of zeros would get a scale of 0, and then NaN
        config.activation_value_lb = max(1e-12, 2 * torch.finfo(weight.dtype).tiny)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    library.quantize_(layer, config)
    return weight if is_plain(layer.weight) else layer.weight


def why_not(kind: object, device: torch.device, dtype: torch.dtype) -> str | None:
    """Tries a small layer, with padding in its input, since what runs where changes with each release of torchao."""
    torchao()
    noise = torch.randn(288, 256, generator=torch.Generator().manual_seed(0), device="cpu").to(device, dtype)
    weight, x = noise[:256] / 16, noise[256:].clone()
    x[0] = 0
    try:
        if (new := quantized(weight, kind)) is weight:
            return "it changes no linear layer"
        expected = F.linear(x, weight).float()
        error = float((F.linear(x, new) - expected).norm() / expected.norm())
    except Exception as failure:
        return first_line(failure)
    return None if error < 0.5 else f"a trial layer's relative error was {error:.2g}"


def check_runs(kind: object, device: torch.device, dtype: torch.dtype) -> None:
    if reason := why_not(kind, device, dtype):
        other = next((name for name in TYPES if not why_not(name, device, dtype)), None)
        advice = f"{other!r} can" if other else "no type can, so convert the model to bfloat16"
        raise ValueError(f"quant_type={name_of(kind)!r} cannot run in {dtype} on {device} ({reason}); {advice}")
