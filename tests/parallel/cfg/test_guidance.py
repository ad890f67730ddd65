"""Each half of the ranks computes one guidance branch, and the picture is that of one process."""

import copy

import diffusers
import pytest
import torch
import torch.distributed.fsdp  # once, and not again in each rank

import cache_dit
from benchmarks.counters import counted
from benchmarks.launch import error, on_ranks
from cache_dit import DBCacheConfig, LayerCacheConfig, disable_parallelism, enable_parallelism, hooks
from cache_dit.models import pipelines
from cache_dit.parallel.cfg.generation import CFGState
from cache_dit.parallel.cfg.pending import PendingOutput
from tests.parallel import cases
from tests.workflows.scenes import SCENES, untrained


def scene(name, steps=4):
    """With three blocks at most."""
    run = SCENES[name]().given(num_inference_steps=steps)
    if name in ("wan", "wan_two_experts", "dpm_solver", "flux", "flux_true_cfg", "modular_guidance_window"):
        for model in pipelines.denoisers(run.pipe).values():
            for blocks in (part for part in model.children() if isinstance(part, torch.nn.ModuleList)):
                del blocks[3:]
    return run


def close(got, expected):
    return type(got) is torch.Tensor and error(got, expected) < 1e-4 * expected.abs().max()


def guidance_of(pipe):
    return hooks.attached(pipe, hooks.HookOrder.PARALLEL).layout.guidance


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_pending_output_defers_slices_and_casts_and_waits_for_anything_else(mode):
    with mode():
        real, waits = torch.randn(2, 6), []
        pending = PendingOutput((real.to("meta"),), real.device, lambda: waits.append(pending.fill((real,))))
        (output,) = pending.output
        derived = [output[:, :3], -output, output.to(torch.float64).chunk(2)[1].clone()]
        assert output.new_zeros(1).item() == 0
        assert not waits and derived[2].shape == (1, 6)
        assert output.sum() == real.sum() and len(waits) == 1
        assert error(derived, [real[:, :3], -real, real[1:]]) == 0
        assert {type(x) for x in (output, *derived)} == {torch.Tensor}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen_true_cfg", "stable_diffusion_xl"])
def test_each_rank_does_half_of_the_work_at_the_same_time(name):
    run = scene(name, 24)
    (expected, alone), short = counted(run), run(num_inference_steps=2)

    def work(rank):
        enable_parallelism(run.pipe)
        serial = []
        got, counts = counted(run, callback_on_step_end=lambda pipe, *_: serial.append(guidance_of(pipe).serial) or {})
        assert close(got, expected) and serial and not any(serial)
        assert counts.products + counts.convolutions < 0.6 * (alone.products + alone.convolutions)
        assert counts.collectives["alltoall_base_"] <= 2 * 24
        disable_parallelism(run.pipe)
        assert rank or torch.equal(run(num_inference_steps=2), short)

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.matrix
def test_stock_pipelines_with_one_two_or_three_branches():
    names = ["flux", "flux_true_cfg", "stable_diffusion", "perturbed_attention", "sd3_skip_layers", "wan_two_experts"]
    names += ["z_image_truncated_guidance", "modular_guidance_window", "modular_skip_layers", "ltx2_with_audio"]
    runs = [scene(name, 4 if "modular" in name else 3) for name in names]
    expected = [run() for run in runs]

    def work(rank):
        for name, run, picture in zip(names, runs, expected, strict=True):
            assert close(enable_parallelism(run.pipe, cfg_size=2) and run(), picture), name

    on_ranks(2, work)


@pytest.mark.slow
def test_with_no_sizes_an_unguided_call_shards_its_tokens():
    run = SCENES["wan"]().given(num_inference_steps=2)
    calls = [{"guidance_scale": 3.0}, {"guidance_scale": 1.0}, {"guidance_scale": 3.0}]
    expected = [run(**call) for call in calls]

    def work(rank):
        enable_parallelism(run.pipe)
        state = guidance_of(run.pipe).halves.group.state
        for call, picture in zip(calls, expected, strict=True):
            before = state.collectives
            assert close(run(**call), picture)
            in_every_block = state.collectives - before > 3 * len(run.pipe.transformer.blocks)
            assert in_every_block == (call["guidance_scale"] == 1)

    on_ranks(2, work)


