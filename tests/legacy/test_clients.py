"""The calls that SGLang, vLLM-Omni, xDiT, ComfyUI nodes and diffusers' documentation make."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from cache_dit.caching.block_adapters import BlockAdapterRegister, FakeDiffusionPipeline
from cache_dit.caching.cache_adapters.cache_adapter import CachedAdapter
from cache_dit.caching.cache_blocks.pattern_0_1_2 import CachedBlocks_Pattern_0_1_2
from cache_dit.caching.cache_blocks.pattern_3_4_5 import CachedBlocks_Pattern_3_4_5
from cache_dit.caching.cache_contexts import BasicCacheConfig, cache_manager
from cache_dit.caching.cache_contexts.cache_manager import CachedContextManager
from cache_dit.parallelism import ParallelismBackend, ParallelismConfig

import cache_dit
from benchmarks.launch import on_ranks
from benchmarks.models import reference
from cache_dit import BlockAdapter, DBCacheConfig, ForwardPattern, ParamsModifier, TaylorSeerCalibratorConfig
from tests.legacy.toys import Toy, eager, inputs, trace
from tests.support.cases import counted, load, replay, transformer_calls

SERVER = {
    "Fn_compute_blocks": 1,
    "max_warmup_steps": 4,
    "residual_diff_threshold": 0.24,
    "max_continuous_cached_steps": 3,
}


class WanTransformer3DModel(Toy):
    """A server's own class of that name."""


