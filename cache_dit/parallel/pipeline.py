"""The handler of a parallel pipeline: every rank starts a call in the same state, and all succeed or all fail."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack

from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.hooks import Call, HookOrder
from cache_dit.models import conventions, pipelines
from cache_dit.models.weights import readable_weights
from cache_dit.parallel import fsdp, inspection
from cache_dit.parallel.cfg.model import CFGModel
from cache_dit.parallel.comm import sync
from cache_dit.parallel.layout import RankLayout
from cache_dit.parallel.vae import model as vae


class ParallelPipeline:
    def __init__(self, models: list[Module], layout: RankLayout) -> None:
        self.known, self.layout, self.group = weakref.WeakSet(models), layout, layout.group

    def __call__(self, call: Call) -> object:
        pipe, models = call.target, pipelines.models_of(call.target)
        if all(model in self.known and not hooks.attached(model, HookOrder.PARALLEL) for model in models):
            return call()  # disabled on the models themselves, or through another pipeline that shares them
        with self.group.exclusive(), sync.report_errors(self.group):
            arguments = trees.by_name(type(pipe).__call__, call.args, call.kwargs)
            shared = {name: value for name, value in arguments.items() if not conventions.matches("per_rank", name)}
            what = f"{inspection.describe_call(pipe, shared | _scheduler(pipe))} with {inspection.outline(models)}"
            latents_only = arguments.get("output_type") == "latent"
            used = pipelines.of_kind(pipe, "controlnet")
            used += pipelines.of_kind(pipe, "text_encoder") if shared.get("prompt") is not None else []
            weights, inputs = readable_weights(models + used), [x for _, x in trees.leaves(shared)]
            some_do_not_decode = sync.assert_in_sync(self.group, what, (), weights, latents_only, exact=inputs)
            self.group.broadcast_rng_state()
            for model in models:
                if model not in self.known:  # it was assigned after enabling
                    handler = self.layout.handler(model)
                    if self.layout.config.shard_weights:
                        fsdp.check(model)
                        fsdp.shard(model, self.group, checks_ranks=False)
                    hooks.attach(model, HookOrder.PARALLEL, handler)
                    self.known.add(model)
            # Enabling another pipeline that shares the models replaces their handlers, so ask those.
            handlers = (hooks.attached(model, HookOrder.PARALLEL) for model in models)
            guidances = dict.fromkeys(each.guidance for each in handlers if isinstance(each, CFGModel))
            with vae.one_request(), ExitStack() as stack:
                for guidance in guidances:
                    stack.enter_context(guidance.generation(pipe, arguments))
                if some_do_not_decode:
                    stack.enter_context(vae.alone("decode"))
                output = call.proceed(*call.args, **_with_callbacks_alone(call.kwargs))
            sync.assert_in_sync(self.group, f"finished its call of {type(pipe).__name__}")
            return output


def _scheduler(pipe: object) -> dict[str, object]:
    """Its settings. A small difference in them would pass for rounding in the latents."""
    config = getattr(scheduler := getattr(pipe, "scheduler", None), "config", None)
    settings = {name: x for name, x in config.items() if name[0] != "_"} if isinstance(config, dict) else {}
    return {"scheduler": [type(scheduler).__name__, settings]}


def _with_callbacks_alone(kwargs: dict[str, object]) -> dict[str, object]:
    """A callback that decodes a preview often does so on one rank only."""

    def wrapped(callback: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(callback)
        def run(*args: object, **kwargs: object) -> object:
            with vae.alone("decode", "encode"):
                return callback(*args, **kwargs)

        return run

    callbacks = {name: x for name, x in kwargs.items() if conventions.matches("callback", name) and callable(x)}
    # Pipelines recognise diffusers' callback classes, which have `tensor_inputs`, by their type.
    return kwargs | {name: wrapped(value) for name, value in callbacks.items() if not hasattr(value, "tensor_inputs")}