BLOCKS = {"Fn_compute_blocks": 1, "max_warmup_steps": 1, "residual_diff_threshold": 0.4}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("wan", 2), ("dpm_solver", 2), ("wan", 4), ("dpm_solver", 4)])
def test_every_cache_in_either_order(name, size, monkeypatch):
    run = scene(name, 6)
    policies = [
        {"speedup": 1.5},
        {"cache_config": DBCacheConfig(**BLOCKS), "calibrator_config": cache_dit.TaylorSeerCalibratorConfig()},
        {"cache_config": LayerCacheConfig(f"{'transformer_' * (name != 'wan')}blocks.*.attn1", interval=3)},
        {"cache_config": DBCacheConfig(**BLOCKS, cfg_diff_compute_separate=False, force_refresh_step_hint=5)},
    ][slice(4) if size == 2 else slice(1, 2)]  # skipping a step is the same on any number of ranks
    exact, expected = run(), [cache_dit.enable_cache(run.pipe, **policy) and run() for policy in policies]
    assert not any(close(picture, exact) for picture in expected)

    def work(rank):
        serial, advance = [], CFGState.advance  # the halves must work at the same time
        monkeypatch.setattr(CFGState, "advance", lambda self, *call: advance(self, *call) or serial.append(self.serial))
        for index, (policy, picture) in enumerate(zip(policies, expected, strict=True), size // 4):
            sizes = {"cfg_size": 2, "ring_size": size // 2} if index % 2 == (name == "wan") else {}
            cache_dit.enable_cache(enable_parallelism(run.pipe, **sizes), **policy)
            serial.clear()
            assert close(run(), picture) and not any(serial), policy
            assert index > 1 or close(enable_parallelism(run.pipe, cfg_size=2) and run(), picture), policy

    on_ranks(size, work)


@pytest.mark.slow
def test_a_bare_model_that_cannot_be_sharded_in_a_loop_of_ones_own():
    model, inputs = cases.built("SanaTransformer2DModel")
    one = cache_dit.trees.map_tensors(lambda _, x: x[:1], inputs)

    def loop():
        latents, text = one["hidden_states"], one["encoder_hidden_states"]
        for step, branches in enumerate([2, 2, 2, 1, 3, 2]):
            call = one | {"hidden_states": latents, "timestep": torch.tensor([900 - 100 * step])}
            outputs = [model(**call | {"encoder_hidden_states": text + index})[0] for index in range(branches)]
            latents = latents - 0.1 * sum(outputs)[:, : latents.shape[1]]
        return latents

    with torch.no_grad():
        expected, alone = counted(loop)

    def work(rank):
        with pytest.raises(ValueError, match="cannot be sharded"):
            enable_parallelism(model)
        got, counts = counted(lambda: enable_parallelism(model, cfg_size=2) and loop())
        assert close(got, expected) and counts.products < 0.65 * alone.products

    on_ranks(2, work)


@pytest.mark.slow
def test_hooks_and_processors_see_every_branch(caplog):
    batched, late, two_calls, counting = (scene(name, 3) for name in ("dpm_solver", "dpm_solver", "wan", "wan"))
    batched.pipe.transformer.transformer_blocks[0].register_forward_hook(lambda *call: call[2] + call[2].flip(0))
    state = {"step": 0, "calls": 0}
    late.pipe.transformer.proj_out.register_forward_hook(lambda *call: call[2].flip(0) if state["step"] else None)
    late = late.given(callback=lambda step, *_: state.update(step=step % 2))

    def by_count(x):
        state["calls"] += 1
        return x * (1 + state["calls"] % 3)

    class Counting(diffusers.models.transformers.transformer_wan.WanAttnProcessor):
        def __call__(self, *args, **kwargs):
            return by_count(super().__call__(*args, **kwargs))

    two_calls.pipe.transformer.proj_out.register_forward_hook(lambda *call: by_count(call[2]))
    counting.pipe.transformer.blocks[0].attn1.set_processor(Counting())
    expected = {index: run() for index, run in enumerate((batched, late, two_calls, counting))}

    def work(rank):
        for index, run in enumerate((batched, late, two_calls, counting)):
            for sizes in ({"cfg_size": 2}, {}):
                assert close(enable_parallelism(run.pipe, **sizes) and run(), expected[index]), (index, sizes)
        assert rank or "code of your own must see them all" in caplog.text

    on_ranks(2, work)


@pytest.mark.slow
def test_a_hook_on_one_rank_sees_every_branch():
    run, seen = scene("wan", 3), []
    expected = run()

    def work(rank):
        assert rank or run.pipe.transformer.blocks[0].register_forward_hook(lambda *call: seen.append(call[2].shape))
        for sizes in ({"cfg_size": 2}, {}):
            assert close(enable_parallelism(run.pipe, **sizes) and run(), expected)
        return len(seen), len(set(seen))

    assert on_ranks(2, work, timeout=30) == [(12, 1), (0, 0)]


@pytest.mark.slow
def test_halves_of_a_batch_that_depend_on_each_other_stay_together(caplog):
    run = scene("dpm_solver", 2)
    mixing = torch.nn.BatchNorm1d(run.pipe.transformer.config.sample_size**2 // 4, track_running_stats=False)
    run.pipe.transformer.norm_out = mixing
    expected = run()

    def work(rank):
        assert close(enable_parallelism(run.pipe, cfg_size=2) and run(), expected)
        assert rank or "half of the batch gives another result" in caplog.text

    on_ranks(2, work)


@pytest.mark.slow
def test_a_replaced_forward_that_counts_its_calls_sees_them_all(caplog):
    run = scene("wan", 3)
    model, forward, outputs = run.pipe.transformer, run.pipe.transformer.forward, []

    @torch.no_grad()
    def reusing(*args, **kwargs):  # as TeaCache does
        outputs.append(outputs[-2] if len(outputs) % 6 >= 4 else forward(*args, **kwargs))
        return outputs[-1]

    model.forward = reusing
    expected = run()

    def work(rank):
        assert close(enable_parallelism(run.pipe) and run(), expected)
        assert rank or "The guidance branches stay together" in caplog.text
        assert close(enable_parallelism(run.pipe, cfg_size=2) and run(), expected)

    on_ranks(2, work)


@pytest.mark.slow
def test_a_list_of_layers_as_long_as_the_batch_is_not_split():
    run = scene("sd3_skip_layers", 4)
    run.pipe.transformer = untrained("SD3Transformer2DModel", num_layers=3)
    pair = {name: torch.cat([x, x / 2]) for name, x in run.request.items() if torch.is_tensor(x)}
    calls = [{"skip_guidance_layers": None}, {"skip_guidance_layers": [0, 1], **pair}]
    expected = [run(**call) for call in calls]

    def work(rank):
        enable_parallelism(run.pipe, cfg_size=2)
        assert error([run(**call) for call in calls], expected) < 1e-4

    on_ranks(2, work)


@pytest.mark.slow
def test_replicas_and_pipelines_that_share_a_model(caplog):
    first = scene("stable_diffusion_xl", 4)
    second, unguided = first.into("StableDiffusionXLPipeline"), {"guidance_scale": 1.0}
    expected = [(first(seed), second(seed, **unguided)) for seed in range(2)]

    def work(rank):
        group, seed = [torch.distributed.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2], rank // 2
        for run in (first, second):
            enable_parallelism(run.pipe, group=group)
        assert close(first(seed), expected[seed][0])
        enable_parallelism(second.pipe, cfg_size=2, shard_weights=True, group=group)
        assert close(second(seed, **unguided), expected[seed][1])
        assert rank or "so cfg_size=2 gained nothing" in caplog.text

    on_ranks(4, work)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan", "dpm_solver"])
def test_an_error_in_one_half_fails_the_call_on_both_and_the_next_is_served(name):
    run = scene(name, 3)
    expected = run()

    def fail(*_):
        raise OSError("disk full")

    def work(rank):
        enable_parallelism(run.pipe, cfg_size=2) and run()
        for failing in range(2):
            handlers = {run.pipe.transformer.proj_out: fail if rank == failing else None}  # not a hook: the halves part
            with pytest.raises((OSError, RuntimeError), match="disk full"):  # noqa: SIM117
                with hooks.scoped(hooks.HookOrder.BLOCKS, handlers):
                    run()
            assert close(run(), expected)
        with pytest.raises(ValueError, match="different values"):
            run(seed=rank)
        assert rank or close(copy.deepcopy(run)(), expected)

    on_ranks(2, work, timeout=30)


@pytest.mark.parametrize(
    ("size", "words"), [(3, "cfg_size must be 1 or 2"), (2, "cfg_size=2 x ulysses_size=1 x ring_size=1 needs 2 ranks")]
)
def test_bad_sizes(size, words):
    with pytest.raises(ValueError, match=words):
        enable_parallelism(torch.nn.Identity(), cfg_size=size)
