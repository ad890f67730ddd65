"""Compile a model's repeated blocks, each kind once, and a VAE's decoder."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Module

from cache_dit import checks, hooks, trees
from cache_dit.hooks import dynamo
from cache_dit.logger import Notes
from cache_dit.models import blocks, internals, pipelines
from cache_dit.optimize import lora
from cache_dit.optimize.state import state_of
from cache_dit.optimize.trial import first_line

Options = dict[str, Any]
_WHOLE, _PIECES, _EAGER = range(3)


def options_of(setting: object) -> Options | None:
    """The keywords for `torch.compile` that `compile=` stands for, or None for no compilation."""
    if setting is None or isinstance(setting, bool):
        return {} if setting else None
    if not isinstance(setting, Mapping):
        raise TypeError(f"compile must be True, False or a dict of torch.compile's keywords; got {setting!r:.80}")
    checks.known("keyword in compile", setting, list(inspect.signature(torch.compile).parameters)[1:], ValueError)
    try:
        internals.compiled_call(**setting)
    except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
        raise ValueError(f"compile={dict(setting)!r:.80} is refused by torch.compile: {first_line(error)}") from None
    return dict(setting)


def repeated_blocks(model: Module) -> list[Module]:
    """The blocks that the caches find, and the other kinds that the class declares. Of nested ones, the inner.

    A side stack of the same kind has other shapes, which would cost the main blocks their graph for fixed shapes.
    """
    names = internals.repeated_blocks(model)
    declared = [part for part in trees.submodules(model) if type(part).__name__ in names]
    try:
        found = [trees.unwrapped(block) for block in blocks.find_blocks(model)]
    except ValueError:
        if not declared:
            raise
        found = []
    kinds = set(map(type, found))
    both = dict.fromkeys(found + [block for block in declared if type(block) not in kinds])
    return [block for block in both if not any(part in both for part in trees.submodules(block)[1:])]


def image_vaes(target: object) -> list[Module]:
    """A video VAE's decoder keeps lists of earlier frames, for which it would be compiled over and over."""
    with_decoder = [
        vae for vae in pipelines.of_kind(target, "vae") if isinstance(getattr(vae, "decoder", None), Module)
    ]
    return [vae for vae in with_decoder if not any(isinstance(part, nn.Conv3d) for part in vae.modules())]


def reuses_memory(options: Options) -> bool:
    """Whether a graph may write each run's outputs over the last, as CUDA graphs do."""
    return uses_cuda_graphs(options) or options.get("backend") not in (None, "inductor", "eager", "aot_eager")


def uses_cuda_graphs(options: Options) -> bool:
    named = options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
    return named or bool((options.get("options") or {}).get("triton.cudagraphs")) or dynamo.uses_cuda_graphs()


