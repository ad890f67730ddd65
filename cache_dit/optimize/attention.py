"""Give one model an attention backend: a named one, or the fastest exact one. diffusers' global backend stays."""

import functools
import math
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch.nn import Module, ModuleList

from cache_dit import checks, hooks, parallel, trees
from cache_dit.hooks import Call, HookOrder
from cache_dit.models import attention, conventions, internals
from cache_dit.optimize import compilation, kernels, outliers, trial
from cache_dit.optimize.kernels import AttentionSample
from cache_dit.optimize.state import set_check, state_of
from cache_dit.parallel.comm.group import RankGroup

AUTO, DEFAULT = "auto", "native"
_ALIASES = {"_sdpa_cudnn": "_native_cudnn", "sage3": "sage_blackwell_hub"}  # cache-dit's names
# On the model, so that a copy has it too: the choice, what the processors were given, and what each had before.
_RECORD = "_cache_dit_attention_backend"
_LEAST_GAIN = 1.03  # below which the timer's noise would decide


def name_of(setting: object) -> str:
    """diffusers' name for a backend."""
    if not isinstance(setting, str):
        raise TypeError(f"attention_backend must be a name, such as 'auto' or 'flash'; got {setting!r:.80}")
    name = _ALIASES.get(setting.lower(), setting.lower())
    if name not in (AUTO, DEFAULT):
        if not attention.backends():
            raise ValueError(f"attention_backend={setting!r} needs diffusers 0.35 or later")
        checks.known("attention_backend", [name], [AUTO, *attention.backends()], ValueError)
    return name


class BackendChoice:
    """One model's choice: what was `asked` for, and the `name` that "auto" has found for it."""

    def __init__(self, asked: str, name: str) -> None:
        self.asked, self.name = asked, name
        self.replaced: list[tuple[object, object]] = []
        self.chosen_for: tuple[object, ...] | None = None
        self.may_mask = False

    def put_on(self, model: Module) -> None:
        owners = _blocks(model) if self.asked == AUTO else [model]  # only what is timed is changed
        able = attention.processors(ModuleList(owners), internals.ATTENTION_BACKEND)
        self.replaced = [(each, vars(each).get(internals.ATTENTION_BACKEND)) for each in able]
        if not able:
            if self.asked not in (AUTO, DEFAULT):
                state_of(model).notes.warn_once(
                    "no_attention_backend",
                    f"attention_backend={self.asked!r} has no effect: {type(model).__name__}'s attention processors"
                    " call torch themselves.",
                )
            self.name = DEFAULT
            return
        self._use(model, self.name)
        if self.asked == AUTO:
            set_check(model, "attention", self._choose)
        elif kernels.is_lossy(self.name):
            set_check(model, "attention", self._check_lossy)

    def _use(self, model: Module, name: str) -> None:
        self.name, given = name, attention.backends()[DEFAULT if name == AUTO else name]
        vars(model)[_RECORD] = self.asked, name, given, self.replaced
        for processor, _ in self.replaced:
            vars(processor)[internals.ATTENTION_BACKEND] = given

    def _choose(self, call: Call) -> None:
        """Time the backends on the first block's attentions. Only what may rule the winner out repeats that."""
        model, tensors = call.target, trees.tensors(call.arguments)
        sharded = hooks.attached(model, HookOrder.PARALLEL)
        # A model makes a mask from an argument that is one, or from a list of prompts whose lengths may differ.
        lists = any(isinstance(value, list) and len(value) > 1 for value in call.arguments.values())
        self.may_mask |= lists or any(conventions.matches("mask", key) for path in tensors for key in path)
        first = next(iter(tensors.values()), torch.empty(0))
        situation = first.device, first.dtype, self.may_mask, sharded and weakref.ref(sharded)
        if situation == self.chosen_for:
            return
        self._use(model, DEFAULT)
        names = _candidates(model)
        seconds = dict.fromkeys(names, 0.0)

        def see(sample: AttentionSample) -> None:
            for name in names:
                if seconds[name] < math.inf:
                    seconds[name] += sample.seconds(name, self.may_mask)

        def first_block(inner: Call) -> None:
            _watch(see, inner)
            raise trial.SeenEnough

        if failure := trial.run(call, dict.fromkeys(_blocks(model), first_block)):
            seconds = dict.fromkeys(names, math.inf)
            text = f"{type(model).__name__} keeps the default attention backend, as none could be timed ({failure})."
            state_of(model).notes.warn_once("trial_failed", text)
        if sharded:
            seconds = _slowest_of_ranks(sharded.group, seconds)  # type: ignore[attr-defined]
        best = min(seconds, key=seconds.__getitem__)
        self._use(model, best if seconds[best] * _LEAST_GAIN < seconds[DEFAULT] else DEFAULT)
        self.chosen_for = situation

    def _check_lossy(self, call: Call) -> None:
        """Compare the backend with the default in every attention of the first call. Some models overflow its range."""
        model, name, errors = call.target, self.name, [0.0]
        set_check(model, "attention", None)
        self._use(model, DEFAULT)
        watch = functools.partial(_watch, lambda sample: errors.append(sample.error(name)))
        failure = trial.run(call, {model: watch})
        self._use(model, name)
        notes, owner = state_of(model).notes, type(model).__name__
        if max(errors) > outliers.TOLERANCE:
            notes.warn_once(
                "lossy_attention",
                f"attention_backend={name!r} errs by up to {max(errors):.0%} in {owner}, so the result may be black or"
                " noise; use 'auto'.",
            )
        elif failure:
            notes.warn_once("trial_failed", f"attention_backend={name!r} was not checked on {owner} ({failure}).")


