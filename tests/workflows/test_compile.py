"""`fullgraph=True` holds, in each way of compiling, before the cache or after it."""

import pytest
import torch

import cache_dit
from cache_dit import trees
from tests.optimize.support import graphs_for
from tests.support.cases import replay, transformer_calls
from tests.workflows import scenes
from tests.workflows.support import each_policy, enable, error, notes, policy


class Backend:
    """Counts graphs and their runs. As CUDA graphs do, it writes each run's outputs over those of the last."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        buffers = []

        def run(*args):
            self.runs += 1
            outputs = graph(*args)
            buffers.extend(map(torch.empty_like, outputs[len(buffers) :]))
            return [buffer.copy_(output) for buffer, output in zip(buffers, outputs, strict=True)]

        return run


def wrapped(scene, **options):
    scene.pipe.transformer = torch.compile(scene.pipe.transformer, **options)


def in_place(scene, **options):
    scene.pipe.transformer.compile(**options)


def repeated_blocks(scene, backend, **options):
    def fresh(graph, inputs):  # blocks that share one CUDA graph do not work without us either
        run = backend(graph, inputs)
        return lambda *args: [output.clone() for output in run(*args)]

    if not hasattr(scene.pipe.transformer, "compile_repeated_blocks"):
        pytest.skip("this diffusers has no compile_repeated_blocks")
    scene.pipe.transformer.compile_repeated_blocks(backend=fresh, **options)


@pytest.fixture(autouse=True)
def no_graphs_from_other_tests():
    torch.compiler.reset()


def small():
    """Tracing takes its time by the block."""
    scene = scenes.dpm_solver().given(num_inference_steps=8)
    del scene.pipe.transformer.transformer_blocks[3:]
    scene.pipe.transformer._repeated_blocks = ["BasicTransformerBlock"]
    return scene


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("cache_first", [True, False], ids=["cache first", "cache last"])
@pytest.mark.parametrize("way", [wrapped, in_place, repeated_blocks])
def test_compiled(way, cache_first, name):
    eager, scene, backend = enable(small(), name), small(), Backend()
    if cache_first:
        enable(scene, name)
    way(scene, backend=backend, fullgraph=True)
    if not cache_first:
        enable(scene, name)
    graphs = []
    for steps in (8, 11):
        assert error(scene(num_inference_steps=steps), eager(num_inference_steps=steps)) < 1e-5
        stats = cache_dit.summary(scene.pipe)[-1]
        assert stats.cached_steps == cache_dit.summary(eager.pipe)[-1].cached_steps != []
        graphs.append(backend.graphs)
    if name == "layers":
        assert backend.graphs == 0 and "set aside" in notes(scene.pipe)
    else:  # the first block gets other strides than the rest
        assert 1 <= graphs[0] == graphs[1] <= max(2, graphs_for(3)) and backend.runs >= 9 and notes(scene.pipe) == ""
    if cache_first and name != "layers":
        cache_dit.disable_cache(scene.pipe)
        runs = backend.runs
        assert error(scene(num_inference_steps=2), small()(num_inference_steps=2)) < 1e-5
        assert backend.runs - runs == (6 if way is repeated_blocks else 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["steps", "blocks"])
@pytest.mark.parametrize("way", ["wrapped first", "wrapped last", "in place last"])
def test_a_bare_model_compiles(way, name):
    pipe, backend = small().pipe, Backend()
    model, calls, settings = pipe.transformer, transformer_calls(pipe, 8), policy(name, pipe)

    def outputs(model):
        with torch.no_grad():
            return torch.stack([model(*args, **kwargs)[0].clone() for args, kwargs in calls])

    exact, _ = replay(model, calls)
    expected = outputs(cache_dit.enable_cache(model, num_inference_steps=8, **settings))
    if way == "in place last":
        model.compile(backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=True)
    if way == "wrapped first":
        cache_dit.disable_cache(trees.unwrapped(model))
        cache_dit.enable_cache(model, num_inference_steps=8, **settings)
    assert error(outputs(model), expected) < 1e-5 < error(expected, exact)
    assert backend.graphs <= max(2, graphs_for(3)) and backend.runs >= 4


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="accelerate cannot take its hook off this torch's compiled model")
@pytest.mark.parametrize("offload_first", [True, False])
def test_a_compiled_model_with_model_offload(offload_first):
    scene, expected = enable(small(), "blocks"), enable(small(), "blocks")()
    changes = [lambda: scene.pipe.enable_model_cpu_offload(device="cpu"), lambda: wrapped(scene, backend="eager")]
    for change in changes if offload_first else reversed(changes):
        change()
    assert all(error(scene(), expected) < 1e-5 for _ in range(2))


@pytest.mark.slow
def test_a_compiled_forward_hides_its_blocks_and_says_so():
    scene = enable(small(), "blocks")
    scene.pipe.transformer.forward = torch.compile(scene.pipe.transformer.forward, backend="eager", fullgraph=True)
    assert error(scene(), small()()) < 1e-5 and "Nothing is skipped" in notes(scene.pipe)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["steps", "blocks"])
def test_cuda_graphs(name):
    scene = enable(scenes.flux(), name)
    scene.pipe.to("cuda")
    scene = scene.given(**{key: t.cuda() for key, t in scene.request.items() if torch.is_tensor(t)})
    eager = scene()
    wrapped(scene, mode="reduce-overhead", fullgraph=True)
    assert all(error(scene(), eager) < 1e-2 for _ in range(3))
