"""Put compilation, quantisation and an attention backend on a pipeline or a model, and take them off again."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch.nn import Module

from cache_dit import hooks, trees
from cache_dit.models import pipelines
from cache_dit.models.protocols import Target
from cache_dit.optimize import attention, compilation, kernels, quant_types, quantization
from cache_dit.optimize.compilation import BlockCompiler
from cache_dit.optimize.config import config_of, plain
from cache_dit.optimize.state import state_of

_Model = TypeVar("_Model")


def check(*, compile: object = None, quantize_config: object = None, attention_backend: object = None) -> None:
    """Refuse what is wrong for any model."""
    compilation.options_of(compile)
    if quantize_config is not None:
        config_of(quantize_config)
    if attention_backend is not None:
        attention.name_of(attention_backend)


def named_backend(setting: object) -> str | None:
    """diffusers' name for the backend that `attention_backend=` asks for. None if that is left open."""
    name = None if setting is None else attention.name_of(setting)
    return None if name == attention.AUTO else name


def prepare(
    target: Target, *, compile: object = None, quantize_config: object = None, attention_backend: object = None
) -> Callable[..., None]:
    """Refuse what must be refused, and return a function that applies the rest.

    None leaves a thing as it is, and `compile=False` turns compilation off. If the function is given an `ExitStack`,
    the weights stay quantised only until that closes.
    """
    compilers = {} if compile is None else _compilers(target, compilation.options_of(compile))
    backends = {} if attention_backend is None else _backends(target, attention.name_of(attention_backend))
    jobs = [] if quantize_config is None else quantization.jobs(target, config_of(quantize_config))

    def apply(until: ExitStack | None = None) -> None:
        for job in jobs:
            job.run(until)
        _install(compilers, backends)
        for job in jobs:
            if job.model in pipelines.models_of(target):  # a text encoder is quantised for its memory
                job.warn_if_slow(any(map(hooks.graph_of, trees.submodules(job.model))))

    return apply


def quantize(module: _Model, quantize_config: object = None, **kwargs: object) -> _Model:
    """Quantise a model, or a pipeline's transformers, in place and for good, and return it.

    `quantize_config` is a type's name, a `QuantizeConfig` or a torchao config. Keywords set fields of the config.
    """
    config = config_of({} if quantize_config is None else quantize_config).update(**kwargs)
    prepare(module, quantize_config=config)()  # type: ignore[arg-type]
    return module


def undo(target: Target) -> None:
    """Take compilation and the attention backend off. Quantised weights stay."""
    _install(dict.fromkeys(_models(target)), dict.fromkeys(_models(target)))


@contextmanager
def temporarily(target: Target, **settings: object) -> Iterator[None]:
    """Inside, exactly these keywords of `prepare` are on, beside weights that were quantised before."""
    apply, states = prepare(target, **settings), {model: state_of(model) for model in _models(target)}
    with ExitStack() as stack:
        compilers = {model: state.compiler for model, state in states.items()}
        stack.callback(_install, compilers, {model: attention.choice_of(model) for model in states})
        for state in states.values():  # a warning that is given inside is not used up
            stack.callback(setattr, state.notes, "codes", state.notes.codes)
            state.notes.codes = {}
        undo(target)
        apply(stack)
        yield


def applied(target: Target) -> dict[str, Any]:
    """What is on, in plain JSON, under the names of `prepare`'s keywords. "auto" gives its choice once it has one."""
    found: dict[str, Any] = {}
    for model in reversed(pipelines.models_of(target)):
        if compiler := state_of(model).compiler:
            found["compile"] = plain(compiler.options) or True
        if backend := attention.choice_of(model):
            found["attention_backend"] = backend.name
    denoisers = pipelines.denoisers(target)
    parts = pipelines.components(target) if pipelines.is_pipeline(target) else denoisers
    records = {
        name: record for name, part in parts.items() if (record := quantization.record_of(trees.unwrapped(part)))
    }
    if records:
        first = next(iter(records.values()))
        alike = records == dict.fromkeys(denoisers, first)
        found["quantize_config"] = plain(first if alike else {"components_to_quantize": records})
    return found


def notes(target: Target) -> dict[str, str]:
    """The code of each warning that has been given about the target's models, by its text."""
    return {text: code for model in _models(target) for text, code in state_of(model).notes.codes.items()}


def available(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """For each of `prepare`'s keywords, a line on what can run here."""
    try:
        types = ", ".join(name for name in quant_types.TYPES if not quant_types.why_not(name, device, dtype))
    except ImportError as error:
        types = str(error)
    x = torch.ones(1, 2, 16, 64, device=device, dtype=dtype)
    sample = kernels.AttentionSample(x, x, x, x)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch explains each kernel that does not apply
        backends = [name for name in kernels.exact_backends() if sample.seconds(name, False) < float("inf")]
    has_compiler = any(map(shutil.which, ("g++", "clang++", "cl")))
    return {
        "compile": "available" if has_compiler else "no C++ compiler is on the PATH, so blocks may run eagerly",
        "quantize_config": types or f"no type runs in {dtype}",
        "attention_backend": ", ".join(backends) or "needs diffusers 0.35 or later",
    }


def _models(target: Target) -> list[Module]:
    parts = pipelines.components(target).values() if pipelines.is_pipeline(target) else ()
    return list(dict.fromkeys([*pipelines.models_of(target), *map(trees.unwrapped, parts)]))


def _compilers(target: Target, options: compilation.Options | None) -> dict[Module, BlockCompiler | None]:
    if options is None:
        return dict.fromkeys(_models(target))
    found: dict[Module, BlockCompiler | None] = {}
    for model in pipelines.models_of(target):
        found[model] = BlockCompiler(compilation.repeated_blocks(model), options, state_of(model).notes)
    for vae in compilation.image_vaes(target):
        found[vae] = BlockCompiler([vae.get_submodule("decoder")], options, state_of(vae).notes, gpu_only=True)
    return found


def _backends(target: Target, name: str) -> dict[Module, attention.BackendChoice | None]:
    return {model: attention.choice_for(model, name) for model in pipelines.models_of(target)}


def _install(
    compilers: dict[Module, BlockCompiler | None], backends: dict[Module, attention.BackendChoice | None]
) -> None:
    for model, backend in backends.items():
        attention.install(model, backend)
    for model, compiler in compilers.items():
        compilation.install(model, compiler)
