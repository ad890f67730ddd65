"""Settings from YAML or JSON files, dicts and keywords."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from cache_dit import checks, files, optimize
from cache_dit.caching.blocks import calibrators
from cache_dit.caching.blocks.calibrators import CalibratorConfig
from cache_dit.caching.blocks.config import BasicCacheConfig, CacheType, DBCacheConfig, validated
from cache_dit.caching.blocks.prune import DBPruneConfig
from cache_dit.caching.plans.plan import Plan
from cache_dit.caching.plans.sources import source_of
from cache_dit.caching.settings import MODEL_SETTINGS
from cache_dit.caching.steps.dial import Source
from cache_dit.legacy.masks import steps_mask
from cache_dit.logger import init_logger
from cache_dit.optimize import QuantizeConfig
from cache_dit.parallel import ParallelismConfig

logger = init_logger(__name__)

PathOrDict = str | os.PathLike[str] | dict[str, Any]

CACHE_KEYS = tuple(DBPruneConfig().as_dict())
_SECTIONS = ("cache_config", *MODEL_SETTINGS)
_CALIBRATORS = {
    "taylorseer": calibrators.TaylorSeerCalibratorConfig,
    "foca": calibrators.FoCaCalibratorConfig,
    "dmd": calibrators.DMDCalibratorConfig,
}
CALIBRATOR_KEYS = (
    *(f"{switch}_{kind}" for kind in _CALIBRATORS for switch in ("enable", "enable_encoder")),
    *(f.name for kind, cls in _CALIBRATORS.items() for f in fields(cls) if f.name.startswith(kind)),
    "taylorseer_cache_type",
    "calibrator_cache_type",
)
_DIAL_KEYS = ("speedup", "plan", "min_computed_steps")
_KEYS = CACHE_KEYS + CALIBRATOR_KEYS + _DIAL_KEYS


def load_configs(path_or_dict: PathOrDict, return_dict: bool = True, *, reset: bool = False) -> Any:
    """Arguments for `enable_cache(pipe, **result)`, or a tuple of them. `reset` leaves the other fields None."""
    sections = _sections(path_or_dict)
    cache, calibrator = load_cache_config(sections, reset=reset)
    configs: dict[str, object] = {
        "cache_config": cache,
        "calibrator_config": calibrator,
        "parallelism_config": load_parallelism_config(sections),
        "attention_backend": load_attn_backend_config(sections),
        "quantize_config": load_quantize_config(sections),
    }
    if not return_dict:  # cache-dit's five, in its order
        if sections.get("compile"):
            raise ValueError("the tuple of return_dict=False has no place for `compile`; leave return_dict out")
        return tuple(configs.values())
    if (how := sections.get("compile")) is not None:
        optimize.check(compile=how)
        configs["compile"] = how
    return configs | _beside_dial(sections)


def load_cache_config(
    path_or_dict: PathOrDict, *, reset: bool = False
) -> tuple[BasicCacheConfig | Source | Plan | list[Plan] | None, CalibratorConfig | None]:
    values = _section(path_or_dict, "cache_config", _KEYS)
    if values is None:
        return None, None
    if not values.keys().isdisjoint(_DIAL_KEYS):
        return _dial_or_plans(values), None
    for name, value in values.items():
        if isinstance(value, str) and name.endswith(("threshold", "ratio", "ridge")):
            with contextlib.suppress(ValueError):  # YAML reads 8e-2 as text; other text is refused below, by name
                values[name] = float(value)
    cache, calibrator = from_keywords(values)
    if not reset:
        cache = validated(type(cache)().update(**cache.as_dict()))
    calibrators.merged(None, calibrator)
    return cache, calibrator


def load_options(path_or_dict: PathOrDict, reset: bool = False) -> dict[str, Any]:
    """`cache_config`, and `calibrator_config` if there is one."""
    sections = _sections(path_or_dict)
    configs = zip(("cache_config", "calibrator_config"), load_cache_config(sections, reset=reset), strict=True)
    return {name: config for name, config in configs if config is not None} | _beside_dial(sections)


def _dial_or_plans(values: Mapping[str, Any]) -> Source | Plan | list[Plan] | None:
    given = [name for name, value in values.items() if value is not None and name != "num_inference_steps"]
    chosen = [name for name in given if name in _DIAL_KEYS]
    if not chosen:
        raise ValueError(f"{next(name for name in _DIAL_KEYS if name in values)} has no value")
    if others := [name for name in given if name not in chosen]:
        raise ValueError(f"give {chosen[0]} or {others[0]}, not both: they belong to different caches")
    if (steps := values.get("num_inference_steps")) is not None:
        checks.number("num_inference_steps", steps, 1, whole=True)
    plans = _plans(values["plan"]) if "plan" in chosen else None
    return plans if chosen == ["plan"] else source_of(plans, values.get("speedup"), values.get("min_computed_steps"))


def _plans(value: object) -> Plan | list[Plan]:
    paths: Any = value if isinstance(value, list | tuple) else [value]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise ValueError(f"plan must be the path of a plan file, or a list of them; got {value!r:.80}")
    plans = [Plan.load(Path(path).expanduser()) for path in paths]
    return plans if paths is value else plans[0]


def _beside_dial(sections: dict[str, Any]) -> dict[str, Any]:
    """A bare model's step count. A block cache's config holds it, but a speed-up or a plan does not."""
    values = sections.get("cache_config") or {}
    steps = None if values.keys().isdisjoint(_DIAL_KEYS) else values.get("num_inference_steps")
    return {} if steps is None else {"num_inference_steps": steps}


def load_parallelism_config(path_or_dict: PathOrDict) -> ParallelismConfig | None:
    short = ("ulysses", "ring", "tp")
    values = _section(path_or_dict, "parallelism_config", (*(f.name for f in fields(ParallelismConfig)), *short))
    if values is None:
        return None
    values = {f"{name}_size" if name in short else name: value for name, value in values.items()}
    sizes = {name: size for name, size in values.items() if name.endswith("_size") and size is not None}
    if automatic := [name for name, size in sizes.items() if str(size).lower() == "auto"]:
        if automatic[1:]:
            raise ValueError(f"only one size can be 'auto'; got {' and '.join(automatic)}")
        started = torch.distributed.is_initialized()
        left = world = torch.distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
        for name in sizes.keys() - automatic:
            checks.number(name, sizes[name], 1, whole=True)
            left, over = divmod(left, sizes[name])
            if over:
                raise ValueError(f"{automatic[0]} cannot be 'auto': {name}={sizes[name]} does not divide {world} ranks")
        values[automatic[0]] = left
    return ParallelismConfig(**values)


def load_attn_backend_config(path_or_dict: PathOrDict) -> str | None:
    return _sections(path_or_dict).get("attention_backend")


def load_quantize_config(path_or_dict: PathOrDict) -> QuantizeConfig | None:
    """The section holds `QuantizeConfig`'s fields, or only the name of a type."""
    sections = _sections(path_or_dict)
    if isinstance(name := sections.get("quantize_config"), str):
        return QuantizeConfig(quant_type=name)
    values = _section(sections, "quantize_config", tuple(field.name for field in fields(QuantizeConfig)))
    return None if values is None else QuantizeConfig(**values)


