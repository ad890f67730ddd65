"""The node in a real ComfyUI, through its HTTP API. `benchmarks/models/comfyui.py` says how one is found."""

import json
import os

import pytest

from benchmarks.fidelity.comfyui import measure
from benchmarks.models import comfyui
from benchmarks.models.comfyui import Node, Workflow

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("COMFYUI_PATH"), reason="needs COMFYUI_PATH")]


@pytest.fixture(scope="module")
def server():
    with comfyui.serve() as server:
        yield server


def test_the_node_has_one_widget_between_two_models(server):
    node = server.request("/object_info/CacheDiTSpeedup")["CacheDiTSpeedup"]
    assert {name: kind for name, (kind, *_) in node["input"]["required"].items()} == {
        "model": "MODEL",
        "speedup": "FLOAT",
    }
    assert node["output"] == ["MODEL"]


@pytest.mark.parametrize("variant", ["plain", "img2img", "mask", "lora", "two_samplers"])
def test_half_the_calls_lead_half_the_steps(server, variant):
    start = len(server.log)
    ours, calls, fewer = measure(server, Workflow("flux", variant), 2)
    assert calls == 14
    assert ours > fewer + 12
    assert "uncached" not in server.log[start:]


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "prompt_switch") for name in ("flux", "pixart", "wan")),
        *(("flux", variant) for variant in ("controlnet", "hook", "cfg_range")),
    ],
)
def test_it_finds_where_the_model_changes(server, name, variant, request):
    ours, calls, fewer = measure(server, Workflow(name, variant), 2)
    assert calls <= 16
    if name == "wan":
        assert ours > fewer + 6
        request.applymarker(pytest.mark.xfail(reason="these two samples lead by 6.2 dB; see docs/comfyui.md"))
    assert ours > fewer + 7


@pytest.mark.parametrize(
    ("name", "sampler"),
    [
        *(("flux", sampler) for sampler in ("euler", "euler_ancestral", "ddim", "heun", "heunpp2", "seeds_3")),
        *(("pixart", sampler) for sampler in ("dpm_2_ancestral", "sa_solver_pece")),
        ("wan", "dpmpp_2m_sde"),
    ],
)
def test_the_area_that_a_mask_keeps_stays_fixed(server, name, sampler):
    scheduler = "karras" if name == "pixart" else "simple"
    workflow = Workflow(name, "mask", batch=1, sampler_name=sampler, scheduler=scheduler)
    latent = workflow.inputs["latent_image"]
    latent.inputs["mask"] = Node("FeatherMask", mask=latent.inputs["mask"], left=20, top=20, right=0, bottom=0)
    before, after = server.run(workflow.picture), server.run(workflow.sampled(24, 3))
    painted, kept = (after.latent - before.latent).abs().chunk(2, -1)
    assert kept.max() < 1e-5
    assert painted.mean() > 0.05
    assert "uncached" not in after.log


def test_it_changes_only_its_own_clone_and_the_later_of_two_nodes_counts(server):
    workflow = Workflow("flux", batch=1)
    workflow.inputs["latent_image"] = workflow.sampled(12, 2)
    assert server.run(workflow.sampled(12)).calls == 6 + 12
    workflow = Workflow("flux", batch=1)
    uncached = server.run(workflow.sampled(12))
    workflow.model = Node("CacheDiTSpeedup", model=workflow.model, speedup=3)
    assert server.run(workflow.sampled(12, 2)).calls == 6
    assert server.run(workflow.sampled(12, 1)).latent.equal(uncached.latent)


