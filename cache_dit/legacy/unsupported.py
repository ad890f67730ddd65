"""What cache-dit does besides caching and context parallelism. Importing such a name works; calling it is refused."""

from typing import NoReturn

_PATCHED = """BriaFibo Chroma Cosmos3Omni DiT ErnieImage Flux GlmImage HiDream HunyuanDiT LTX2 QwenImageControlNet
WanVACE ZImageControlNet"""
_METRICS = "psnr ssim mse lpips fid clip_score reward_score video_psnr video_ssim video_mse video_fid"
_INSTEAD = {
    ("load",): "it loads SVDQuant checkpoints; use quantize_config= with one of torchao's types",
    ("layerwise_offload", "layerwise_cpu_offload", "remove_layerwise_offload", "get_layerwise_offload_handles"): (
        "use diffusers' enable_group_offload or enable_sequential_cpu_offload"
    ),
    (
        "ProfilerContext",
        "profile_function",
        "create_profiler_context",
        "get_profiler_output_dir",
        "set_profiler_output_dir",
    ): "use torch.profiler",
    ("LayerwiseOffloadHandle", "LayerwiseOffloadHandleGroup"): "use diffusers' enable_group_offload",
    tuple(f"compute_{name}" for name in _METRICS.split()): "run `cache-dit compare`, or use torchmetrics",
    tuple(f"{name}PatchFunctor" for name in _PATCHED.split()): "leave patch_functor out, since no model needs one",
    ("CachedContext", "PrunedContext", "PrunedContextManager", "ContextManager"): "read the counts with summary",
    ("CachedBlocks", "PrunedBlocks", "UnifiedBlocks"): "use enable_cache(BlockAdapter(...)), which wraps no blocks",
    ("Calibrator", "CalibratorBase", "TaylorSeerCalibrator"): "pass enable_cache a calibrator_config",
    ("BasePlatform", "CpuPlatform", "CudaPlatform", "NPUPlatform"): "use cache_dit.platforms.current_platform",
    ("ENV",): "read os.environ",
    ("check_cached",): "use BlockAdapter.is_cached",
    ("supported_matrix",): "run `cache-dit doctor`",
    ("block_range",): "use list(range(start, end + 1, step))",
    ("disable_print",): "use contextlib.redirect_stdout",
    ("maybe_empty_cache",): "use gc.collect and torch.cuda.empty_cache",
    ("parse_extra_modules",): "give extra_parallel_modules the modules or their names",
}
_ADVICE = {name: advice for names, advice in _INSTEAD.items() for name in names}


def refuse(name: str) -> NoReturn:
    raise ValueError(f"{name} is not supported; {_ADVICE[name]}")


class _Absent(type):
    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        refuse(cls.__name__)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.isupper():  # a member of an enum
            refuse(cls.__name__)
        raise AttributeError(name)


def stand_in(name: str) -> type | None:
    """A class, so that it can appear in an annotation."""
    return _Absent(name, (), {}) if name in _ADVICE else None
