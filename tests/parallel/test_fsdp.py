"""Each rank holds its share of the weights, and the picture is that of one process."""

import copy
import functools

import diffusers
import peft
import pytest
import torch
import torch.distributed.fsdp  # once, and not again in each rank
from packaging.version import Version

import cache_dit
from benchmarks.counters import counted
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import DBCacheConfig, ParallelismConfig, disable_parallelism, enable_parallelism
from cache_dit.parallel import fsdp as weights
from tests.parallel import cases
from tests.support.cases import build
from tests.workflows.scenes import SCENES


@pytest.fixture(autouse=True)
def cpu_streams(monkeypatch):
    """FSDP2 calls these. Newer releases of torch have them, as no-ops; 2.6 does not."""
    for name in {"record_event", "wait_event"} - vars(torch.cpu.Stream).keys():
        monkeypatch.setattr(torch.cpu.Stream, name, lambda *_: None, raising=False)


def test_a_torch_whose_fsdp_needs_a_gpu_is_refused_without_one(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(ValueError, match="FSDP2 needs a GPU in torch"):
        weights.check(cases.CASES["flux"]()[0])


def held(model):
    """The bytes of the weights on this rank."""
    return sum(getattr(w, "_local_tensor", w).untyped_storage().nbytes() for w in model.parameters())


def demo():
    pipe = diffusers.DiffusionPipeline.from_pretrained(reference.FLUX)
    pipe.set_progress_bar_config(disable=True)
    call = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt", "max_sequence_length": 8}
    return pipe, lambda: pipe("a red circle", **call, generator=torch.Generator().manual_seed(0)).images


def structure(pipe):
    parts = (
        part for model in pipe.components.values() if isinstance(model, torch.nn.Module) for part in model.modules()
    )
    return [
        (type(part), set(vars(part)), [(type(w), w.requires_grad) for w in part.parameters(False)]) for part in parts
    ]


@pytest.mark.slow
@pytest.mark.matrix
def test_the_transformer_and_text_encoders_are_sharded_and_restored():
    pipe, generate = demo()
    models = [pipe.transformer, pipe.text_encoder, pipe.text_encoder_2]
    expected, sizes, before = generate(), [*map(held, models)], structure(pipe)

    def work(rank):
        for mode in (torch.inference_mode, torch.no_grad):
            enable_parallelism(pipe, vae=True, shard_weights=True).to("cpu")
            with mode():
                assert error(generate(), expected) < 1e-4
            assert error(generate(), expected) < 1e-4
            assert all(held(model) < 0.55 * size for model, size in zip(models, sizes, strict=True))
        disable_parallelism(pipe)
        assert structure(pipe) == before and pipe.text_encoder_2.shared.weight is models[2].encoder.embed_tokens.weight
        assert rank or torch.equal(generate(), expected)

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"cfg_size": 2}, {"ulysses_size": 2}, {"cfg_size": 2, "ulysses_size": 2}], ids=str)
def test_what_a_cache_skips_gathers_nothing(sizes, monkeypatch):
    run = SCENES["modular_guidance_window" if "ulysses_size" not in sizes else "wan"]().given(num_inference_steps=5)
    run.pipe.transformer.blocks = run.pipe.transformer.blocks[:3]
    blocks = DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.6)
    policies = [{"speedup": 1}, {"speedup": 1.7}, {"cache_config": blocks}]
    expected = [cache_dit.enable_cache(run.pipe, **policy) and run() for policy in policies]
    ran, gathered, gather = [], [], weights._Unit.gather
    last = run.pipe.transformer.blocks[-1]
    last.ffn.register_forward_pre_hook(lambda *_: ran.append(1))
    monkeypatch.setattr(weights._Unit, "gather", lambda unit: (gathered.append(unit._first()), gather(unit)))

    def work(rank):
        enable_parallelism(run.pipe, **sizes, shard_weights=True) and run()
        counts = []
        for policy, picture in zip(policies, expected, strict=True):
            ran.clear(), gathered.clear()
            assert error(cache_dit.enable_cache(run.pipe, **policy) and run(), picture) < 1e-4
            counts.append((len(ran), gathered.count(last)))
        return counts

    results = on_ranks(2 ** len(sizes), work)
    for first, second in zip(results[0], results[-1], strict=True):
        assert max(first[0], second[0]) <= first[1] <= first[0] + second[0] * ("cfg_size" in sizes)
    assert max(results[0][1][1], results[0][2][1]) < results[0][0][1]


