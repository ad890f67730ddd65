"""A setting, which is a dict of `enable_cache`'s keywords: as a name, as a line of code and as a file."""

import dataclasses
import numbers
import os
from collections.abc import Container, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import yaml

from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.sources import Plans
from cache_dit.caching.settings import MODEL_SETTINGS
from cache_dit.caching.steps.dial import Dial

Keywords = dict[str, Any]

OPTIMIZATIONS = ("compile", "quantize_config", "attention_backend")  # the keywords of `optimize`
_DIAL_KEYWORDS = ("speedup", "min_computed_steps", "num_inference_steps")


def switched_on(settings: Mapping[str, Any], names: Iterable[str]) -> Keywords:
    return {name: settings[name] for name in names if settings.get(name) is not None and settings[name] is not False}


def without(settings: Mapping[str, Any], names: Container[str]) -> Keywords:
    return {name: value for name, value in settings.items() if name not in names}


def on_model(settings: Mapping[str, Any]) -> Keywords:
    """Those that change the model, and so are slow to switch."""
    return switched_on(settings, reversed(MODEL_SETTINGS))


def as_typed(settings: Mapping[str, Any]) -> Keywords:
    """As a user would write them: with no None, and with keywords for the dial that `load_configs` gives."""
    typed = {name: value for name, value in settings.items() if value is not None}
    config = typed.get("cache_config")
    if isinstance(config, Plans):
        plans = list(config.plans) if config.plans[1:] else config.plans[0]
        return _changed_fields(config.dial) | typed | {"cache_config": plans}
    return _changed_fields(typed.pop("cache_config")) | typed if isinstance(config, Dial) else typed


def spelled(settings: Mapping[str, Any]) -> str:
    """Such as `speedup=3, compile=True`."""
    return ", ".join(each_spelled(settings))


def each_spelled(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_spelled(value)}" for name, value in as_typed(settings).items()]


def _spelled(value: object) -> str:
    if isinstance(value, Plan):
        return "plan"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    if dataclasses.is_dataclass(value):
        package = "cache_dit." * type(value).__module__.startswith("cache_dit.")
        return f"{package}{type(value).__name__}({spelled(_changed_fields(value))})"
    return repr(value.value if isinstance(value, Enum) else value)


def _changed_fields(config: Any) -> Keywords:
    """The fields of a dataclass that differ from their defaults."""
    fields = [field for field in dataclasses.fields(config) if field.init]
    defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}
    return {name: getattr(config, name) for name, default in defaults.items() if getattr(config, name) != default}


def save(settings: Mapping[str, Any], path: Path, comments: Iterable[str]) -> None:
    """Write a file that `load_configs` reads. A plan goes beside it, and is named after it."""
    left = as_typed(settings)
    cache = {name: left.pop(name) for name in _DIAL_KEYWORDS if name in left}
    plans: dict[str, Plan] = {}
    if isinstance(left.get("cache_config"), BasicCacheConfig):
        config = left.pop("cache_config")
        cache |= {"cache_type": config.cache_type} | _changed_fields(config)
    elif isinstance(left.get("cache_config"), Plan | list | tuple):
        config = left.pop("cache_config")
        for i, plan in enumerate([config] if isinstance(config, Plan) else config):
            plans[f"{path.stem}.plan{i or ''}.json"] = plan
        cache["plan"] = next(iter(plans)) if isinstance(config, Plan) else list(plans)
    if "calibrator_config" in left:
        cache |= _calibrator_keys(left.pop("calibrator_config"))
    if isinstance(left.get("quantize_config"), str):
        left["quantize_config"] = {"quant_type": left["quantize_config"]}
    if others := [name for name in switched_on(left, left) if name not in MODEL_SETTINGS]:
        raise ValueError(f"a settings file cannot hold {spelled({others[0]: left[others[0]]}):.80}")
    sections = {"cache_config": cache or None} | {name: left.get(name) for name in reversed(MODEL_SETTINGS)}
    values = {name: _plain(name, value) for name, value in sections.items() if value is not None}
    header = "".join("# " + "".join(c if c.isprintable() else " " for c in line) + "\n" for line in comments)
    path.parent.mkdir(parents=True, exist_ok=True)
    for name, plan in plans.items():
        plan.save(path.with_name(name))
    replace_file(path, header + yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def _calibrator_keys(config: CalibratorConfig) -> Keywords:
    kind = config.calibrator_type
    return {
        f"enable_{kind}": config.enable_calibrator,
        f"enable_encoder_{kind}": config.enable_encoder_calibrator,
        "calibrator_cache_type": config.calibrator_cache_type,
    } | {name: value for name, value in config.as_dict().items() if name.startswith(kind)}


def _plain(name: str, value: object) -> object:
    """What YAML can hold. Other objects are refused, since the file would mean something else without them."""
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("cache_dit."):
        value = _changed_fields(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: _plain(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    raise ValueError(f"a settings file cannot hold {name}={value!r:.80}")


def replace_file(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, never half of either."""
    draft = path.with_name(f".{path.name}.part")
    draft.write_text(text, encoding="utf-8", errors="replace")
    os.replace(draft, path)
