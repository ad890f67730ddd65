"""Every private name of torch and diffusers that we use, but the resolver that `compat` patches. `nox` tests them."""

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.attention import SDPBackend

from cache_dit.logger import init_logger
from cache_dit.models.protocols import Pipeline, Scheduler

# Attributes that callers also set for the length of a call.
ATTENTION_BACKEND = "_attention_backend"  # of an attention processor
PARALLEL_CONFIG = "_parallel_config"  # of a model and its attention processors
PROGRESS_BAR_CONFIG = "_progress_bar_config"  # of a pipeline

LORA_STATE = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")  # attributes of peft's layers


def _of_torch(path: str, default: object) -> Any:
    """For a name that every user needs, so that a torch without it loses one feature and not the import."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return default


def unwrapped(module: Module) -> Module:
    """The model inside what `torch.compile` returns."""
    return module._modules.get("_orig_mod") or module


def submodules(model: Module) -> list[Module]:
    """`model` and every module in it, breadth first. Several times quicker than `modules()`, which also makes names."""
    found: list[Any] = [model]
    seen = {model, None}
    for module in found:
        if children := module._modules:
            for child in children.values():
                if child not in seen:
                    seen.add(child)
                    found.append(child)
    return found


def diffusers_hooks(module: Module) -> dict[str, Any]:
    """The hooks in this module's own `HookRegistry`, by name."""
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else registry.hooks


def hooked_parts(model: Module) -> list[Module]:
    """The modules in `model` that have a `HookRegistry`."""
    return [part for part in submodules(model) if "_diffusers_hook" in part.__dict__]


def offload_hook(module: Module) -> Any:
    """The hook of group offload on this module itself, or None."""
    return diffusers_hooks(module).get("group_offloading")


def has_accelerate_hooks(model: Module) -> bool:
    """Whether accelerate moves any part of `model` between devices, as CPU offload and `device_map` do."""
    return any(hasattr(part, "_hf_hook") for part in model.modules())


def stateful_hooks(model: Module) -> list[type]:
    """The classes of the hooks anywhere in `model` that keep state between calls."""
    hooks = (hook for part in hooked_parts(model) for hook in diffusers_hooks(part).values())
    return [type(hook) for hook in hooks if getattr(hook, "_is_stateful", False)]


def diffusers_cache(model: Module) -> str | None:
    """The name of diffusers' own cache on `model`, if it has one. Its only stateful hooks are its caches."""
    if config := getattr(unwrapped(model), "_cache_config", None):
        return type(config).__name__
    return next((cls.__name__ for cls in stateful_hooks(model) if cls.__module__.startswith("diffusers.")), None)


def attention_backend(processor: object) -> str:
    """The name of the backend that `dispatch_attention_fn` picks for this attention processor."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    if dispatch is None or not hasattr(processor, ATTENTION_BACKEND):
        return "native"
    backend = getattr(processor, ATTENTION_BACKEND) or dispatch._AttentionBackendRegistry.get_active_backend()[0]
    return getattr(backend, "value", backend)


def cp_plan(model: Module) -> dict[str, object] | None:
    return getattr(model, "_cp_plan", None)


def repeated_blocks(model: Module) -> list[str]:
    """The names of the block classes that the model declares for regional compilation."""
    return getattr(model, "_repeated_blocks", None) or []


def num_timesteps(pipe: Pipeline) -> int | None:
    """The length of the pipeline's current denoising loop, where it records one."""
    return getattr(pipe, "_num_timesteps", None)


def execution_device(pipe: Pipeline) -> torch.device:
    """Where the pipeline computes, also under CPU offload."""
    return pipe._execution_device  # type: ignore[attr-defined]


def set_config(scheduler: Scheduler, config: object) -> None:
    vars(scheduler)["_internal_dict"] = config


def converts_sigmas(scheduler: Scheduler) -> bool:
    """Whether the scheduler turns its sigmas into variance-preserving scales, as DPM-Solver and UniPC do."""
    return hasattr(scheduler, "_sigma_to_alpha_sigma_t")


def cp_plan_modules(model: Module, path: str) -> list[Module]:
    """The modules that a key of a `cp_plan` names, as diffusers resolves it."""
    from diffusers.hooks.context_parallel import _get_submodule_by_name

    found = _get_submodule_by_name(model, path)
    return found if isinstance(found, list) else [found]


def cp_plan_entry(split: tuple[str, ...] | None) -> object:
    """A value of a `cp_plan`: split these arguments along dim 1, or with None, gather the output along it."""
    from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput

    return dict.fromkeys(split, ContextParallelInput(split_dim=1)) if split else ContextParallelOutput(gather_dim=1)


def parallel_groups(model: Module) -> "list[torch.distributed.ProcessGroup]":
    """The ranks among which diffusers' own `enable_parallelism` shards the model's tokens or weights, if it does."""
    config = getattr(model, PARALLEL_CONFIG, None)
    meshes = (
        getattr(getattr(config, "context_parallel_config", None), "_flattened_mesh", None),
        getattr(getattr(config, "tensor_parallel_config", None), "_mesh", None),
    )
    return [mesh.get_group(dim) for mesh in meshes if mesh is not None for dim in range(mesh.ndim)]