@pytest.mark.slow
def test_an_error_in_one_half_leaves_no_rank_waiting_for_weights():
    run = SCENES["qwen_true_cfg"]().given(num_inference_steps=2)
    expected = run()

    def fail(*_):
        raise OSError("disk full")

    def work(rank):
        enable_parallelism(run.pipe, cfg_size=2, shard_weights=True) and run()
        for failing in range(2):
            block = run.pipe.transformer.transformer_blocks[1]
            handle = block.register_forward_hook(fail if rank == failing else lambda *_: None)
            with pytest.raises((OSError, RuntimeError), match="disk full"):
                run()
            handle.remove()
            assert error(run(), expected) < 1e-4

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
def test_models_that_use_weights_outside_their_owners_call():
    built = [build(name) for name in ("DiTTransformer2DModel", "HunyuanDiT2DModel")]
    with torch.no_grad():
        expected = [(model(**inputs), held(model)) for model, inputs in built]

    def work(rank):
        for (model, inputs), (output, size) in zip(built, expected, strict=True):
            enable_parallelism(model, shard_weights=True)
            assert error(model(**inputs), output) < 1e-5 and held(model) < 0.56 * size

    on_ranks(2, work)


@pytest.mark.slow
def test_loras_from_before_and_after_sharding():
    model, inputs = cases.CASES["flux"]()

    def add(model, name):
        torch.manual_seed(len(name))
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "x_embedder"], init_lora_weights=False), name)

    def outputs(model, between=lambda: None):
        add(model, "early")
        between()
        results = [model(**inputs)]
        add(model, "late")
        model.set_adapters(["early", "late"], [0.5, 2.0])
        results.append(model(**inputs))
        model.disable_adapters()
        results.append(model(**inputs))
        model.enable_adapters()
        model.fuse_lora(adapter_names=["early"], safe_fusing=True)
        model.unload_lora()
        return [*results, model(**inputs)]

    with torch.no_grad():
        expected = outputs(copy.deepcopy(model))
    assert error(expected[1], expected[0]) > 1e-3 < error(expected[2], expected[0])

    def work(rank):
        shard = functools.partial(enable_parallelism, model, shard_weights=True)
        if Version(peft.__version__) < Version("0.22"):  # its safe merge assigns to `data`
            with pytest.raises(ValueError, match="replaced while it was sharded"):
                outputs(model, shard)
            return
        assert error(outputs(model, shard), expected) < 1e-5
        disable_parallelism(model)
        assert error(model(**inputs), expected[-1]) < 1e-5

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_compiled_blocks_and_mixed_dtypes(whole):
    model, inputs = cases.CASES["wan"]()
    model.bfloat16()
    for block in model.blocks:  # as from_pretrained keeps it
        block.scale_shift_table.data = block.scale_shift_table.data.float()
    inputs = cache_dit.trees.map_tensors(lambda _, x: x.bfloat16(), inputs)
    with torch.no_grad():
        expected = model(**inputs)

    def work(rank):
        graphs, most = [], 2
        options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}
        if torch.__version__ < "2.8":
            with pytest.raises(ValueError, match="several dtypes"):
                enable_parallelism(model, shard_weights=True)
            model.bfloat16()
            plain = copy.deepcopy(model)
            plain.compile_repeated_blocks(**options)
            plain(**inputs)
            most = len(graphs)  # these releases compile each block anew, for its attention processor
            graphs.clear()
            torch.compiler.reset()
        enable_parallelism(model, shard_weights=True)
        (model.compile if whole else model.compile_repeated_blocks)(**options)
        assert error([model(**inputs), model(**inputs)], [expected] * 2) < 5e-2
        assert 0 < len(graphs) <= most

    on_ranks(2, work)


