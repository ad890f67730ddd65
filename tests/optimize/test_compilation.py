"""Compiled blocks give the eager result, from as few graphs as there are kinds of block."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cache_dit
from benchmarks.models import reference
from cache_dit import hooks, optimize
from cache_dit.logger import Notes
from cache_dit.optimize import compilation
from tests.optimize.support import OFFLOADS, OLD_TORCH, Graphs, close, codes, graphs_for, load_lora, picture, short
from tests.support.cases import build
from tests.workflows import scenes

slow = pytest.mark.slow


def compiled(pipe, **options):
    graphs = Graphs()
    optimize.prepare(pipe, compile=graphs.options | options)()
    return graphs


def flags():
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    return [each.get_config_copy() for each in (dynamo, inductor, shapes)], torch.get_float32_matmul_precision()


@slow
def test_a_graph_for_each_kind_and_one_more_for_all_other_sizes(caplog):
    pipe, eager = short(), short()
    graphs, before = compiled(pipe), flags()
    assert close(picture(pipe), picture(eager)) and (graphs.made, graphs.runs) == (2 * graphs_for(2), 8)
    for side in (16, 24, 40, 48, 32):
        assert close(picture(pipe, side=side), picture(eager, side=side))
    assert graphs.made == 4 * graphs_for(2) and codes(caplog) == [] and flags() == before
    for speedup in (2, 3):
        results = [picture(cache_dit.enable_cache(each, speedup=speedup), 12) for each in (pipe, eager)]
        assert close(*results) and graphs.made == 4 * graphs_for(2)
    assert list(optimize.notes(pipe).values()) == [OLD_TORCH] * (graphs_for(2) - 1)


@slow
def test_a_single_frame_is_one_of_those_sizes():
    pipe, eager = short("wan"), short("wan")
    graphs = compiled(pipe)
    for height, width, frames in ((160, 160, 9), (96, 128, 5), (128, 96, 1), (32, 160, 13)):
        call = reference.arguments(pipe, 0, 1) | {"height": height, "width": width, "num_frames": frames}
        assert close(*(each(**call, generator=torch.Generator().manual_seed(0))[0] for each in (pipe, eager)))
    assert graphs.made == 2 * graphs_for(2)


@slow
@pytest.mark.parametrize("name", ["QwenImageTransformer2DModel", "ZImageTransformer2DModel"])
def test_other_models_need_no_code(name, caplog):
    model, inputs = build(name)
    with torch.no_grad():
        expected, graphs = model(**inputs)[0][0], compiled(model)
        assert close(model(**inputs)[0][0], expected)
    assert graphs.made == graphs_for(graphs.runs) and graphs.runs > 1 and codes(caplog) == []


@slow
@pytest.mark.parametrize("way", ["ours", "wrapped", "in place"])
def test_more_blocks_than_torch_allows_graphs(way, caplog):
    class Processor:
        def __call__(self, x):
            return x + 1

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.processor = Processor()

        def forward(self, x):
            return self.processor(x)

    class Model(torch.nn.Sequential):
        def forward(self, x):  # torch.compile wraps its own modules in another way
            return super().forward(x)

    model, graphs = Model(*(Block() for _ in range(10))), Graphs()
    handlers = dict.fromkeys(model, lambda call: call())
    if way == "ours":
        compilation.install(model, compilation.BlockCompiler(list(model), graphs.options, Notes()))
    elif way == "wrapped":
        model = torch.compile(model, fullgraph=True, **graphs.options)
    else:
        model.compile(fullgraph=True, **graphs.options)
    with (
        torch._dynamo.config.patch(accumulated_cache_size_limit=4),
        hooks.bypass_graphs(model, handlers),  # these three as under a block cache
        hooks.scoped(hooks.HookOrder.BLOCKS, handlers),
        hooks.compile_separately(handlers),
    ):
        assert model(torch.zeros(1)) == 10
    assert (graphs.made, graphs.runs) == (graphs_for(10), 10) and codes(caplog) == []


@slow
def test_two_experts_share_a_graph():
    scene = scenes.wan_two_experts().given(num_inference_steps=4)
    del scene.pipe.transformer.blocks[2:], scene.pipe.transformer_2.blocks[2:]
    expected, graphs = scene(), compiled(scene.pipe)
    blocks = [*scene.pipe.transformer.blocks, *scene.pipe.transformer_2.blocks]
    assert close(scene(), expected) and graphs.made == graphs_for(4) and all(map(hooks.is_compiled, blocks))


@slow
def test_a_later_lora_takes_effect_and_its_scale_costs_no_graph(caplog):
    pipe, eager = short(), short()
    del pipe.transformer.transformer_blocks[:], eager.transformer.transformer_blocks[:]
    graphs, seen = compiled(pipe), [picture(pipe)]
    for each in (pipe, eager):
        load_lora(each)
    for scale, weight in ((1.0, 1.0), (0.5, 1.0), (1.0, 0.3), (2.0, 0.8)):
        for each in (pipe, eager):
            each.set_adapters("style", weight)
        result, expected = (picture(each, joint_attention_kwargs={"scale": scale}) for each in (pipe, eager))
        assert close(result, expected) and not any(close(result, other) for other in seen)
        seen.append(result)
    assert graphs.made == 2 * graphs_for(2) and codes(caplog) == []
    scales = copy.deepcopy(pipe.transformer).single_transformer_blocks[0].attn.to_v.scaling
    assert type(scales) is dict and scales == eager.transformer.single_transformer_blocks[0].attn.to_v.scaling
    pipe.unload_lora_weights()
    assert close(picture(pipe), seen[0])


@slow
def test_a_hot_swapped_lora_and_its_scale_take_effect_at_no_cost():
    pipe, eager, seen = short(), short(), []
    for each in (pipe, eager):
        del each.transformer.transformer_blocks[:]
        each.enable_lora_hotswap(target_rank=2)
        load_lora(each)
    graphs = compiled(pipe)
    for seed, scale in ((0, 1.0), (0, 0.5), (1, 2.0)):
        for each in (pipe, eager):
            load_lora(each, seed=seed, hotswap=True)
        result, expected = (picture(each, joint_attention_kwargs={"scale": scale}) for each in (pipe, eager))
        assert close(result, expected) and not any(close(result, other) for other in seen)
        seen.append(result)
    assert graphs.made == graphs_for(2)


@slow
def test_a_hook_on_one_twin_is_not_lost():
    pipe, eager = short("pixart"), short("pixart")
    graphs = compiled(pipe)
    pipe.transformer.transformer_blocks[0].register_forward_pre_hook(lambda _, args: (args[0] * 1, *args[1:]))
    plain = picture(pipe)
    assert (graphs.made, graphs.runs) == (1 + graphs_for(2), 6)  # the hook's, and the blocks'
    for each in (pipe, eager):
        each.transformer.transformer_blocks[1].ff.register_forward_hook(lambda _, __, output: output * 0)
    assert close(picture(pipe), picture(eager)) and not close(picture(pipe), plain)


@slow
@pytest.mark.parametrize("fault", ["backend", "graph break"])
def test_what_cannot_be_compiled_runs_eagerly_and_says_so_once(fault, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no compiler here")

    pipe = short("pixart")
    expected = picture(pipe)
    graphs = compiled(pipe, **{"backend": broken} if fault == "backend" else {})
    if fault == "graph break":
        for block in pipe.transformer.transformer_blocks:
            block.ff.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert all(close(picture(pipe), expected) for _ in range(2))
    assert codes(caplog) == ["not_compiled"] and "BasicTransformerBlock" in caplog.text
    assert (graphs.runs > 0) == (fault == "graph break")


@slow
def test_bad_arguments_and_flop_counters_do_not_end_compilation(caplog):
    pipe = short("pixart")
    graphs = compiled(pipe)
    with pytest.raises(RuntimeError, match=r"normalized_shape|size"), torch.no_grad():
        pipe.transformer.transformer_blocks[0](torch.ones(1, 4, 5), timestep=torch.ones(1, 6))
    with FlopCounterMode(display=False) as counter:
        picture(pipe)
    runs = graphs.runs
    picture(pipe)
    assert counter.get_total_flops() > 0 and graphs.runs == runs + 4 and codes(caplog) == []


@slow
@pytest.mark.parametrize(
    ("offload", "compile_first"), [("model", True), ("group", True), ("group", False), ("sequential", False)]
)
def test_offload(offload, compile_first, caplog):
    pipe = short()
    del pipe.transformer.transformer_blocks[:]
    expected, graphs = picture(pipe), compiled(pipe) if compile_first else None
    OFFLOADS[offload](pipe)
    graphs = graphs or compiled(pipe)
    assert close(picture(pipe), expected) and graphs.runs >= 4 and codes(caplog) == []


@slow
def test_the_block_cache_and_a_model_that_is_compiled_as_a_whole():
    config = cache_dit.DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=2, residual_diff_threshold=0.5)
    pipe, eager = (cache_dit.enable_cache(short("pixart"), config) for _ in range(2))
    graphs = compiled(pipe)
    assert close(picture(pipe, 8), picture(eager, 8)) and graphs.made == graphs_for(2) and graphs.runs > 8
    assert cache_dit.summary(pipe)[-1].cached_steps == cache_dit.summary(eager)[-1].cached_steps != []
    pipe = short("pixart")
    graphs = compiled(pipe)
    pipe.transformer.compile(backend="eager", fullgraph=True)
    assert close(picture(pipe), picture(short("pixart")))


@slow
def test_the_decoder_of_an_image_vae_is_compiled_on_a_gpu(monkeypatch):
    pipe = short("pixart")
    latents = torch.ones(1, pipe.vae.config.latent_channels, 4, 4)
    with torch.no_grad():
        expected, graphs = pipe.vae.decode(latents)[0], compiled(pipe)
        assert torch.equal(pipe.vae.decode(latents)[0], expected) and graphs.made == 0
        monkeypatch.setattr(compilation, "_on_gpu", lambda _: True)
        assert close(pipe.vae.decode(latents)[0], expected) and graphs.made == 1


@slow
def test_temporarily_keeps_its_graphs_and_restores_what_was_on():
    pipe, inner = short("pixart"), Graphs()
    outer = compiled(pipe)
    for _ in range(2):
        with optimize.temporarily(pipe, compile=inner.options):
            picture(pipe)
        with optimize.temporarily(pipe):
            assert optimize.applied(pipe) == {}
            picture(pipe)
    assert (inner.made, inner.runs, outer.runs) == (graphs_for(2), 8, 0)
    assert optimize.applied(pipe) == {"compile": {"backend": "Graphs"}}


def test_undoing_leaves_nothing_and_keeps_the_users_own_graphs():
    pipe = short()
    own, other = pipe.transformer.transformer_blocks
    own.compile(backend="eager")
    before = [dict(vars(block)) for block in (own, other)]
    optimize.prepare(pipe, compile=True)()
    assert optimize.applied(pipe) == {"compile": True} and hooks.is_compiled(other)
    optimize.prepare(pipe, attention_backend="native")()
    assert hooks.is_compiled(other)
    optimize.undo(pipe)
    assert [vars(block) for block in (own, other)] == before and optimize.applied(pipe) == {}


def test_a_model_is_freed_without_the_collector():
    model = short().transformer
    optimize.prepare(model, compile=True, attention_backend="auto")()
    gone = weakref.ref(model), weakref.ref(model.transformer_blocks[0])
    gc.disable()
    try:
        del model
        assert [ref() for ref in gone] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ("max-autotune", TypeError, "compile must be.*'max-autotune'"),
        ({"mod": "default"}, ValueError, "did you mean 'mode'"),
        ({"mode": "fastest"}, ValueError, "compile=.*fastest"),
        ({"dynamic": "yes"}, ValueError, "compile=.*yes"),
        ({"backend": "inducter"}, ValueError, "compile=.*inducter"),
    ],
)
def test_bad_settings_are_refused(setting, error, message):
    with pytest.raises(error, match=message):
        optimize.check(compile=setting)


def test_a_model_with_no_blocks_is_refused():
    with pytest.raises(ValueError, match="no list of blocks in Linear"):
        optimize.prepare(torch.nn.Linear(2, 2), compile=True)