def attention_backends() -> dict[str, Callable[..., Any]]:
    """The live table in which `dispatch_attention_fn` looks a backend's function up. Empty before diffusers 0.35."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return {} if dispatch is None else dispatch._AttentionBackendRegistry._backends


def load_attention_backend(name: str) -> None:
    """Raise unless the packages of this backend are installed, and fetch its kernel if it comes from the Hub."""
    dispatch = sys.modules["diffusers.models.attention_dispatch"]
    for step in ("_check_attention_backend_requirements", "_maybe_download_kernel_for_backend"):
        getattr(dispatch, step, lambda _: None)(dispatch.AttentionBackendName(name))


def wrapped_forwards(module: Module) -> list[object]:
    """What runs in place of the class's `forward`: an instance's own, and the hooks of diffusers and accelerate."""
    state = vars(module)
    references = getattr(state.get("_diffusers_hook"), "_fn_refs", ())
    inner = (getattr(reference, name, None) for reference in references for name in ("forward", "original_forward"))
    found = (state.get("forward"), state.get("_old_forward"), state.get("_hf_hook"), *diffusers_hooks(module).values())
    return [code for code in (*found, *inner) if code is not None]


MODULE_APPLY = "_apply"  # the method through which `to`, `cuda`, `half` and their like convert a module's weights


def weight_table(module: Module) -> dict[str, Any]:
    """The live table of a module's own parameters. Writing to it is ten times quicker than `setattr`."""
    return module._parameters


def own_state(module: Module) -> list[Tensor]:
    """The parameters and buffers that a checkpoint holds of this module itself, without running its hooks."""
    buffers = [x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set]
    return [x for x in (*module._parameters.values(), *buffers) if x is not None]


def write_count(x: Tensor) -> int:
    """It grows when `x` is changed in place, unless through `x.data`, or `x` was made in inference mode."""
    return 0 if x.is_inference() else getattr(x, "_version", 0)


def group_store(group: "torch.distributed.ProcessGroup") -> "torch.distributed.Store":
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return torch.distributed.distributed_c10d._get_process_group_store(group)  # older releases


def group_timeout(group: Any, device: torch.device) -> timedelta | None:
    """None where this torch does not tell, which `new_group` takes to mean its default."""
    try:
        return group._get_backend(device).options._timeout
    except AttributeError:
        return None


def flat_group(mesh: "torch.distributed.device_mesh.DeviceMesh") -> "torch.distributed.ProcessGroup":
    """The process group of all the ranks of a mesh."""
    if mesh.ndim > 1 and not hasattr(mesh, "_flatten"):
        raise ValueError(f"torch {torch.__version__} cannot join a mesh's axes; pass a mesh with one axis, or a group")
    return (mesh._flatten() if mesh.ndim > 1 else mesh).get_group()


class FusedAttention(NamedTuple):
    """A kernel under `scaled_dot_product_attention`. Unlike that function, it also returns the log-sum-exp."""

    op: Callable[..., tuple[Tensor, ...]]
    mask_name: str  # empty if it takes no mask

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
        options: dict[str, object] = {self.mask_name: mask} if self.mask_name else {}
        if self.mask_name == "attn_bias":
            options["compute_log_sumexp"] = True
        out, lse, *_ = self.op(q, k, v, scale=scale, **options)
        return out, lse


def fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> FusedAttention | None:
    """The kernel that torch picks for these arguments, or None if it would use plain operations."""
    kernels = {SDPBackend.CUDNN_ATTENTION: ("cudnn_attention", "attn_bias")}
    kernels[SDPBackend.EFFICIENT_ATTENTION] = "efficient_attention", "attn_bias"
    if q.is_cpu or mask is None:
        flash = ("flash_attention_for_cpu", "attn_mask") if q.is_cpu else ("flash_attention", "")
        kernels[SDPBackend.FLASH_ATTENTION] = flash
    try:
        name, mask_name = kernels.get(SDPBackend(torch._fused_sdp_choice(q, k, v, mask, scale=scale)), ("", ""))
        return FusedAttention(getattr(torch.ops.aten, f"_scaled_dot_product_{name}"), mask_name) if name else None
    except AttributeError as error:
        raise ValueError(f"ring_size cannot reach torch {torch.__version__}'s kernels; use ulysses_size") from error


# What a torch function mode is shown, even if the public function is wrapped.
TORCH_SDPA = _of_torch("_C._nn.scaled_dot_product_attention", torch.nn.functional.scaled_dot_product_attention)