def cache_type(type_hint: CacheType | str) -> CacheType:
    """The kind of cache with this name, or `NONE`."""
    try:
        return CacheType(type_hint)
    except ValueError:
        return CacheType.NONE


def from_keywords(values: Mapping[str, Any]) -> tuple[BasicCacheConfig, CalibratorConfig | None]:
    """A partial cache config, and the calibrator that is switched on, from the flat keys of both."""
    checks.known("keyword", values, CACHE_KEYS + CALIBRATOR_KEYS)
    values = {name: value for name, value in values.items() if value is not None}
    if "cache_type" in values:
        values["cache_type"] = CacheType(values["cache_type"])
    if isinstance(preset := values.get("steps_computation_mask"), str):
        if "num_inference_steps" not in values:
            raise ValueError(f"steps_computation_mask={preset!r} needs num_inference_steps beside it")
        mask = steps_mask(total_steps=values["num_inference_steps"], mask_policy=preset.lower())
        values["steps_computation_mask"] = mask
    own = {name: value for name, value in values.items() if name in CACHE_KEYS}
    prunes = own.get("cache_type") is CacheType.DBPrune or own.keys() - DBCacheConfig().as_dict().keys()
    return (DBPruneConfig() if prunes else DBCacheConfig()).reset(**own), _calibrator(values)


def _calibrator(values: Mapping[str, object]) -> CalibratorConfig | None:
    switches = [name for name in values if name in CALIBRATOR_KEYS and name.startswith("enable_")]
    for name in switches:
        checks.one_of(name, values[name], (True, False))
    kinds = [kind for kind in _CALIBRATORS if values.get(f"enable_{kind}")]
    if kinds[1:]:
        raise ValueError(f"only one calibrator can be on; got enable_{kinds[0]} and enable_{kinds[1]}")
    if not kinds:
        if not switches and (idle := [name for name in values if name in CALIBRATOR_KEYS]):
            logger.warning("%s has no effect without enable_taylorseer, enable_foca or enable_dmd.", idle[0])
        return None
    return calibrator_of(kinds[0], values)


def calibrator_of(kind: str, values: Mapping[str, object]) -> CalibratorConfig:
    config = _CALIBRATORS[kind]()
    return config.update(
        enable_calibrator=values.get(f"enable_{kind}") or False,
        enable_encoder_calibrator=values.get(f"enable_encoder_{kind}", kind == "dmd") or False,
        calibrator_cache_type=values.get(f"{kind}_cache_type", values.get("calibrator_cache_type")),
        **{name: values.get(name) for name in config.as_dict() if name.startswith(kind)},
    )


def _section(source: PathOrDict, name: str, keys: tuple[str, ...]) -> dict[str, Any] | None:
    values = _sections(source).get(name)
    if values is None:
        return None
    if not isinstance(values, dict):
        raise ValueError(f"{name} must hold `key: value` lines; got a {type(values).__name__}")
    checks.known(f"key in {name}", values, keys, ValueError)
    return dict(values)


def _sections(source: PathOrDict) -> dict[str, Any]:
    """A file with no sections is taken for the cache's."""
    if not isinstance(source, str | os.PathLike | dict):
        raise ValueError(f"settings must be a path or a dict; got {source!r:.80}")
    values = source if isinstance(source, dict) else files.read_settings(Path(source))
    if {"version", "computed", "weights"} <= values.keys():
        raise ValueError("this is a plan, not settings; name it in a settings file, as `plan: PATH`, or use Plan.load")
    if values.keys().isdisjoint(_SECTIONS):
        checks.known("key", values, _KEYS + _SECTIONS, ValueError)
        values = {"cache_config": values}
    if stray := [name for name in values if name in _KEYS]:
        raise ValueError(f"{stray[0]} must be inside the cache_config section, since there are sections")
    checks.known("section", values, _SECTIONS, ValueError)
    cache = values.get("cache_config")
    if not isinstance(source, dict) and isinstance(cache, dict) and "plan" in cache:
        cache["plan"] = _relative_to(Path(source).parent, cache["plan"])
    return values


def _relative_to(folder: Path, plan: object) -> object:
    if isinstance(plan, list):
        return [_relative_to(folder, each) for each in plan]
    return folder / Path(plan).expanduser() if isinstance(plan, str) else plan
