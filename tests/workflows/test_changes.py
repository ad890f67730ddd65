"""What changes in the middle of a run, and loops that are not what they seem."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import torch

import cache_dit
from tests.workflows import scenes
from tests.workflows.scenes import Homemade, Scene, noise, prompts
from tests.workflows.support import add_lora, each_policy, enable, error, measured, notes

TURN = 6


def assert_forgets(scene, begin, change, offered=(), unseen=True):
    """Two runs begin differently, and are then given the same latents and conditions. Only a cache could tell."""

    def callback(pipe, step, t, tensors):
        return tensors | (change(pipe, tensors) or {}) if step == TURN else tensors

    def step(*args, step=scene.pipe.scheduler.step, **kwargs):
        (latents,) = step(*args, **kwargs)
        return (noise(*latents.shape) if unseen and scene.pipe.scheduler.step_index == TURN + 1 else latents,)

    scene.pipe.scheduler.step = step
    watch = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["latents", *offered]}
    first, second = (scene(**begin(variant) or {}, **watch) for variant in (1, 2))
    assert first.equal(second)
    stats = cache_dit.summary(scene.pipe)[-1]
    assert TURN + 1 in stats.computed_steps and min(stats.cached_steps) < TURN < max(stats.cached_steps)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("in_place", [False, True])
def test_changed_prompt(name, in_place):
    def change(pipe, tensors):
        return {"prompt_embeds": tensors["prompt_embeds"].copy_(prompts()[0]) if in_place else prompts()[0]}

    scene = enable(scenes.flux(), name)
    with torch.inference_mode(in_place):  # where torch keeps no count of changes
        assert_forgets(scene, lambda seed: {"prompt_embeds": prompts(seed)[0].clone()}, change, ["prompt_embeds"])


@each_policy
def test_replaced_latents(name):
    def change(pipe, tensors):
        return {"latents": noise(*tensors["latents"].shape)}

    assert_forgets(enable(scenes.flux(), name), lambda seed: {"seed": seed}, change, unseen=False)


def test_small_edits_of_the_latents_keep_the_saving():
    scene = enable(scenes.flux(), "steps")
    scene(callback_on_step_end=lambda pipe, step, t, tensors: {"latents": tensors["latents"] * 1.01})
    assert cache_dit.summary(scene.pipe)[0].speedup == 2


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("how", ["set_adapters", "attention_kwargs"])
def test_changed_lora_scale(name, how):
    scene, options = enable(add_lora(scenes.flux()), name), {}

    def scale(value):
        if how == "set_adapters":
            return scene.pipe.set_adapters("style", value)
        options["scale"] = value

    assert_forgets(scene.given(joint_attention_kwargs=options), lambda n: scale(0.3 * n), lambda *_: scale(0.7))


@pytest.mark.slow
@each_policy
def test_changed_ip_adapter_scale(name):
    scene = enable(scenes.flux_ip_adapter(), name)
    assert_forgets(scene, scene.pipe.set_ip_adapter_scale, lambda pipe, _: pipe.set_ip_adapter_scale(0.0))


@pytest.mark.slow
@each_policy
def test_controlnet_window(name):
    scene = enable(scenes.flux_controlnet(), name).given(control_guidance_end=(TURN + 1) / 16)
    assert_forgets(scene, lambda n: {"controlnet_conditioning_scale": 0.05 * n}, lambda *_: None)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("turn", [1, 6, 7])
def test_a_custom_pipelines_own_change_of_prompt(name, turn):
    """It has no callback, and makes the embeddings anew at each step."""
    scene = enable(scenes.custom_pipeline(), name)

    def move(velocity, t, latents):
        (latents,) = scene.pipe.scheduler.step(velocity, t, latents, return_dict=False)
        return (noise(*latents.shape) if scene.pipe.scheduler.step_index == turn else latents,)

    first, second = (scene(move=move, text=lambda step, n=n: prompts(n * (step < turn))[0]) for n in (1, 2))
    assert first.equal(second) and cache_dit.summary(scene.pipe)[-1].speedup > 1


@each_policy
def test_a_prompt_that_changes_at_every_step(name):
    scene = scenes.custom_pipeline().given(text=lambda step: prompts(step % 3)[0], num_inference_steps=8)
    assert scene().equal(enable(scene, name)())
    assert "`encoder_hidden_states` changes" in notes(scene.pipe)


def test_a_guidance_scale_that_a_callback_lowers():
    def callback(pipe, step, t, tensors):
        pipe._guidance_scale = 1.5 if step >= TURN else 6.0
        return tensors

    scene = scenes.sd3_skip_layers().given(skip_guidance_layers=None, guidance_scale=6.0)
    unchanged, exact = scene(), scene(callback_on_step_end=callback)
    assert error(enable(scene, "steps")(callback_on_step_end=callback), exact) < 0.05 * error(unchanged, exact)


def test_diffusers_own_callback_that_ends_guidance():
    from diffusers.callbacks import SDXLCFGCutoffCallback

    scene = scenes.stable_diffusion_xl().given(callback_on_step_end=SDXLCFGCutoffCallback(cutoff_step_ratio=0.4))
    exact, whole = measured(scene)
    result, work = measured(enable(scene, "steps"))
    assert error(result, exact) < 0.02 and work < 0.7 * whole


@pytest.mark.slow
@each_policy
def test_interrupt(name):
    seen = {}

    def callback(pipe, step, t, tensors, last=None):
        seen.setdefault(step, tensors["latents"])
        pipe._interrupt = step == last
        return tensors

    scene = enable(scenes.flux(), name)
    whole = scene(callback_on_step_end=callback)
    assert scene(callback_on_step_end=lambda *args: callback(*args, last=TURN)).equal(seen[TURN])
    assert cache_dit.summary(scene.pipe)[-1].steps == TURN + 1
    assert scene().equal(whole)


class Recording(torch.nn.Module):
    """Leaves something for its caller at every call."""

    def __init__(self):
        super().__init__()
        self.inner = scenes.load("wan").transformer

    def forward(self, latents, timestep, encoder_hidden_states, store):
        output = self.inner(latents, timestep, encoder_hidden_states)
        store.features = output.sample.mean()
        return output


@each_policy
def test_side_effects_at_every_call(name):
    class Collecting(Homemade):
        @torch.no_grad()
        def __call__(self, generator, **_):
            latents, store, kept = torch.randn(1, 3, 2, 8, 8, generator=generator), SimpleNamespace(features=None), []
            self.scheduler.set_timesteps(8)
            for t in self.scheduler.timesteps:
                (latents,) = self.scheduler.step(
                    self.transformer(latents, t[None], prompts()[0], store)[0], t, latents
                ).values()
                kept.append(store.features)
            return (torch.stack(kept),)

    scene = Scene(Collecting())
    scene.pipe.transformer = Recording()
    assert scene().equal(enable(scene, name)())
    assert "`store`" in notes(scene.pipe)


@each_policy
def test_a_loop_that_never_steps_its_scheduler(name):
    scene = scenes.custom_pipeline().given(move=lambda velocity, t, x: (x - velocity / 8,), num_inference_steps=8)
    assert scene().equal(enable(scene, name)())
    assert "did not step its scheduler" in notes(scene.pipe)


class Tiled(Homemade):
    """MultiDiffusion: each tile takes each step, with the scheduler's state put back as diffusers' panorama does."""

    @torch.no_grad()
    def __call__(self, generator, restore, **_):
        tiles = list(torch.randn(2, 1, 3, 1, 8, 8, generator=generator))
        self.scheduler.set_timesteps(4)
        states = [copy.deepcopy(vars(self.scheduler))] * 2
        for t in self.scheduler.timesteps:
            for n, tile in enumerate(tiles):
                vars(self.scheduler).update({key: states[n][key] for key in restore(states[n])})
                tiles[n] = self.scheduler.step(self.transformer(tile, t[None], prompts()[0])[0], t, tile)[0]
                states[n] = copy.deepcopy(vars(self.scheduler))
        return (torch.cat(tiles),)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize(
    ("scheduler", "restore"),
    [
        (scenes.flow, list),
        (scenes.flow, lambda state: ["_step_index"]),
        (diffusers.DDIMScheduler, lambda state: []),
    ],
    ids=["all state", "step index", "stateless"],
)
def test_tiles(name, scheduler, restore):
    scene = Scene(Tiled(), {"restore": restore})
    scene.pipe.scheduler = scheduler()
    exact = scene()
    assert error(enable(scene, name)(), exact) < 1e-5
    assert "tiles" in notes(scene.pipe)


@each_policy
def test_diffusion_forcing(name):
    """It steps only copies of its scheduler, one for each frame."""
    scene = scenes.diffusion_forcing()
    exact = scene()
    assert error(enable(scene, name)(), exact) < 1e-5 and "Running without the cache" in notes(scene.pipe)
    stats = cache_dit.summary(scene.pipe)[-1]
    assert stats.computed_steps == list(range(stats.calls // 2))  # each step has two calls, for guidance


class Plain:
    """A scheduler that owes nothing to diffusers."""

    def set_timesteps(self, count):
        self.timesteps = torch.linspace(1000, 0, count + 1)[:-1]

    def step(self, velocity, t, x):
        return (x - velocity / len(self.timesteps),)


class Forwarding(diffusers.FlowMatchEulerDiscreteScheduler):
    def step(self, *args, **kwargs):
        return super().step(*args, **kwargs)


@pytest.mark.slow
@each_policy
@pytest.mark.parametrize("scheduler", [Plain, Forwarding])
def test_a_users_own_scheduler(name, scheduler):
    scene = scenes.custom_pipeline()
    scene.pipe.scheduler = scheduler()
    exact = scene()
    assert 0 < error(enable(scene, name)(), exact) < 0.2 and notes(scene.pipe) == ""
