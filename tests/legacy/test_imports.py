"""What cache-dit's examples and clients import and read is there, or is refused by name."""

import importlib

import pytest
import torch

import cache_dit
from cache_dit import BlockAdapter
from tests.support.cases import each_policy, load


def imported(path):
    module, _, name = f"cache_dit.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize(
    "path",
    [
        "caching.BlockAdapter",
        "caching.block_adapters.block_registers.BlockAdapterRegister",
        "caching.cache_contexts.DBPruneConfig",
        "caching.cache_contexts.cache_config.DBCacheConfig",
        "caching.cache_contexts.calibrators.TaylorSeerCalibratorConfig",
        "caching.cache_interface.steps_mask",
        "caching.forward_pattern.ForwardPattern",
        "caching.load_configs.load_cache_config",
        "caching.patch_functors.functor_base.PatchFunctor",
        "compile.set_compile_configs",
        "distributed.config.ParallelismConfig",
        "quantization.QuantizeConfig",
        "quantization.quantize",
    ],
)
def test_an_old_path_gives_our_object(path):
    assert imported(path) is getattr(cache_dit, path.rpartition(".")[2])


@pytest.mark.parametrize(
    "path",
    [
        "metrics.compute_psnr",
        "offload.layerwise_offload",
        "platforms.CudaPlatform",
        "caching.cache_contexts.calibrators.base.CalibratorBase",
        "profiler.ProfilerContext",
        "utils.maybe_empty_cache",
        "caching.patch_functors.FluxPatchFunctor",
        "caching.cache_contexts.prune_manager.PrunedContextManager",
    ],
)
def test_what_we_lack_can_be_imported_and_is_refused_with_advice(path):
    with pytest.raises(ValueError, match=rf"{path.rpartition('.')[2]} is not supported; \w+"):
        imported(path)()


def test_an_unknown_name_is_an_import_error():
    with pytest.raises(ImportError, match="no_such_name"):
        from cache_dit.utils import no_such_name  # noqa: F401


def test_the_platform_is_the_device_that_torch_has():
    platform = imported("platforms.current_platform")
    assert (platform.device_type == "cuda") == torch.cuda.is_available()
    assert torch.ones(1).to(platform.default_device()).device.type == platform.device_type
    assert platform.is_accelerator_available() == (platform.device_type != "cpu")
    assert platform.full_dist_backend.startswith(platform.device_type) and platform.device_count() >= 1
    assert platform.synchronize() is platform.empty_cache() is None and platform.max_memory_allocated() >= 0


def test_what_xdit_and_vllm_omni_read_after_enabling():
    pipe = cache_dit.enable_cache(load("flux"), cache_config=cache_dit.DBCacheConfig())
    assert isinstance(pipe.transformer._context_manager, imported("caching.cache_contexts.CachedContextManager"))
    adapter = cache_dit.enable_cache(BlockAdapter(pipe, blocks=pipe.transformer.single_transformer_blocks))
    assert BlockAdapter.flatten(adapter.blocks) == [pipe.transformer.single_transformer_blocks]
    cache_dit.disable_cache(pipe)
    assert not hasattr(pipe.transformer, "_context_manager")


@each_policy
@pytest.mark.parametrize("bare", [False, True])
def test_the_marker_follows_the_cache(policy, bare):
    pipe = load("flux")
    target = pipe.transformer if bare else pipe
    cache_dit.enable_cache(target, num_inference_steps=10, **policy)
    assert target._is_cached is pipe.transformer._is_cached is True
    assert BlockAdapter.is_cached(pipe.transformer) and BlockAdapter.is_cached(pipe) is not bare
    cache_dit.disable_cache(pipe)
    assert not any(hasattr(part, "_is_cached") or BlockAdapter.is_cached(part) for part in (pipe, pipe.transformer))


def test_a_shared_transformer_keeps_its_marker_until_its_last_cache_goes():
    first, second = load("flux"), load("flux")
    model = second.transformer = first.transformer
    for pipe in (first, second, first):
        cache_dit.enable_cache(pipe)
    cache_dit.disable_cache(first)
    assert model._is_cached is second._is_cached is True and not hasattr(first, "_is_cached")
    cache_dit.disable_cache(second)
    assert not hasattr(model, "_is_cached")