@pytest.mark.slow
def test_the_old_import_paths_work_in_a_new_interpreter():
    script = """if True:
        import sys, torch, cache_dit
        model = torch.nn.Sequential(torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in "abc")))
        cache_dit.enable_cache(model, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1))(torch.ones(2))
        from cache_dit.caching.cache_contexts import cache_manager
        from cache_dit.distributed import ParallelismConfig
        from cache_dit.summary import CacheStats
        from cache_dit.caching.plan import Plan
        from cache_dit.registry import register
        assert (CacheStats, Plan, register) == (cache_dit.CacheStats, cache_dit.Plan, cache_dit.register)
        assert cache_dit.summary(model, logging=False)[0].calls == 1
        assert ParallelismConfig is cache_dit.ParallelismConfig
        assert type(model._context_manager) is cache_manager.CachedContextManager
        assert all(hasattr(cache_dit, name) for name in cache_dit.__all__) and not hasattr(cache_dit, "steps_masks")
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_sglang_refreshes_its_own_class_for_each_request():
    model = WanTransformer3DModel()
    assert BlockAdapterRegister.is_supported(model)
    config = DBCacheConfig(num_inference_steps=9, steps_computation_mask=None, **SERVER)
    cache_dit.enable_cache(model, cache_config=config, calibrator_config=None, parallelism_config=None)
    assert trace(model, 9, branches=2)[::2] == "111100010"
    mask = cache_dit.steps_mask(compute_bins=None, cache_bins=None, total_steps=8, mask_policy="ultra")
    fields = {"num_inference_steps": 8, "steps_computation_mask": mask, "steps_computation_policy": "ultra"}
    trace(model, 3)  # an aborted request
    with pytest.warns(UserWarning, match="'ultra' names a mask"):
        cache_dit.refresh_context(model, cache_config=DBCacheConfig().reset(**fields), verbose=True)
    assert trace(model, 8, branches=2) == "".join(digit * 2 for digit in "11001001")


@torch.no_grad()
def test_a_guided_family_keeps_its_branches_apart_even_if_their_latents_differ():
    model = cache_dit.enable_cache(WanTransformer3DModel(), eager())
    for step in range(4):
        for branch in range(2):
            latent, prompt, time = inputs(step, branch)
            model(latent + branch, prompt, time)
    stats = cache_dit.summary(model)[-1]
    assert stats.cached_steps == stats.cfg_cached_steps == [2, 3]
    cache_dit.refresh_context(model)
    assert trace(model, 4) == "1100"  # a request without guidance


def test_sglang_gives_two_transformers_full_modifiers_and_no_config():
    high, low = Toy(), Toy()
    modifiers = [
        ParamsModifier(cache_config=eager(max_warmup_steps=warmup, num_inference_steps=4), calibrator_config=None)
        for warmup in (3, 1)
    ]
    patterns = [ForwardPattern.Pattern_2] * 2
    both = BlockAdapter(None, [high, low], [high.blocks, low.blocks], forward_pattern=patterns, has_separate_cfg=True)
    both.params_modifiers = modifiers
    assert cache_dit.enable_cache(both) is both
    assert (trace(high, 4, 2), trace(low, 4, 2)) == ("11111100", "11000000")
    assert [stats.cached_steps for stats in cache_dit.summary(both)] == [[3], [1, 2, 3]]
    assert both.blocks_name == [["blocks"], ["blocks"]] and BlockAdapter.is_cached(both)
    cache_dit.disable_cache(both)
    assert trace(low, 3) == "111" and not BlockAdapter.is_cached(both)


def test_sglang_replaces_similarity_to_reduce_over_its_own_group():
    def similarity(self, t1, t2, *, threshold, parallelized=False, prefix="Fn"):
        assert parallelized and self.get_important_condition_threshold() == 0.0
        distance = torch.tensor(0.1 + 0.3 * dist.get_rank() * (len(seen) % 2))
        dist.all_reduce(distance, dist.ReduceOp.MAX, group=self._sglang_sp_group)
        seen.append(t1.shape == t2.shape)
        self.add_residual_diff(distance.item())
        return distance.item() < threshold

    def work(rank):
        cache_manager.CachedContextManager.similarity = similarity  # in a forked process
        model = WanTransformer3DModel()
        model._is_parallelized = True
        model._parallelism_config = ParallelismConfig(
            backend=ParallelismBackend.NATIVE_PYTORCH, ulysses_size=2, tp_size=2
        )
        cache_dit.enable_cache(model, cache_config=DBCacheConfig(num_inference_steps=8, **SERVER))
        model._context_manager._sglang_sp_group = dist.group.WORLD
        return trace(model, 8), cache_dit.summary(model)[-1].residual_diffs, cache_dit.strify(model), seen

    seen = []
    for digits, distances, label, shapes in on_ranks(2, work):
        assert (digits, shapes) == ("11110101", [True] * 4) and label.endswith("_T0O0_Ulysses2_TP2_S2")
        assert distances == pytest.approx({"4": 0.1, "5": 0.4, "6": 0.1, "7": 0.4})


def test_sglang_decides_once_for_the_ranks_of_both_guidance_branches(caplog):
    def distances(rank, joint):
        model = cache_dit.enable_cache(Toy(), eager(residual_diff_threshold=0.9))
        model._context_manager._sglang_tp_sp_group = joint
        for step in range(4):
            model(*inputs(step * (1 + rank)))
        return cache_dit.summary(model)[-1].residual_diffs

    def work(rank):
        pair = [dist.new_group(ranks) for ranks in ([0, 1], [2])][rank // 2]  # the third is another replica
        return distances(rank, pair), caplog.text, distances(rank, None)

    (first, said, alone), (second, _, other), (third, _, replica) = on_ranks(3, work)
    assert first == second and alone != other and third == pytest.approx(replica)
    assert "independent replicas" not in said


def test_a_model_that_its_caller_sharded_decides_alike_on_every_rank():
    def work(rank):
        model = cache_dit.enable_cache(Toy(), eager(residual_diff_threshold=0.9))
        model._is_parallelized = True
        for step in range(4):
            model(*inputs(step * (1 + rank)))
        return cache_dit.summary(model)[-1].residual_diffs

    first, second = on_ranks(2, work)
    assert first == second and list(first) == ["2", "3"]


def test_vllm_omni_enables_with_no_step_count_and_refreshes_in_either_form():
    model = Toy(ForwardPattern.Pattern_1)
    config = DBCacheConfig(num_inference_steps=None, force_refresh_step_hint=None, **SERVER)
    modifier = ParamsModifier(cache_config=config, calibrator_config=TaylorSeerCalibratorConfig(taylorseer_order=1))
    stacks = {"blocks": [model.blocks], "forward_pattern": [model.pattern], "params_modifiers": [modifier]}
    cache_dit.enable_cache(BlockAdapter(FakeDiffusionPipeline(), model, check_forward_pattern=True, **stacks), config)
    cache_dit.refresh_context(model, num_inference_steps=6, verbose=False)
    assert trace(model, 6) + trace(model, 6) == "111100" * 2
    assert cache_dit.summary(model, details=True)[-1].cached_steps == [4, 5]
    cache_dit.refresh_context(model, cache_config=DBCacheConfig().reset(max_warmup_steps=1))
    cache_dit.refresh_context(model, num_inference_steps=0)  # this expert takes no step of this request
    assert trace(model, 6) == "100010"
    assert cache_dit.strify(model) == "DBCache_F1B0_W1I1M0MC3_R0.24_N6_CFG0_T1O1_S4"
    with pytest.raises(ValueError, match="found no list of blocks"):
        cache_dit.enable_cache(torch.nn.Linear(2, 2), cache_config=config)


def test_vllm_omni_can_define_its_subclasses_but_is_told_if_it_uses_them():
    class Manager(CachedContextManager):
        def apply_cache(self): ...

    class Adapter(CachedAdapter):
        @classmethod
        def collect_unified_blocks(cls, adapter, contexts_kwargs): ...

    model = Toy()
    with pytest.raises(TypeError, match="Adapter defines collect_unified_blocks"):
        Adapter.apply(BlockAdapter(transformer=model), cache_config=eager(), calibrator_config=None)
    with pytest.raises(TypeError, match="Manager defines apply_cache"):
        Manager(name="pipe", persistent_context=True)
    for base in (CachedBlocks_Pattern_0_1_2, CachedBlocks_Pattern_3_4_5):
        with pytest.raises(TypeError, match="Blocks cannot wrap blocks"):
            type("Blocks", (base,), {"call_Mn_blocks": lambda self: None})(model.blocks, transformer=model)
    assert trace(model, 3) == "111"
    CachedAdapter.apply(BlockAdapter(transformer=model), cache_config=eager(), calibrator_config=None)
    assert trace(model, 3) == "110"


def test_a_manager_of_the_servers_own_is_asked():
    class Manager(CachedContextManager):
        def can_cache(self, states_tensor, parallelized=False, threshold=None, prefix="Fn"):
            return True

    model = cache_dit.enable_cache(Toy(), eager(max_warmup_steps=8))
    model._context_manager = Manager()
    assert trace(model, 4) == "1000"


def test_xdit_broadcasts_the_first_ranks_answer_over_compiled_blocks():
    original = CachedContextManager.can_cache

    def can_cache(self, *args, **kwargs):
        answer = torch.tensor(original(self, *args, **kwargs | {"parallelized": False}))
        dist.broadcast(answer, 0, self.group)
        return bool(answer)

    class Pipeline:
        def __init__(self):
            self.transformer = Toy()
            self.transformer.blocks = torch.nn.ModuleList(torch.compile(b, disable=True) for b in Toy().blocks)

        def __call__(self):
            return trace(self.transformer, 8)

    def work(rank):
        CachedContextManager.can_cache = can_cache  # in a forked process
        pipe = Pipeline()
        model = pipe.transformer
        model._is_parallelized = True
        mask = cache_dit.steps_mask(mask_policy="ultra", total_steps=8)
        config = eager(residual_diff_threshold=[0.9, 0][rank], steps_computation_mask=mask, num_inference_steps=8)
        stacks = {"blocks_name": "blocks", "forward_pattern": model.pattern, "check_forward_pattern": False}
        cache_dit.enable_cache(BlockAdapter(pipe, model, model.blocks, **stacks), config, TaylorSeerCalibratorConfig())
        model._context_manager.group = dist.group.WORLD
        return pipe(), pipe(), cache_dit.summary(pipe)[-1].cached_steps, trace(model, 3)

    assert on_ranks(2, work) == [("11001001", "11001001", [2, 3, 5, 6], "111")] * 2


def test_comfyui_assigns_fields_after_construction():
    model, config = Toy(ForwardPattern.Pattern_3), BasicCacheConfig(Fn_compute_blocks=1)
    config.steps_computation_mask, config.steps_computation_policy = [1, 0, 1, 0], "static"
    cache_dit.enable_cache(BlockAdapter(transformer=model, blocks=model.blocks, forward_pattern=model.pattern), config)
    assert trace(model, 4) == "1010"
    assert len(dataclasses.fields(config)) == 17
    config.max_warmup_step = 2
    with pytest.raises(TypeError, match="did you mean 'max_warmup_steps'"):
        cache_dit.enable_cache(model, config)


def test_diffusers_page():
    assert cache_dit.supported_pipelines()[0] == 45
    pipe = load("flux")
    exact = reference.generate(pipe, 0, 4)
    model, pattern = pipe.transformer, ForwardPattern.Pattern_1

    auto = BlockAdapter(pipe=pipe, auto=True, forward_pattern=pattern)
    enabled = cache_dit.enable_cache(auto, cache_config=eager(BasicCacheConfig))
    assert enabled is not auto and enabled.blocks_name == [["single_transformer_blocks"]]
    assert counted(pipe, steps=4)[1] == pytest.approx(2 + 2 * 3 / 11)

    stacks = [model.transformer_blocks, model.single_transformer_blocks]
    cache_dit.enable_cache(BlockAdapter(pipe, model, stacks, forward_pattern=[pattern] * 2), cache_config=eager())
    assert counted(pipe, steps=4)[1] == pytest.approx(2 + 2 * 1 / 11)
    assert (len(cache_dit.summary(pipe)), len(cache_dit.summary(enabled))) == (3, 1)

    cache_dit.disable_cache(pipe)
    assert reference.generate(pipe, 0, 4).equal(exact)


@pytest.mark.slow
def test_diffusers_page_compiles_after_enabling():
    pipe = cache_dit.enable_cache(load("flux"), eager(), TaylorSeerCalibratorConfig())
    expected = reference.generate(pipe, 0, 4)
    pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    torch.testing.assert_close(reference.generate(pipe, 0, 4), expected)
    assert cache_dit.summary(pipe)[-1].cached_steps == [2, 3]


def test_a_server_loop_on_diffusers_own_wan():
    pipe = load("wan")
    calls = transformer_calls(pipe, 4)
    model = cache_dit.enable_cache(pipe.transformer, eager(), TaylorSeerCalibratorConfig())
    for _ in range(2):
        cache_dit.refresh_context(model)
        assert replay(model, calls)[1] == "11110000"