@pytest.mark.slow
def test_a_call_holds_one_block_at_a_time_and_what_would_not_work_is_refused():
    model, inputs = cases.CASES["flux"]()
    size, largest = held(model), [0]
    for block in model.transformer_blocks:
        block.ff.register_forward_pre_hook(lambda *_: largest.append(held(model)))

    def work(rank):
        offloaded = copy.deepcopy(model)
        offloaded.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
        with pytest.raises(ValueError, match="cannot shard FluxTransformer2DModel: it is offloaded"):
            enable_parallelism(offloaded, shard_weights=True)
        assert cache_dit.parallel.config_of(offloaded) is None
        cast = copy.deepcopy(model)
        cast.enable_layerwise_casting(torch.bfloat16, torch.float32)
        with pytest.raises(ValueError, match="layerwise casting would keep a whole copy"):
            enable_parallelism(cast, shard_weights=True)
        block = held(model.transformer_blocks[0])
        enable_parallelism(model, shard_weights=True)(**inputs)
        assert 0.5 * size < max(largest) < 0.52 * size + block / 2
        model.proj_out.weight.data = model.proj_out.weight.data * 2
        for use in (lambda: model(**inputs), lambda: model.to("cpu"), model.double):
            with pytest.raises(ValueError, match="the weight of a Linear was replaced while it was sharded"):
                use()
        disable_parallelism(model)
        enable_parallelism(model, shard_weights=True).proj_out.bias = torch.nn.Parameter(torch.ones(1))
        with pytest.raises(ValueError, match="the bias of a Linear was replaced"):
            model(**inputs)

    on_ranks(2, work)


@pytest.mark.slow
def test_cache_dits_settings(caplog):
    pipe, generate = demo()
    (expected, alone), sizes = (
        counted(generate),
        {name: held(getattr(pipe, name)) for name in ("transformer", "text_encoder_2")},
    )

    def sharded():
        return [name for name, size in sizes.items() if held(getattr(pipe, name)) < 0.55 * size]

    def work(rank):
        settings = {"parallelism_config": {"tp_size": "auto", "extra_parallel_modules": ["text_encoder", "vae"]}}
        got, counts = counted(lambda: cache_dit.enable_cache(pipe, **cache_dit.load_configs(settings)) and generate())
        assert error(got, expected) < 1e-4 and counts.convolutions < 0.6 * alone.convolutions and sharded() == [*sizes]
        assert rank or caplog.text.count("tp_size=2 shards the weights and the tokens") == 1
        disable_parallelism(pipe)

        extras = {"extra_parallel_modules": [pipe.text_encoder_2, pipe.vae]}
        cache_dit.enable_cache(
            pipe.transformer, parallelism_config=ParallelismConfig(ring_size=2, parallel_kwargs=extras)
        )
        got, counts = counted(generate)
        assert error(got, expected) < 1e-4 and counts.convolutions < 0.6 * alone.convolutions
        assert sharded() == ["text_encoder_2"]
        disable_parallelism(pipe.transformer)
        assert not sharded() and (rank or torch.equal(generate(), expected))

    on_ranks(2, work)


def test_an_unknown_extra_module_is_refused():
    config = ParallelismConfig(ulysses_size=2, extra_parallel_modules=["txt_encoder"])
    with pytest.raises(ValueError, match="extra_parallel_modules has 'txt_encoder'"):
        cache_dit.enable_cache(torch.nn.Identity(), parallelism_config=config)
