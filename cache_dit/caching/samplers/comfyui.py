"""The ComfyUI node. The `__init__.py` at the repository's root hands it to ComfyUI, and nothing else imports it."""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cache_dit import checks, trees
from cache_dit.caching.samplers.sampler import latest_stats, wrap_sampler
from cache_dit.caching.steps.schedule import FEWEST_COMPUTED
from cache_dit.logger import Notes, init_logger

Comfy = Any  # an object of ComfyUI's, whose classes cannot be imported outside it

_WRAPPER = ("outer_sample", "cache_dit")  # the kind of wrapper that is given the sampler, and our key
_SIGMA_NAME = re.compile(r"sigma_(start|end|hi|lo)|(start|end)_sigma")  # as the model patches of ComfyUI keep a range


class CacheDiTSpeedup:
    """Gives a clone of the model, with which every sampler node calls it less often."""

    CATEGORY, FUNCTION, RETURN_TYPES = "advanced/model", "patch", ("MODEL",)
    DESCRIPTION = "Runs the model at some of the sampler's steps, and forecasts the others. Leave `steps` as it is."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple]]:
        tooltip = "2 runs the model at half of the steps, and 3 at a third. 1 changes nothing."
        speedup = {"default": 2.0, "min": 1.0, "max": 10.0, "step": 0.1, "tooltip": tooltip}
        return {"required": {"model": ("MODEL",), "speedup": ("FLOAT", speedup)}}

    def patch(self, model: Comfy, speedup: float) -> tuple[Comfy]:
        checks.number("speedup", speedup, 1)  # ComfyUI checks a widget's range, but not a linked value's
        clone = model.clone()
        clone.remove_wrappers_with_key(*_WRAPPER)  # of two such nodes in a row, the later counts
        if speedup != 1:
            clone.add_wrapper_with_key(*_WRAPPER, functools.partial(_outer_sample, speedup))
        return (clone,)


NODE_CLASS_MAPPINGS = {"CacheDiTSpeedup": CacheDiTSpeedup}
NODE_DISPLAY_NAME_MAPPINGS = {"CacheDiTSpeedup": "Cache-DiT Speedup"}


def _outer_sample(
    speedup: float, executor: Comfy, noise: Comfy, latent: Comfy, sampler: Comfy, *args: object, **kwargs: object
) -> torch.Tensor:
    guider = executor.class_obj
    if guider.model_options.get("transformer_options", {}).get("easycache"):
        Notes().warn_once(
            "other_cache",
            "Cache-DiT Speedup is off, because the model also has EasyCache or LazyCache, and together they damage"
            " the picture. Remove that node.",
        )
    elif not hasattr(sampler, "sampler_function"):
        Notes().warn_once(
            "unsupported_sampler",
            f"Running {type(sampler).__name__} uncached: it has no sampler function. Use one of KSampler's samplers.",
        )
    else:
        sampler = copy.copy(sampler)  # ComfyUI keeps the original for other nodes and later prompts
        sampler.sampler_function = functools.partial(_sample, sampler.sampler_function, speedup, guider)
    return executor(noise, latent, sampler, *args, **kwargs)


def _sample(
    fn: Callable[..., torch.Tensor],
    speedup: float,
    guider: Comfy,
    model: Comfy,
    x: torch.Tensor,
    sigmas: torch.Tensor,
    *,
    extra_args: dict[str, Comfy],
    **options: object,
) -> torch.Tensor:
    """Wrap the sampler only now, when the guider has turned its percentages into sigmas."""
    from comfy.model_sampling import CONST

    sampling = guider.model_patcher.get_model_object("model_sampling")
    changes = {*_cond_sigmas(guider.conds, sigmas.tolist()), *_patch_sigmas(guider.model_options)}
    fast = wrap_sampler(
        fn,
        speedup,
        min_computed_steps=FEWEST_COMPUTED,  # one widget serves every sampler node, also those of a few steps
        changes_at=[sigma for sigma in changes if sigma < sampling.percent_to_sigma(0.0)],
        flow_matching=isinstance(sampling, CONST),
    )
    mask = extra_args.get("denoise_mask")
    if "denoise_mask_function" in guider.model_options and mask is not None and ((mask > 0) & (mask < 1)).any():
        Notes().warn_once(
            "conditioning_changes",
            "Differential Diffusion moves the edge of a soft mask at every step, which forecasts follow badly. Where"
            " the mask is soft, the picture may be no closer than with fewer steps. Use a hard mask, or speedup=1.",
        )
    result = fast(model, x, sigmas, extra_args=extra_args, **options)
    for stats in latest_stats(fast) or ():
        report = f"Cache-DiT Speedup computed {len(stats.computed_steps)} of {stats.steps} steps"
        if 0 < stats.steps < FEWEST_COMPUTED * speedup and not stats.notes:
            Notes().warn_once("few_steps", f"{report}: fewer would damage the picture. It saves more on longer runs.")
        else:
            init_logger(__name__).info("%s.", report)
    return result


def _cond_sigmas(conds: Mapping[str, list[dict] | None], grid: Sequence[float]) -> Iterator[float]:
    """Where a prompt or a ControlNet starts or ends, or a hook goes to its next keyframe."""
    for cond in (cond for group in conds.values() for cond in group or ()):
        yield from (float(cond[name]) for name in ("timestep_start", "timestep_end") if name in cond)
        control = cond.get("control")
        while control is not None:
            yield from map(float, control.timestep_range or ())
            control = control.previous_controlnet
        for hook in getattr(cond.get("hooks"), "hooks", ()):
            yield from _keyframe_sigmas(hook.hook_keyframe.keyframes, grid)


def _keyframe_sigmas(keyframes: Sequence[Comfy], grid: Sequence[float]) -> Iterator[float]:
    """A keyframe may be guaranteed some calls, which delay the next one. Skipped steps would not count, so none is."""
    free = 0  # the first step at which the keyframes so far have had their calls
    for index, keyframe in enumerate(keyframes):
        due = sum(sigma > keyframe.start_t for sigma in grid) if index else 0
        start, calls = max(due, free), keyframe.guarantee_steps * (keyframe.start_t <= grid[0])
        free = start + calls
        if index:
            yield float(keyframe.start_t)
        if start > due or calls > 1:
            yield from grid[due : max(free, start + 1)]


def _patch_sigmas(model_options: Mapping[str, object]) -> Iterator[float]:
    """Where a model patch, such as skip-layer guidance, starts or ends. It does not say, so we go by its variables."""
    for _, patch in trees.leaves(model_options):
        variables = dict(getattr(getattr(patch, "__self__", patch), "__dict__", {}))
        if inspect.isfunction(patch):
            for name, cell in zip(patch.__code__.co_freevars, patch.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the variable was never set
                    variables[name] = cell.cell_contents
        yield from (v for name, v in variables.items() if _SIGMA_NAME.fullmatch(name) and isinstance(v, float))
