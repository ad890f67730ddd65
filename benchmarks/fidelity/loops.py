"""A bare transformer in loops that people write, against plain fewer steps: `python -m benchmarks.fidelity.loops`."""

import functools
import itertools

import torch

import cache_dit
from benchmarks.models import reference

SEEDS = 2
LOOPS = {
    "Euler": {},
    "Euler, CFG": {"guided": (0, 1)},
    "Euler, CFG that stops": {"guided": (0, 0.6)},
    "Euler, three frame windows": {"windows": 3},
    "Heun": {"solver": "heun"},
    "Midpoint": {"solver": "midpoint"},
}
PIPELINES = [("flux", 3), ("wan", 3), ("wan", 6), ("pixart", 3), ("pixart", 6)]  # with their guidance


@torch.no_grad()
def sample(
    model, steps, *, texts, seed=0, side=8, frames=3, windows=1, solver="euler", guided=(0, 0), order=1, shift=3,
    stop=None, strength=1, time=lambda t: t, rolled=False, batched=False, dtype=torch.float32,
):  # fmt: skip
    """`guided` is the part of the steps with CFG, `order=-1` calls the unconditional one first, and `stop` aborts."""

    def velocity(x, sigma, step):
        def of(part):
            if not guided[0] <= step / steps < guided[1]:
                return model(part, time(1000 * sigma.expand(2)), texts[0])[0]
            if batched:
                both = model(torch.cat([part, part]), time(1000 * sigma.expand(4)), torch.cat(texts))[0]
                return 3 * both[:2] - 2 * both[2:]
            cond, uncond = [model(part, time(1000 * sigma.expand(2)), text)[0] for text in texts[::order]][::order]
            return 3 * cond - 2 * uncond

        offset = 3 * step % 7 if rolled else 0
        return torch.cat([of(part) for part in x.roll(offset, 4).split(frames, 2)], 2).roll(-offset, 4)

    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(2, 3, frames * windows, side, side, generator=generator).to(dtype)
    sigmas = shift / (shift - 1 + 1 / torch.linspace(strength, 0, steps + 1))
    for step, (sigma, after) in enumerate(list(itertools.pairwise(sigmas))[:stop]):
        slope, width = velocity(x, sigma, step), after - sigma
        if solver == "heun" and after > 0:
            slope = (slope + velocity(x + slope * width, after, step)) / 2
        elif solver == "midpoint":
            slope = velocity(x + slope * width / 2, sigma + width / 2, step)
        x = x + slope * width
    return x


def closeness(model, generate, steps, settings):
    """Mean dB from the uncached result at 2x and 3x: of fewer steps, and then of the dial with each of `settings`."""

    def results(speedup, each):
        cache_dit.disable_cache(model)
        if each:
            cache_dit.enable_cache(model, speedup=speedup, **each)
        return torch.cat([generate(seed, steps if each else steps // speedup) for seed in range(SEEDS)])

    exact = results(1, None)
    cells = ((reference.psnr(exact, results(speedup, each)) for speedup in (2, 3)) for each in (None, *settings))
    return " | ".join("{:.1f} / {:.1f}".format(*cell) for cell in cells)


def main():
    print("| Loop | Fewer steps | `num_inference_steps=` | `scheduler=` |\n|---|---|---|---|")
    model, (text, _, no_text, _) = reference.load("wan").transformer, reference.embeddings(0, 2, "cpu")
    for name, loop in LOOPS.items():

        def video(seed, steps, loop=loop):
            return (sample(model, steps, seed=seed, texts=(text, no_text), side=20, **loop) / 2 + 0.5).clamp(0, 1)

        print(f"| Wan: {name} | {closeness(model, video, 20, [{'num_inference_steps': 20}])} | |", flush=True)
    for name, guidance in PIPELINES:
        pipe, steps = reference.load(name), reference.STEPS[name]
        settings = [{"num_inference_steps": steps}, {"scheduler": pipe.scheduler}]
        generate = functools.partial(reference.generate, pipe, batch=2, guidance=guidance)
        label = f"{type(pipe).__name__}'s loop, {steps} steps" + f", guidance {guidance}" * bool(guidance != 3)
        print(f"| {label} | {closeness(pipe.transformer, generate, steps, settings)} |", flush=True)


if __name__ == "__main__":
    main()
