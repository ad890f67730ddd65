"""Run one configuration, given as plain data, through whichever `cache_dit` is installed: ours, or cache-dit 1.5.3."""

import dataclasses
import math

import torch

import cache_dit
from benchmarks.models import reference, zoo

PIPELINES = ("flux", "wan", "pixart")
FIGURES = (
    *("cached_steps", "cfg_cached_steps", "accumulated_cached_steps", "cfg_accumulated_cached_steps"),
    *("accumulated_executed_steps", "accumulated_transformer_executed_steps"),
    *("pruned_steps", "pruned_blocks", "actual_blocks", "cfg_pruned_steps", "cfg_pruned_blocks"),
)


def run(case):
    """The output, and what `summary` and `strify` then say."""
    is_pipeline = case["model"] in PIPELINES
    subject, inputs = (reference.load(case["model"]), None) if is_pipeline else zoo.build(case["model"])
    target = subject
    if "stacks" in case:
        model = subject.transformer if is_pipeline else subject
        target = cache_dit.BlockAdapter(
            pipe=subject if is_pipeline else None,
            transformer=model,
            blocks=[getattr(model, name) for name in case["stacks"]],
            forward_pattern=[cache_dit.ForwardPattern[name] for name in case["stacks"].values()],
        )
    options = {"cache_config": _build(case["cache"])}
    if "calibrator" in case:
        options["calibrator_config"] = _build(case["calibrator"])
    if "modifiers" in case:
        partial = (cache_dit.DBCacheConfig().reset(**fields) for fields in case["modifiers"])
        options["params_modifiers"] = [cache_dit.ParamsModifier(cache_config=config) for config in partial]
    cache_dit.enable_cache(target, **options)
    try:
        output = (
            reference.generate(subject, case["seed"], case["steps"]) if is_pipeline else _loop(subject, inputs, case)
        )
        entries = [dataclasses.asdict(stats) for stats in cache_dit.summary(subject, logging=False)]
        if case["calls"] == 2 and case["cache"].get("force_refresh_step_hint", 0) % 2:
            for stats in entries:  # 1.5.3 counts twice each step that such a refresh splits
                stats["accumulated_executed_steps"] = 0
        return output, {
            "label": cache_dit.strify(subject),
            "figures": [{name: stats[name] for name in FIGURES if stats[name]} for stats in entries],
            "distances": [d for name in ("residual_diffs", "cfg_residual_diffs") for d in _flat(entries[-1][name])],
        }
    finally:
        cache_dit.disable_cache(target)


def _build(settings):
    return getattr(cache_dit, settings["class"])(**{name: v for name, v in settings.items() if name != "class"})


def _flat(distances):
    return [d for value in distances.values() for d in (value if isinstance(value, list) else [value])]


@torch.no_grad()
def _loop(model, inputs, case):
    """A bare model's outputs while its latent turns smoothly, with a second prompt if the case has two calls a step."""
    start = inputs["hidden_states"]
    end = torch.randn(start.shape, generator=torch.Generator().manual_seed(case["seed"]))
    prompts = [{}]
    if case["calls"] == 2:
        prompts.append({"encoder_hidden_states": inputs["encoder_hidden_states"] * -0.5})
    outputs = []
    for step in range(case["steps"]):
        angle = (step / case["steps"]) ** 2
        latent = math.cos(angle) * start + math.sin(angle) * end
        outputs += [model(**inputs | prompt | {"hidden_states": latent.clone()})[0] for prompt in prompts]
    return torch.stack(outputs)


def fingerprint(output):
    """Eight fixed random mixtures of all the output's values, each on the scale of one value."""
    weights = torch.randn(8, output.numel(), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return [round(value, 7) for value in (weights @ output.flatten().double() / math.sqrt(output.numel())).tolist()]