def choice_for(model: Module, name: str) -> BackendChoice:
    """Refuse what must be refused, and change nothing. Asking for "auto" again keeps what it has measured."""
    if name not in (AUTO, DEFAULT):
        _check_named(model, name)
    current = choice_of(model)
    return current if current and current.asked == name else BackendChoice(name, name)


def choice_of(model: Module) -> BackendChoice | None:
    record = vars(model).get(_RECORD)
    return state_of(model).backend or (BackendChoice(*record[:2]) if record else None)


def install(model: Module, backend: BackendChoice | None) -> None:
    """Replace the model's backend, which it may have from the model that it is a copy of."""
    set_check(model, "attention", None)
    *_, given, replaced = vars(model).pop(_RECORD, (None, ()))
    for processor, before in replaced:
        if vars(processor).get(internals.ATTENTION_BACKEND) == given:  # else the user has set another since
            del vars(processor)[internals.ATTENTION_BACKEND]
            if before is not None:
                vars(processor)[internals.ATTENTION_BACKEND] = before
    state_of(model).backend = backend
    if backend:
        backend.put_on(model)


def _check_named(model: Module, name: str) -> None:
    if not hasattr(model, "set_attention_backend"):
        raise ValueError(
            f"attention_backend={name!r} needs a model of diffusers 0.35 or later;"
            f" this {type(model).__name__} has no set_attention_backend"
        )
    attention.check_installed(name)
    _check_parallelism(model, name)


def _blocks(model: Module) -> list[Module]:
    with suppress(ValueError):
        return compilation.repeated_blocks(model)
    return []


def _watch(see: Callable[[AttentionSample], None], call: Call) -> object:
    with trial.Watch(internals.TORCH_SDPA, lambda *args, **kwargs: see(AttentionSample(*args, **kwargs))):
        return call()


def _check_parallelism(model: Module, name: str) -> None:
    config = parallel.config_of(model)
    ours = config is not None and config.backend is parallel.ParallelismBackend.NATIVE
    if (ours or getattr(model, internals.PARALLEL_CONFIG, None)) and not internals.supports_context_parallel(name):
        raise ValueError(f"attention_backend={name!r} does not work with diffusers' own context parallelism")
    parallel.check_attention_backend(model, name)


def _candidates(model: Module) -> list[str]:
    names = [DEFAULT]
    for name in kernels.exact_backends():
        with suppress(ValueError):
            _check_parallelism(model, name)
            names += [name] * (name != DEFAULT)
    return names


def _slowest_of_ranks(group: RankGroup, seconds: dict[str, float]) -> dict[str, float]:
    """The ranks must agree. Each gives a time for every backend that diffusers knows, installed there or not."""
    names = list(attention.backends())
    mine = torch.tensor([seconds.get(name, math.inf) for name in names], device=group.device)
    return dict(zip(names, group.all_gather(mine).view(-1, len(names)).amax(0).tolist(), strict=True))
