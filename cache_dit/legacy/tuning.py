"""cache-dit's helpers for torch.compile and attention kernels. They only pass settings on to torch and diffusers."""

import torch

from cache_dit import optimize
from cache_dit.legacy.adapter import BlockAdapter, targets
from cache_dit.models import internals


def set_compile_configs(
    descent_tuning: bool = True,
    cuda_graphs: bool = False,
    force_disable_compile_caches: bool = False,
    fx_graph_cache: bool = True,
    fx_graph_remote_cache: bool = False,
    autotune_local_cache: bool = False,
    use_fast_math: bool = False,
    compute_comm_overlap: bool = True,
    ulysses_anything: bool = False,
    capture_scalar_outputs: bool | None = None,
    capture_dynamic_output_shape_ops: bool | None = None,
    cutedsl_enable_autotuning: bool | None = None,
    **kwargs: object,
) -> None:
    """Set torch's global compiler options as cache-dit does. It compiles nothing, and the caches do not need it."""
    dynamo, inductor = internals.compiler_config("dynamo"), internals.compiler_config("inductor")
    _set(
        dynamo,
        cache_size_limit=1024,
        accumulated_cache_size_limit=8192,
        capture_scalar_outputs=capture_scalar_outputs,
        capture_dynamic_output_shape_ops=capture_dynamic_output_shape_ops,
    )
    _set(
        inductor,
        fx_graph_cache=fx_graph_cache,
        fx_graph_remote_cache=fx_graph_remote_cache,
        autotune_local_cache=autotune_local_cache,
        cutedsl_enable_autotuning=cutedsl_enable_autotuning,
    )
    if torch.distributed.is_initialized():
        _set(inductor, reorder_for_compute_comm_overlap=compute_comm_overlap)
    if descent_tuning:
        _set(
            inductor,
            coordinate_descent_tuning=True,
            coordinate_descent_check_all_directions=True,
            conv_1x1_as_mm=True,
            dce=True,
            epilogue_fusion=False,
            force_disable_caches=force_disable_compile_caches,
        )
        _set(inductor.triton, cudagraphs=cuda_graphs)
        _set(inductor.cuda, use_fast_math=use_fast_math)


def _set(config: object, **options: object) -> None:
    for name, value in options.items():
        if value is not None and hasattr(config, name):  # each release of torch has its own
            setattr(config, name, value)


def set_attn_backend(pipe_or_adapter: object, attention_backend: str | None = None) -> None:
    """Give the transformers one of diffusers' attention backends; None leaves them as they are."""
    if attention_backend is not None:
        models = pipe_or_adapter._models() if isinstance(pipe_or_adapter, BlockAdapter) else targets(pipe_or_adapter)
        for change in [optimize.prepare(model, attention_backend=attention_backend) for model in models]:
            change()
