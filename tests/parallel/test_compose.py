"""With caches, offload and compiled blocks, the result is still that of one process."""

import copy
import os

import accelerate
import pytest
import torch

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import DBCacheConfig, LayerCacheConfig, ParallelismConfig
from cache_dit.models import blocks, internals
from tests.parallel import cases
from tests.support.cases import load

STEPS = 6
BLOCKS = DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.4)
POLICIES = {
    "steps": lambda layer: {"speedup": 1.5},
    "blocks": lambda layer: {"cache_config": BLOCKS},
    "layers": lambda layer: {"cache_config": LayerCacheConfig(layer, interval=3)},
}
LAYERS = {"flux": "single_transformer_blocks.*.attn", "wan": "blocks.*.attn1"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "policy"),
    [pytest.param("flux", policy, marks=pytest.mark.matrix) for policy in POLICIES]
    + [("wan", "blocks"), ("wan", "layers")],  # cache-dit 1094: block 0 takes all tokens and returns a shard
)
def test_each_cache_in_either_order(name, policy):
    pipe, settings = load(name), POLICIES[policy](LAYERS[name])
    exact = reference.generate(pipe, 0, STEPS)
    expected = reference.generate(cache_dit.enable_cache(pipe, **settings), 0, STEPS)
    assert error(expected, exact) > 1e-3

    def work(rank):
        cache_dit.enable_parallelism(pipe, ulysses_size=2)
        assert error(reference.generate(pipe, 0, STEPS), expected) < 1e-4
        cache_dit.disable_cache(pipe)
        cache_dit.enable_cache(cache_dit.enable_parallelism(pipe, ring_size=2), **settings)
        assert error(reference.generate(pipe, 0, STEPS), expected) < 1e-4

    on_ranks(2, work)


@pytest.mark.parametrize("name", ["flux_controlnet", "flux2", "sd3", "hunyuan_video"])
@torch.no_grad()
@pytest.mark.slow
def test_block_caches_measure_the_whole_sequence(name):  # xDiT 502, vllm-omni 6180
    model, inputs = cases.CASES[name]()
    calls = [inputs | {"hidden_states": inputs["hidden_states"].clone()} for _ in range(4)]
    for step, call in enumerate(calls):  # only the last rank's tokens change, so alone the ranks would disagree
        call["hidden_states"][(0, -1) if name.startswith("flux") else (0, ..., -1, -1)] += [0, 0.01, 0.02, 30][step]

    def run(**extra):
        config = DBCacheConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.004)
        cache_dit.enable_cache(model, config, num_inference_steps=4, **extra)
        return [model(**call) for call in calls], cache_dit.summary(model, logging=False)[0]

    expected, alone = run()
    assert 1 in alone.cached_steps and 3 not in alone.cached_steps

    def work(rank):
        outputs, stats = run(parallelism_config=ParallelismConfig(ulysses_size=3))
        assert error(outputs, expected) < 1e-4
        assert stats.residual_diffs == pytest.approx(alone.residual_diffs, rel=1e-2)
        assert stats.parallelism_config.ulysses_size == 3

    on_ranks(3, work)


@pytest.mark.slow
def test_a_plan_calibrated_on_the_ranks_and_the_other_block_caches():
    pipe = load("flux")
    pruning = cache_dit.DBPruneConfig(Fn_compute_blocks=1, max_warmup_steps=1, residual_diff_threshold=0.3)

    def pictures():
        plan = cache_dit.calibrate(pipe, lambda pipe: reference.generate(pipe, 1, STEPS), speedup=1.5)
        policies = [(plan,), (BLOCKS, cache_dit.TaylorSeerCalibratorConfig()), (pruning,)]
        return [reference.generate(cache_dit.enable_cache(pipe, *policy), 0, STEPS) for policy in policies]

    def work(rank):
        cache_dit.enable_parallelism(pipe)
        return pictures()

    assert error(on_ranks(2, work), [pictures()] * 2) < 1e-4


