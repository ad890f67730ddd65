"""What to quantise, and to which type. The fields are those of cache-dit's class."""

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from cache_dit import checks
from cache_dit.optimize import quant_types

_SVDQUANT_FIELDS = ("calibrate_fn", "serialize_to", "svdq_kwargs")


class QuantizeBackend(str, enum.Enum):
    AUTO = "AUTO"
    TORCHAO = "TORCHAO"
    CACHE_DIT = "CACHE_DIT"  # its SVDQuant kernels, which are refused
    NONE = "NONE"


@dataclass
class QuantizeConfig:
    """Which linear layers get which of torchao's types.

    A layer is left out if its name contains a word of `exclude_layers`, or if `filter_fn(layer, name)` returns
    False. `regional_quantize` keeps to the repeated blocks, or to the classes in `repeated_blocks`. `precision_plan`
    maps parts of names to other types. `components_to_quantize` names a pipeline's components, as a list or with
    other fields for each; by default they are its transformers. With `per_tensor_fallback`, a layer whose shape does
    not suit float8_per_block gets float8_per_tensor. `verbose` logs what was done.
    """

    backend: str | QuantizeBackend = QuantizeBackend.AUTO
    quant_type: Any = "float8_per_row"  # a name, or a config of torchao's
    exclude_layers: list[str] | None = field(
        default_factory=lambda: ["embedder", "embed", "modulation", "mod", "norm", "adaln"]
    )
    regional_quantize: bool = True
    repeated_blocks: list[str] | None = field(default_factory=list)
    filter_fn: Callable[[Module, str], bool] | None = None
    components_to_quantize: list[str] | dict[str, dict[str, Any]] | None = None
    per_tensor_fallback: bool = True
    precision_plan: dict[str, str] | None = None
    calibrate_fn: Callable[..., object] | None = None
    serialize_to: str | None = None
    svdq_kwargs: dict[str, object] | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        self.quant_type = quant_types.checked("quant_type", self.quant_type)
        name = str(getattr(self.backend, "value", self.backend)).upper()
        if name == "CACHE_DIT":
            quant_types.refuse_svdquant("backend", name)
        checks.one_of("backend", name, ("AUTO", "TORCHAO"))
        self.backend = QuantizeBackend(name)
        for name in _SVDQUANT_FIELDS:
            if getattr(self, name):
                quant_types.refuse_svdquant(name, getattr(self, name))
        for name in ("regional_quantize", "per_tensor_fallback", "verbose"):
            checks.one_of(name, getattr(self, name), (True, False))
        _check_names("exclude_layers", self.exclude_layers, (list, tuple))
        _check_names("repeated_blocks", self.repeated_blocks, (list, tuple))
        _check_names("precision_plan", self.precision_plan, (dict,))
        _check_names("components_to_quantize", self.components_to_quantize, (list, tuple, dict))
        if self.filter_fn is not None and not callable(self.filter_fn):
            raise TypeError(f"filter_fn must be a function of a layer and its name; got {self.filter_fn!r:.80}")
        if plan := self.precision_plan:
            self.precision_plan = {key: quant_types.checked(f"precision_plan[{key!r}]", plan[key]) for key in plan}
        by_component(self)

    def as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def update(self, **changes: object) -> "QuantizeConfig":
        """Set these fields, unless to None, and return this config."""
        vars(self).update(vars(config_of(self.as_dict() | {k: v for k, v in changes.items() if v is not None})))
        return self

    def strify(self) -> str:
        return quant_types.name_of(self.quant_type)


def config_of(setting: object) -> QuantizeConfig:
    """A checked copy of what `quantize_config=` may be: a type's name, our config or its fields, or torchao's."""
    if isinstance(setting, QuantizeConfig):
        setting = setting.as_dict()
    if isinstance(setting, Mapping):
        fields = [each.name for each in dataclasses.fields(QuantizeConfig)]
        checks.known("key in quantize_config", setting, fields, ValueError)
        return QuantizeConfig(**setting)
    return QuantizeConfig(quant_type=quant_types.checked("quantize_config", setting))


def by_component(config: QuantizeConfig) -> dict[str, QuantizeConfig]:
    """The config of each component that `components_to_quantize` names."""
    named, configs = config.components_to_quantize or {}, {}
    for name in named:
        own = (named[name] or {}) if isinstance(named, dict) else {}
        if not isinstance(own, Mapping):
            raise TypeError(f"components_to_quantize[{name!r}] must be a dict of fields; got {own!r:.80}")
        configs[name] = config_of({**config.as_dict(), **own, "components_to_quantize": None})
    return configs


def describe(config: QuantizeConfig) -> dict[str, object]:
    """The type, and the other fields that decide the result and are not at their defaults, in plain JSON."""
    defaults = QuantizeConfig().as_dict()
    fields = {name: value for name, value in config.as_dict().items() if name not in ("backend", "verbose")}
    changed = {name: plain(value) for name, value in fields.items() if value != defaults[name]}
    return changed | {"quant_type": config.strify()}


def plain(value: object) -> Any:
    """`value` as JSON can hold it. A function gives its name, and any other object that of its type."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, int | float | str):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _check_names(name: str, value: object, kinds: tuple[type, ...]) -> None:
    if value is not None and not (isinstance(value, kinds) and all(isinstance(x, str) and x for x in value)):  # type: ignore[attr-defined]
        raise TypeError(f"{name} must be a {kinds[0].__name__} of names; got {value!r:.80}")
