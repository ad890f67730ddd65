"""Each rank holds its shard of the weights, and the picture is that of one process."""

import copy
import functools
import gc
import io
import pickle

import diffusers
import peft
import pytest
import torch
from packaging.version import Version
from safetensors.torch import save
from torch.distributed.tensor import DTensor

import cache_dit
from benchmarks.counters import counted
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import DBCacheConfig, ParallelismConfig, disable_parallelism, enable_parallelism, hooks
from cache_dit.hooks import HookOrder
from cache_dit.parallel import fsdp
from tests.parallel import cases
from tests.support.cases import build
from tests.workflows.scenes import SCENES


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
        (
            type(part),
            {name: list(value) if isinstance(value, dict) else None for name, value in vars(part).items()},
            [(type(w), w.requires_grad, w.stride()) for w in part.parameters(False)],
        )
        for part in parts
    ]


def gathers(monkeypatch):
    """A list that gains each module when the gathering of its weights starts."""
    started, start = [], fsdp.Gatherer._start
    monkeypatch.setattr(fsdp.Gatherer, "_start", lambda self, n: started.append(self._modules[n]) or start(self, n))
    return started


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
        for model in models:
            model.load_state_dict(pickle.loads(pickle.dumps(model)).state_dict())
        gc.collect()
        assert not any(type(x) is DTensor for x in gc.get_objects())

    on_ranks(2, work)


def test_a_part_of_the_weights_is_never_saved(tmp_path):
    model, _ = cases.CASES["flux"]()
    whole = copy.deepcopy(model.state_dict())

    def work(rank):
        enable_parallelism(model, shard_weights=True)
        assert {name: x.shape for name, x in model.state_dict().items()} == {name: x.shape for name, x in whole.items()}
        ways = [
            lambda: model.save_pretrained(tmp_path),
            lambda: model.save_pretrained(tmp_path, safe_serialization=False),
            lambda: torch.save(model.transformer_blocks[1].state_dict(), io.BytesIO()),
            lambda: save({name: x.detach().cpu() for name, x in model.state_dict().items()}),
            lambda: torch.save(model, io.BytesIO()),
            lambda: copy.deepcopy(model),
        ]
        for way in ways * (1 - rank):  # as a rule, only the first rank saves
            with pytest.raises(ValueError, match="to save or copy them, call disable_parallelism"):
                way()
        disable_parallelism(model)
        model.save_pretrained(tmp_path / str(rank))
        assert error(type(model).from_pretrained(tmp_path / str(rank)).state_dict(), whole) == 0

    on_ranks(2, work)
    assert [path.name for path in tmp_path.iterdir() if path.is_file()] == ["config.json"]


@pytest.mark.slow
def test_weights_keep_their_layout_and_bits_on_ranks_that_do_not_divide_them():
    pixart, wan, cast = (cases.CASES[name]() for name in ("pixart", "wan", "flux"))
    pixart[0].to(memory_format=torch.channels_last)
    wan[0].to(memory_format=torch.channels_last_3d)
    wan[0].proj_out.weight.data = wan[0].proj_out.weight.data.T.contiguous().T
    cast[0].enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)

    def work(rank):
        for model, inputs in (pixart, wan, cast):
            expected, before, size = model(**inputs), copy.deepcopy(model.state_dict()), held(model)
            enable_parallelism(model, shard_weights=True)
            assert error(model(**inputs), expected) < 1e-5 and held(model) < 0.5 * size
            disable_parallelism(model)
            assert error(model.state_dict(), before) == 0
            assert [x.stride() for x in model.state_dict().values()] == [x.stride() for x in before.values()]

    on_ranks(3, work)