def test_it_serves_the_custom_sampler_nodes_and_leaves_their_sampler_alone(server):
    workflow, sampler = Workflow("flux", batch=1), Node("KSamplerSelect", sampler_name="euler")
    sigmas = Node("BasicScheduler", model=workflow.model, scheduler="simple", steps=12, denoise=1.0)
    inputs = {"noise": Node("RandomNoise", noise_seed=0), "sampler": sampler, "sigmas": sigmas}
    latent = workflow.model[1]
    for model in (Node("CacheDiTSpeedup", model=workflow.model, speedup=2), workflow.model):
        guider = Node("BasicGuider", model=model, conditioning=workflow.inputs["positive"])
        latent = Node("SamplerCustomAdvanced", **inputs, guider=guider, latent_image=latent)
    assert server.run(latent).calls == 6 + 12


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache"])
def test_beside_another_cache_it_is_off_and_says_so(server, kind):
    workflow = Workflow("flux", batch=1)
    settings = {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    workflow.model = Node(kind, model=workflow.model, **settings)
    alone, stacked = (server.run(workflow.sampled(12, speedup)) for speedup in (None, 2))
    assert stacked.latent.equal(alone.latent)
    assert stacked.log.count("also has EasyCache or LazyCache") == 1


@pytest.mark.parametrize(
    ("sampler", "steps", "calls", "said"),
    [
        ("lcm", 8, 4, "far from the uncached one"),
        ("euler_cfg_pp", 8, 8, "CFG++"),
        ("euler", 4, 4, "computed 4 of 4 steps: fewer would damage"),
    ],
)
def test_what_it_cannot_do_is_said_once(server, sampler, steps, calls, said):
    result = server.run(Workflow("flux", batch=1, sampler_name=sampler).sampled(steps, 2))
    assert (result.calls, result.log.count(said)) == (calls, 1)


@pytest.mark.parametrize("strength", [0.5, 1])
def test_a_soft_mask_that_moves_brings_a_warning(server, strength):
    workflow, mask = Workflow("flux", batch=1), Node("SolidMask", value=strength, width=16, height=16)
    workflow.inputs["latent_image"] = Node("SetLatentNoiseMask", samples=workflow.model[1], mask=mask)
    workflow.model = Node("DifferentialDiffusion", model=workflow.model)
    assert ("soft mask" in server.run(workflow.sampled(8, 2)).log) == (strength < 1)


def test_previews_come_at_every_step(server):
    workflow = Workflow("flux", batch=1)
    workflow.model = Node("ReferenceWatcher", model=workflow.model)
    result = server.run(workflow.sampled(12, 2))
    assert (result.calls, result.log.count("a finite preview")) == (6, 12)


def test_cancel_stops_a_run_and_leaves_no_trace(server):
    workflow, long = Workflow("flux", batch=1), Workflow("flux", batch=4)
    long.model = Node("ReferenceWatcher", model=long.model)
    before, start = server.run(workflow.sampled(12, 2)), len(server.log)
    ticket = server.queue(long.sampled(200, 2))
    server.wait_for(lambda: "a finite preview" in server.log[start:])
    server.request("/interrupt", {})
    assert server.history(ticket)["status"]["messages"][-1][0] == "execution_interrupted"
    assert server.log[start:].count("a finite preview") < 200
    assert server.run(workflow.sampled(12, 2)).latent.equal(before.latent)


def test_the_example_workflow_is_offered_and_valid(server):
    assert server.request("/workflow_templates") == {"cache_dit": ["flux_speedup"]}
    example = server.request("/api/workflow_templates/cache_dit/flux_speedup.json")
    assert example == json.loads((comfyui.ROOT / "example_workflows" / "flux_speedup.json").read_bytes())
    (checkpoints := server.folder / "models" / "checkpoints").mkdir(exist_ok=True)
    (checkpoints / example["nodes"][0]["widgets_values"][0]).touch()
    links, graph = {link: [str(origin), slot] for link, origin, slot, *_ in example["links"]}, {}
    for node in example["nodes"]:
        inputs = {given["name"]: links[given["link"]] for given in node["inputs"]}
        names = server.request(f"/object_info/{node['type']}")[node["type"]]["input_order"]["required"]
        values = [value for value in node["widgets_values"] if value != "fixed"]  # what the editor does with a seed
        inputs |= dict(zip([name for name in names if name not in inputs], values, strict=True))
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    answer = server.request("/prompt", {"prompt": graph})
    assert answer["node_errors"] == {}
    failure = server.history(answer["prompt_id"])["status"]["messages"][-1][1]
    assert failure["node_type"] == "CheckpointLoaderSimple"  # the file is empty