@pytest.mark.slow
def test_replicas_with_a_cache_stay_independent():
    pipe = cache_dit.enable_cache(load("flux"), BLOCKS)
    expected = [reference.generate(pipe, replica, 4 + replica) for replica in range(2)]

    def work(rank):
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2, 1), mesh_dim_names=("replica", "ring", "ulysses"))
        cache_dit.enable_parallelism(pipe, mesh=mesh)
        assert cache_dit.parallel.config_of(pipe.transformer).strify() == "Ring2"
        assert error(reference.generate(pipe, rank // 2, 4 + rank // 2), expected[rank // 2]) < 1e-4

    on_ranks(4, work)


def grouped(**options):
    return lambda pipe: pipe.transformer.enable_group_offload(torch.device("cpu"), **options)


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipe: [accelerate.cpu_offload(part, "cpu") for part in (pipe.vae, pipe.transformer)],
    "blocks": grouped(offload_type="block_level", num_blocks_per_group=2),
    "leaves": grouped(offload_type="leaf_level"),
    "disk": lambda pipe: grouped(offload_type="leaf_level", offload_to_disk_path=str(os.getpid()))(pipe),
}


@pytest.mark.slow
@pytest.mark.parametrize("offload", OFFLOADS.values(), ids=OFFLOADS)
def test_cpu_offload_in_either_order_and_twice(offload, tmp_path, monkeypatch):  # diffusers 12533
    monkeypatch.chdir(tmp_path)
    pipe = load("flux")
    tokens, pooled, *_ = reference.embeddings(0, 1, "cpu")

    def generate():
        call = {"height": 32, "width": 32, "num_inference_steps": 1, "output_type": "pt"}
        return pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, generator=torch.manual_seed(0), **call).images

    expected = generate()

    def work(rank):
        for change in (offload, cache_dit.enable_parallelism)[:: -1 if rank else 1]:
            change(pipe)
        for _ in range(2):
            assert error(generate(), expected) < 1e-4

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "backend"), [("wan", "aot_eager"), ("flux_regional_mask", "eager")])
@torch.no_grad()
def test_blocks_compile_to_full_graphs(name, backend):
    model, inputs = cases.CASES[name]()
    expected = model(**inputs)

    def work(rank):
        graphs = []

        def counting(graph, examples):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend(backend)(graph, examples)

        cache_dit.enable_parallelism(model, ulysses_size=2)
        for block in blocks.find_blocks(model):
            block.compile(fullgraph=True, backend=counting)
        assert error(model(**inputs), expected) < 1e-5
        first = len(graphs)
        assert error(model(**inputs), expected) < 1e-5
        most = 4 if internals.TWINS_SHARE_GRAPHS else len(blocks.find_blocks(model))
        assert 0 < first == len(graphs) <= most and all("cache_dit.attention" in code for code in graphs)

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in place", "wrapped before", "wrapped after"])
@torch.no_grad()
def test_a_model_compiled_as_a_whole_is_sharded_and_its_blocks_compiled(how):
    model, inputs = cases.CASES["wan"]()
    expected = model(**inputs)

    def work(rank):
        graphs = []
        options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph.code) or graph}
        target = torch.compile(model, **options) if how == "wrapped before" else model
        cache_dit.enable_parallelism(target)
        if how == "in place":
            model.compile(**options)
        if how == "wrapped after":
            target = torch.compile(model, **options)
        assert error(target(**inputs), expected) < 1e-5
        assert graphs and all("cache_dit.attention" in code for code in graphs)

    on_ranks(2, work)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["blocks", "layers"])
def test_compiled_blocks_with_a_cache(policy):
    pipe = cache_dit.enable_cache(load("wan"), **POLICIES[policy](LAYERS["wan"]))
    expected = reference.generate(pipe, 0, 4)

    def work(rank):
        if not internals.TWINS_SHARE_GRAPHS:  # or torch fails at the ninth block, also without cache_dit
            torch._dynamo.config.cache_size_limit = 64
        pipe.transformer.compile_repeated_blocks(fullgraph=True, backend="eager")
        assert error(reference.generate(cache_dit.enable_parallelism(pipe), 0, 4), expected) < 1e-4

    on_ranks(2, work)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "inference_mode", "grad"])
@pytest.mark.slow
def test_precisions_and_modes(precision):
    model, inputs = cases.CASES["flux_controlnet"]()
    if precision == "bfloat16":
        model, inputs = model.bfloat16(), cache_dit.trees.map_tensors(lambda _, x: x.bfloat16(), inputs)
    modes = {"autocast": lambda: torch.autocast("cpu"), "inference_mode": torch.inference_mode}
    mode = modes.get(precision, torch.enable_grad)
    with mode():
        expected = model(**copy.deepcopy(inputs))

    def work(rank):
        cache_dit.enable_parallelism(model, ring_size=2)
        with mode():
            assert error(model(**inputs), expected) < (5e-2 if expected[0].dtype == torch.bfloat16 else 1e-5)

    on_ranks(2, work)