def test_the_next_block_is_fetched_while_one_runs_but_not_for_the_next_call(monkeypatch):
    model, inputs = cases.CASES["flux"]()
    blocks, started, latest = [*model.transformer_blocks, *model.single_transformer_blocks], gathers(monkeypatch), []

    def work(rank):
        enable_parallelism(model, shard_weights=True)(**inputs)
        monkeypatch.setattr(fsdp, "_put", lambda slots, put=fsdp._put: (latest.append(started[-1]), put(slots)))
        started.clear()
        model(**inputs)
        assert [x for x in started if x in blocks] == blocks
        assert [x for x in latest if x in blocks][::2] == [*blocks[1:], blocks[-1]]  # as each block begins

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"cfg_size": 2}, {"ulysses_size": 2}, {"cfg_size": 2, "ulysses_size": 2}], ids=str)
def test_what_a_cache_skips_gathers_nothing(sizes, monkeypatch):
    run = SCENES["modular_guidance_window" if "ulysses_size" not in sizes else "wan"]().given(num_inference_steps=5)
    run.pipe.transformer.blocks = run.pipe.transformer.blocks[:3]
    blocks = DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.6)
    policies = [{"speedup": 1}, {"speedup": 1.7}, {"cache_config": blocks}]
    expected = [cache_dit.enable_cache(run.pipe, **policy) and run() for policy in policies]
    ran, gathered = [], gathers(monkeypatch)
    last = run.pipe.transformer.blocks[-1]
    last.ffn.register_forward_pre_hook(lambda *_: ran.append(1))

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
        block = run.pipe.transformer.transformer_blocks[1]
        for failing in range(2):
            unseen = hooks.scoped(HookOrder.BLOCKS, {block: fail} if rank == failing else {})  # a branch for each half
            with unseen, pytest.raises((OSError, RuntimeError), match="disk full"):
                run()
            handle = block.register_forward_hook(fail if rank == failing else lambda *_: None)  # both halves run both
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
        model.fuse_lora(adapter_names=["early"])
        model.unfuse_lora()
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
def test_a_pipeline_loads_a_lora_while_it_is_sharded():
    pipe, generate = demo()
    width = pipe.transformer.transformer_blocks[1].attn.to_q.in_features
    a, b = torch.randn(2, 2, width, generator=torch.manual_seed(0)) / 4
    lora = {f"transformer.transformer_blocks.1.attn.to_q.lora_{name}.weight": x for name, x in (("A", a), ("B", b.T))}
    plain = generate()
    pipe.load_lora_weights(dict(lora))
    expected = generate()
    pipe.unload_lora_weights()

    def work(rank):
        enable_parallelism(pipe, shard_weights=True).load_lora_weights(lora)
        assert error(generate(), expected) < 1e-4 < error(plain, expected)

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
        block = held(model.transformer_blocks[0])
        enable_parallelism(model, shard_weights=True)(**inputs)
        assert 0.5 * size < max(largest) < 0.52 * size + block / 2
        model.proj_out.weight.data = model.proj_out.weight.data * 2
        for use in (lambda: model(**inputs), lambda: model.to("cpu"), model.double):
            with pytest.raises(ValueError, match=r"proj_out\.weight was replaced while it was sharded"):
                use()
        disable_parallelism(model)
        expected = model(**inputs)[0] - model.proj_out.bias + 1
        enable_parallelism(model, shard_weights=True).proj_out.bias = torch.nn.Parameter(torch.ones(expected.shape[-1]))
        assert error(model(**inputs)[0], expected) < 1e-5

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload", "group"])
def test_offloading_after_sharding_is_refused(offload):
    pipe, generate = demo()

    def work(rank):
        enable_parallelism(pipe, shard_weights=True)
        with pytest.raises(ValueError, match=r"it is offloaded|call disable_parallelism"):
            if offload == "group":
                pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
            else:
                getattr(pipe, offload)(device="cpu")
            generate()

    on_ranks(2, work, timeout=30)


class Packed(torch.nn.Parameter):
    """As bitsandbytes and GGUF have it."""


@pytest.mark.slow
def test_a_refusal_changes_nothing_on_any_rank():
    pipe, generate = demo()
    layer, expected = pipe.transformer.proj_out, generate()
    layer.weight = Packed(layer.weight.data)

    def work(rank):
        before = structure(pipe)
        with pytest.raises(ValueError, match="weights of type Packed"):  # the text encoders would come first
            enable_parallelism(pipe, vae=True, shard_weights=True)
        assert structure(pipe) == before and torch.equal(generate(), expected)

        refused, pipe.transformer = pipe.transformer, demo()[0].transformer
        enable_parallelism(pipe, shard_weights=True).transformer = refused
        with pytest.raises(ValueError, match="weights of type Packed"):
            generate()
        assert cache_dit.parallel.config_of(refused) is None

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