class BlockCompiler:
    """Compiles some of a model's modules. Twins share their graphs, and a failure, so that none is met twice."""

    def __init__(self, modules: list[Module], options: Options, notes: Notes, gpu_only: bool = False) -> None:
        self.options, self.notes, self.gpu_only = options, notes, gpu_only
        self.graphs = [_Graph(module, self) for module in modules]
        self.calls = [internals.compiled_call(**options | {"fullgraph": whole}) for whole in (True, False)]
        self.levels: dict[type, int] = {}

    def run(self, module: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        """Run `module` as one graph; failing that, in pieces; failing that, eagerly."""
        parts, kind, failure = trees.submodules(module), type(module), None
        if not internals.TWINS_SHARE_GRAPHS and len(self.graphs) > 1:
            self.notes.warn_once(
                "compiled_one_by_one",
                f"torch {torch.__version__} compiles each of the {len(self.graphs)} blocks anew, so a first call is"
                " slow. torch 2.8 and later compile each kind of block once.",
            )
        lora.pass_scales_as_tensors(parts, (args, kwargs))
        level = max(self.levels.get(kind, _WHOLE), self._first_level(module, parts))
        while level != _EAGER:
            try:
                with dynamo.block_settings(level == _WHOLE, any(map(_has_quantized_weight, parts))):
                    output = self.calls[level](module, *args, **kwargs)
                break
            except internals.compile_errors() as error:
                failure, level = first_line(error), level + 1
        else:
            output = internals.plain_call(module)(*args, **kwargs)
        if failure:  # only now, since bad arguments fail in every way
            self.levels[kind] = level
            what = "It runs" if level == _EAGER else "What cannot be compiled runs"
            self.notes.warn_once(
                "not_compiled", f"{kind.__name__} did not compile as one graph ({failure}). {what} eagerly."
            )
        return trees.map_tensors(lambda _, x: x.clone(), output) if reuses_memory(self.options) else output

    def _first_level(self, module: Module, parts: list[Module]) -> int:
        """Offloading wraps `forward` in code that moves weights, which has to stay outside any graph."""
        wrapped = any("forward" in vars(part) for part in parts)
        if (wrapped or hooks.attached(module, hooks.HookOrder.WEIGHTS)) and uses_cuda_graphs(self.options):
            self.notes.warn_once(
                "cuda_graphs",
                "CUDA graphs are recorded again whenever offload or shard_weights moves a weight, which is slow;"
                " use compile=True or the mode 'max-autotune-no-cudagraphs'.",
            )
        return _PIECES if wrapped or self.options.get("fullgraph") is False else _WHOLE


class _Graph:
    """What one module's calls run, inside the caches' and parallelism's handlers."""

    def __init__(self, module: Module, compiler: BlockCompiler) -> None:
        self.module, self.compiler = weakref.ref(module), compiler
        self.replaced: Callable[..., object] | None = None

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self.module()
        assert module is not None
        eager = torch.compiler.is_dynamo_compiling() or internals.in_dispatch_mode()  # in a user's graph, or a counter
        if eager or (self.compiler.gpu_only and not _on_gpu((args, kwargs))):
            return internals.plain_call(module)(*args, **kwargs)
        args, kwargs = tuple(map(_canonical, args)), {name: _canonical(x) for name, x in kwargs.items()}
        return self.compiler.run(module, args, kwargs)


def install(model: Module, compiler: BlockCompiler | None) -> None:
    """Replace the model's compiler. A block that the user had compiled gets that graph back when ours comes off."""
    state = state_of(model)
    for graph in state.compiler.graphs if state.compiler else ():
        if (module := graph.module()) is not None:
            current = hooks.graph_of(module)  # another, if the user has compiled the block since
            hooks.set_graph(module, graph.replaced if current == graph else current)
            lora.restore_scales(trees.submodules(module))
    state.compiler = compiler
    for graph in compiler.graphs if compiler else ():
        if (module := graph.module()) is not None:
            graph.replaced = hooks.graph_of(module)
            hooks.set_graph(module, graph)


def _canonical(x: object) -> object:
    """A graph is made for its inputs' strides, and a first block is given tokens laid out otherwise than its twins."""
    if type(x) is tuple:  # a list or a dict is left alone, since the block may write into it
        return tuple(map(_canonical, x))
    if type(x) is not Tensor:
        return x
    if x.ndim == 3 and x.is_floating_point() and 0 not in x.stride():
        dense = x.stride() == (x.shape[1] * x.shape[2], x.shape[2], 1) and x.nbytes == x.untyped_storage().nbytes()
        x = x if dense else x.clone(memory_format=torch.contiguous_format)
    return x if x.requires_grad else x.detach()  # a view's base would be guarded too, such as one with a single frame


def _on_gpu(arguments: object) -> bool:
    return any(not x.is_cpu for x in trees.tensors(arguments).values())


def _has_quantized_weight(module: Module) -> bool:
    return hasattr(internals.weight_table(module).get("weight"), "__tensor_flatten__")
