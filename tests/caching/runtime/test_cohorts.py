"""An edit to one sample changes neither its batch-mates' pictures, nor depends on how many there are."""

import diffusers
import pytest
import torch

import cache_dit
from tests.support.loops import Field, notes

STEPS = 24


class Prompted(Field):
    """Each sample has its own prompt."""

    def forward(self, x, timestep, text):
        return (super().forward(x - text[:, :1, None], timestep, text * 0)[0] - text[:, :1, None],)


def noise(seed):
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))


class Loop:
    def __init__(self, batched):
        self.transformer, self.scheduler = Prompted(), diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        self.batched = batched

    def __call__(self, seeds, callback_on_step_end):
        x, text = torch.stack([noise(seed) for seed in seeds]), torch.full((len(seeds), 4), 0.5)
        self.scheduler.set_timesteps(STEPS)
        for step, t in enumerate(self.scheduler.timesteps):
            if self.batched:
                both = self.transformer(torch.cat([x, x]), t, torch.cat([text, 0 * text]))[0].chunk(2)
            else:
                both = [self.transformer(x, t, each)[0] for each in (text, 0 * text)]
            x = self.scheduler.step(2 * both[0] - both[1], t, x)[0]
            x, text = callback_on_step_end(self, step, t, {"latents": x, "prompt_embeds": text}).values()
        return x


EDITS = {
    "replaced": lambda x, text: (noise(99) * x.std(), text),
    "brightened": lambda x, text: (x + 0.5, text),
    "prompted": lambda x, text: (x, -text),
}


def generate(loop, seeds, edits):
    """`edits` gives the seed whose sample is edited after a step, and how."""

    def callback(_, step, t, tensors):
        seed, edit = edits.get(step, (None, None))
        if seed not in seeds:
            return tensors
        (x, text), row = (tensor.clone() for tensor in tensors.values()), seeds.index(seed)
        x[row], text[row] = EDITS[edit](x[row], text[row])
        return {"latents": x, "prompt_embeds": text}

    return loop(seeds, callback_on_step_end=callback)


def cached(how, batched):
    loop = Loop(batched)
    told = {"pipeline": {}, "scheduler": {"scheduler": loop.scheduler}, "count": {"num_inference_steps": STEPS}}
    return loop, cache_dit.enable_cache(loop if how == "pipeline" else loop.transformer, speedup=3, **told[how])


each_loop = pytest.mark.parametrize("how", ["pipeline", "scheduler", "count"])
each_guidance = pytest.mark.parametrize("batched", [False, True])


@each_loop
@each_guidance
@pytest.mark.parametrize("edit", EDITS)
def test_one_sample_of_forty(how, batched, edit):
    (loop, target), seeds, edits = cached(how, batched), list(range(40)), {10: (37, edit)}
    together = generate(loop, seeds, edits)
    assert 11 in cache_dit.summary(target)[0].computed_steps and not notes(target)
    alone, mates = generate(loop, [37], edits), generate(loop, [0, 39], {})
    torch.testing.assert_close(together[[37, 0, 39]], torch.cat([alone, mates]), atol=1e-4, rtol=0)
    assert (alone - generate(Loop(batched), [37], edits)).norm() < 0.05 * alone.norm()


@each_loop
@each_guidance
def test_several_edits_to_several_samples(how, batched):
    loop, _ = cached(how, batched)
    edits = {0: (3, "prompted"), 5: (0, "replaced"), 9: (1, "prompted"), 13: (0, "brightened"), 17: (1, "replaced")}
    alone = torch.cat([generate(loop, [seed], edits) for seed in range(4)])
    torch.testing.assert_close(generate(loop, [0, 1, 2, 3], edits), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("inference", [False, True])
def test_a_callback_may_edit_a_prompt_in_place(inference):
    def callback(_, step, t, tensors):
        if step == 10:
            tensors["prompt_embeds"][0].neg_()
        return tensors

    loop, _ = cached("pipeline", batched=False)
    with torch.inference_mode(inference):
        edited = loop([0, 1], callback_on_step_end=callback)
    torch.testing.assert_close(edited, generate(loop, [0, 1], {10: (0, "prompted")}))


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("scheduler", "FlowMatchHeunDiscreteScheduler"),  # the edit comes between two calls at one timestep
        ("count", "UniPCMultistepScheduler"),  # its corrector takes the edit back at the next step
    ],
)
def test_other_solvers(how, name):
    loop, edits = Loop(batched=False), {11: (1, "replaced")}
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True} if how == "count" else {}
    if flow.keys() - getattr(diffusers, name)().config.keys():
        pytest.skip(f"this diffusers' {name} has no flow sigmas")
    loop.scheduler = getattr(diffusers, name)(**flow)
    told = {"scheduler": loop.scheduler} if how == "scheduler" else {"num_inference_steps": STEPS}
    cache_dit.enable_cache(loop.transformer, speedup=3, **told)
    alone = torch.cat([generate(loop, [seed], edits) for seed in range(2)])
    torch.testing.assert_close(generate(loop, [0, 1], edits), alone)
