"""What the tests of compare and tune share."""

import torch

import cache_dit
from benchmarks.models import reference

STEPS_ONLY = {"compile": False, "quantize_config": None, "attention_backend": False}


def requests_for(pipe, count, steps=8):
    return [reference.arguments(pipe, seed, steps) for seed in range(count)]


def picture(pipe, request, seed):
    """As a user would make it. Latents are read with -1 for black."""
    made = pipe(**request, generator=torch.Generator().manual_seed(seed))[0]
    return made / 2 + 0.5 if request["output_type"] == "latent" else made


def psnrs(pipe, requests, settings):
    """Each request's PSNR under `settings`, with no code of `tuning`. The pipeline ends with no cache."""
    cache_dit.disable_cache(pipe)
    uncached = [picture(pipe, request, seed) for seed, request in enumerate(requests)]
    cache_dit.enable_cache(pipe, **settings)
    made = [picture(pipe, request, seed) for seed, request in enumerate(requests)]
    cache_dit.disable_cache(pipe)
    return [
        min(100, -10 * (a.double() - b).square().mean().log10().item()) for a, b in zip(uncached, made, strict=True)
    ]


def on_call(pipe, number, action):
    """Do `action` when the transformer is entered for this time, counted from 1. Gives the list of calls so far."""
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) == number:
            action()

    pipe.transformer.register_forward_pre_hook(hook)
    return calls


def raising(error):
    def action():
        raise error

    return action


def state_of(pipe):
    """All that must be as it was: weights, attributes, the random state, and the picture with its statistics."""
    parts = [pipe, *(part for model in (pipe.transformer, pipe.vae) if model is not None for part in model.modules())]
    state = {
        "weights": {name: (type(w), w.detach().numpy().tobytes()) for name, w in pipe.transformer.state_dict().items()},
        "attributes": [(type(part), sorted(vars(part))) for part in parts],
        "random": torch.get_rng_state().tolist(),
        "summary": repr(cache_dit.summary(pipe, logging=False)),
        "bars": dict(pipe._progress_bar_config),
    }
    return state | {"picture": reference.generate(pipe, 0, 6).tolist()}
