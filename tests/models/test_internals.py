"""Private names mean on this release what we take them to mean, and the import needs none of them."""

import runpy

import diffusers
import pytest
import torch

import cache_dit
from benchmarks.models import reference
from cache_dit.hooks import dynamo
from cache_dit.models import internals


def needs(owner, name):
    if not hasattr(owner, name):
        pytest.skip(f"this diffusers has no {name}")
    return getattr(owner, name)


@pytest.fixture
def pipe():
    return reference.load("flux")


def test_a_pipelines_state(pipe):
    reference.generate(pipe, seed=0, steps=2)
    assert internals.num_timesteps(pipe) == 2
    assert internals.execution_device(pipe) == torch.device("cpu")
    assert getattr(pipe, internals.PROGRESS_BAR_CONFIG) == {"disable": True}


def test_a_schedulers_config_and_sigmas():
    scheduler = diffusers.DPMSolverMultistepScheduler()
    internals.set_config(scheduler, diffusers.DPMSolverMultistepScheduler(solver_order=3).config)
    assert scheduler.config.solver_order == 3
    assert internals.converts_sigmas(scheduler) and not internals.converts_sigmas(diffusers.EulerDiscreteScheduler())


def test_diffusers_caches_and_their_hooks(pipe):
    model, config = pipe.transformer, needs(diffusers, "FirstBlockCacheConfig")()
    assert internals.diffusers_cache(model) is None and not internals.stateful_hooks(model)
    diffusers.apply_first_block_cache(model, config)
    assert internals.diffusers_cache(model) == "FBCHeadBlockHook"
    assert internals.diffusers_hooks(model.transformer_blocks[0])


def test_the_attention_backend_and_the_repeated_blocks(pipe):
    processor = pipe.transformer.transformer_blocks[0].attn.processor
    assert internals.attention_backend(processor) == "native"
    needs(pipe.transformer, "set_attention_backend")
    from diffusers.models.attention_dispatch import attention_backend

    with attention_backend("_native_math"):
        assert internals.attention_backend(processor) == "_native_math"
    assert "FluxTransformerBlock" in internals.repeated_blocks(pipe.transformer)


def imported_without(path):
    """The names of `internals` on a torch that lacks one of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(f"torch.{path}")
        return runpy.run_path(internals.__file__)


def test_this_torch_has_the_names_that_have_a_default():
    assert internals.TorchDispatchMode.__name__ == "TorchDispatchMode"
    assert isinstance(torch.ops.aten.add.Tensor, internals.OpOverload) and internals.OpOverload is not object
    assert internals.set_eval_frame is torch._C._dynamo.eval_frame.set_eval_frame


def test_attention_is_found_by_its_public_name():
    assert imported_without("_C._nn.scaled_dot_product_attention")["TORCH_SDPA"] is internals.TORCH_SDPA


def test_a_missing_dispatch_mode_is_named_when_it_is_used():
    class Mode(imported_without("utils._python_dispatch.TorchDispatchMode")["TorchDispatchMode"]):
        pass

    with pytest.raises(NotImplementedError, match=r"torch .* has no TorchDispatchMode"):
        Mode()


def test_the_cache_works_without_dynamos_frame_hook(pipe, monkeypatch, caplog):
    expected = reference.generate(cache_dit.enable_cache(pipe, speedup=2), seed=0, steps=8)
    monkeypatch.setattr(internals, "set_eval_frame", imported_without("_C._dynamo.eval_frame")["set_eval_frame"])
    monkeypatch.delattr(torch._C._dynamo, "eval_frame")
    dynamo.exempt.cache_clear()
    assert torch.equal(reference.generate(pipe, seed=0, steps=8), expected)
    assert cache_dit.summary(pipe)[-1].cached_steps and caplog.text.count("keep torch.compile out") == 1