def hook_tables(module: Module | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """The live tables of a module's forward pre-hooks and forward hooks. For None, of those that all modules run."""
    if module is None:
        return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def child_table(module: Module) -> dict[str, Any]:
    """The live table of a module's children."""
    return module._modules


def tensor_without_storage(cls: type, shape: tuple[int, ...], like: Tensor) -> Any:
    """An instance of a subclass of `Tensor` that has a shape, a dtype and a device, but no values."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def as_plain_tensors() -> AbstractContextManager[None]:
    """Inside, the `__torch_function__` of a tensor's subclass is not called."""
    return torch._C.DisableTorchFunctionSubclass()


@contextmanager
def cpu_as_accelerator() -> Iterator[None]:
    """Let diffusers' context parallelism run on a machine with no accelerator. On any other, nothing is changed.

    diffusers divides by the number of accelerators, and sends sizes on the one that torch was built for, present or
    not. Any other caller, in any thread, still gets torch's own answers.
    """

    def answer(real: Callable[..., object], ours: object, *args: object, **kwargs: object) -> object:
        return ours if sys._getframe(1).f_globals["__name__"].startswith("diffusers.") else real(*args, **kwargs)

    answers = (
        {} if torch.accelerator.is_available() else {"device_count": 1, "current_accelerator": torch.device("cpu")}
    )
    before = {name: getattr(torch.accelerator, name) for name in answers}
    vars(torch.accelerator).update({name: functools.partial(answer, before[name], answers[name]) for name in answers})
    try:
        yield
    finally:
        vars(torch.accelerator).update(before)


COMPILED_CALL = "_compiled_call_impl"  # what `Module.__call__` tries first; torch leaves it out of copies and pickles
MODULE_ATTRIBUTES = {*vars(Module()), COMPILED_CALL, "compile", "__getstate__"}  # those that torch and our hooks set
plain_call = operator.attrgetter("_call_impl")  # of a module: its forward hooks and `forward`, past any compiled graph


def view_base(x: Tensor) -> Tensor:
    """The tensor whose memory `x` is a view of, or else `x`."""
    return x if x._base is None else x._base


def supports_context_parallel(backend: str) -> bool:
    """Whether diffusers' own context parallelism can use this attention backend."""
    registry = sys.modules["diffusers.models.attention_dispatch"]._AttentionBackendRegistry
    able = registry._supports_context_parallel  # a set of names, or in 0.36 a dict of them
    return bool(able.get(backend)) if isinstance(able, dict) else backend in able


class _NoDispatchMode:
    def __init__(self) -> None:
        raise NotImplementedError(f"torch {torch.__version__} has no TorchDispatchMode")


TorchDispatchMode: Any = _of_torch("utils._python_dispatch.TorchDispatchMode", _NoDispatchMode)
OpOverload: Any = _of_torch("_ops.OpOverload", object)  # what a `TorchDispatchMode` is shown


def is_mutable(op: OpOverload) -> bool:
    """Whether an operator writes into an argument."""
    return op._schema.is_mutable


# TorchDynamo. `eval_frame` is part of torch's C module; the rest is slow to load, so is reached only when it is called.

_SET_EVAL_FRAME = "_C._dynamo.eval_frame.set_eval_frame"  # swaps the callback that compiles each frame; None is off
set_eval_frame = _of_torch(_SET_EVAL_FRAME, lambda callback: None)
# Where torch has this counter, fullgraph=True raises if a call runs no graph. -1 is off.
swap_graph_count = _of_torch("_C._dynamo.eval_frame.set_fullgraph_compiled_frame_count", lambda count: -1)
TWINS_SHARE_GRAPHS = (
    torch.__version__ >= "2.8"
)  # before, a graph fits only the attention processor that it was made for
_COMPILER_CONFIGS = {
    "dynamo": "torch._dynamo.config",
    "inductor": "torch._inductor.config",
    "shapes": "torch.fx.experimental._config",
}


@functools.cache
def compiler_config(name: str) -> ModuleType:
    return importlib.import_module(_COMPILER_CONFIGS[name])


def never_trace(function: Callable[..., object]) -> None:
    if _of_torch(_SET_EVAL_FRAME, None) and (skip_code := _of_torch("_dynamo.eval_frame.skip_code", None)):
        skip_code(function.__code__)
    else:
        init_logger(__name__).warning(
            "torch %s has no way to keep torch.compile out of cache_dit's hooks; use compile=True in its place.",
            torch.__version__,
        )


def is_compiler(context: object) -> bool:
    """Whether this is what `torch.compile` wraps a function in."""
    return isinstance(context, torch._dynamo.eval_frame.OptimizeContext)


def compiled_call(**options: Any) -> Callable[..., object]:
    """What `module.compile(**options)` makes, as a function of the module and its arguments, so that it holds none."""
    return torch.compile(Module._call_impl, **options)


def after_compilation() -> list[Callable[[Any], None]]:
    """The live list of the functions that are called after each compilation."""
    return torch._dynamo.callback_handler.end_callbacks


def compile_errors() -> tuple[type[Exception], ...]:
    """What a compiled function raises if it cannot be traced or lowered, or has been compiled too often."""
    errors = torch._dynamo.exc
    return errors.TorchDynamoException, getattr(errors, "FailOnRecompileLimitHit", errors.TorchDynamoException)


def in_dispatch_mode() -> bool:
    """As under a FLOP counter. Dynamo then compiles nothing, and never tries that code again."""
    return torch._C._len_torch_dispatch_stack() > 0
