"""diffusers' schedulers of every family, and a loop around a denoiser that is known in closed form."""

import inspect
import math

import diffusers
import numpy as np
import pytest
import torch

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
ZERO_SIGNAL = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
# A scheduler's name without "Scheduler", its config, and the arguments of its step.
DETERMINISTIC = [
    ("FlowMatchEulerDiscrete", {"shift": 3.0}, {}),
    ("FlowMatchHeunDiscrete", {}, {}),
    ("UniPCMultistep", FLOW, {}),
    ("UniPCMultistep", {"solver_order": 3}, {}),
    ("DPMSolverMultistep", {}, {}),
    ("DPMSolverMultistep", FLOW, {}),
    ("DPMSolverMultistep", {"use_karras_sigmas": True, "final_sigmas_type": "sigma_min"}, {}),
    ("DPMSolverMultistep", {"prediction_type": "sample"}, {}),
    ("DPMSolverSinglestep", {"lower_order_final": True}, {}),
    ("DEISMultistep", {}, {}),
    ("DDIM", {"clip_sample": False}, {"eta": 0.0}),
    ("CogVideoXDDIM", ZERO_SIGNAL, {}),
    ("EulerDiscrete", {}, {}),
    ("EulerDiscrete", {"prediction_type": "v_prediction"}, {}),
    ("EDMEuler", {}, {}),
    ("EDMDPMSolverMultistep", {}, {}),
    ("HeunDiscrete", {}, {}),
    ("KDPM2Discrete", {}, {}),
    ("LMSDiscrete", {}, {}),
    ("PNDM", {"skip_prk_steps": True}, {}),
    ("PNDM", {}, {}),
]
STOCHASTIC = [
    ("DDIM", {"clip_sample": False}, {"eta": 1.0}),
    ("DDPM", {}, {}),
    ("EulerAncestralDiscrete", {}, {}),
    ("KDPM2AncestralDiscrete", {}, {}),
    ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++"}, {}),
    ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}, {}),
    ("SASolver", {}, {}),
    ("LCM", {}, {}),
]
VARIANCES = torch.logspace(-2, 0.5, 32).view(1, 2, 4, 4)


def each(cases):
    return pytest.mark.parametrize(("name", "config", "options"), cases, ids=lambda part: str(part or ""))


def build(name, config):
    kind = getattr(diffusers, f"{name}Scheduler", None)
    if kind is None or config.keys() - inspect.signature(kind.__init__).parameters.keys():
        pytest.skip("this diffusers does not have it")
    if name == "DPMSolverSinglestep" and diffusers.__version__.startswith("0.30."):
        pytest.skip("its set_timesteps fails on NumPy 2")
    return kind(**config)


class Denoiser(torch.nn.Module):
    """The best possible prediction for Gaussian data. Noise levels and conventions are those of the papers."""

    def __init__(self, scheduler, variances):
        super().__init__()
        self.scheduler, self.variances, self.calls = scheduler, variances, 0

    def forward(self, x, timestep):
        scheduler, self.calls = self.scheduler, self.calls + 1
        config, name, t = scheduler.config, scheduler.__class__.__name__, float(timestep)
        kind = "flow_prediction" if name.startswith("Flow") else config.get("prediction_type", "epsilon")
        if kind == "flow_prediction":
            signal, noise = 1 - t / 1000, t / 1000
        elif name.startswith("EDM"):
            signal, noise = 1, math.exp(4 * t)
            x = x * math.hypot(noise, 0.5)
        elif hasattr(scheduler, "alphas_cumprod"):
            kept = np.interp(t, np.arange(len(scheduler.alphas_cumprod)), scheduler.alphas_cumprod.numpy())
            signal, noise = math.sqrt(kept), math.sqrt(1 - kept)
        else:
            return x.tanh()
        spread = signal**2 * self.variances + noise**2
        image, epsilon = signal * self.variances * x / spread, noise * x / spread
        if name.startswith("EDM"):
            return (image - x * 0.25 / (noise**2 + 0.25)) * math.hypot(noise, 0.5) / (0.5 * noise)
        velocities = {"flow_prediction": epsilon - image, "v_prediction": signal * epsilon - noise * image}
        return (velocities | {"epsilon": epsilon, "sample": image})[kind]


class Loop:
    def __init__(self, scheduler, variances=VARIANCES):
        self.scheduler, self.transformer = scheduler, Denoiser(scheduler, variances)

    def __call__(self, steps, **options):
        torch.manual_seed(1)  # some schedulers ignore their generator
        generator, self.latents = torch.Generator().manual_seed(0), []
        if "generator" in inspect.signature(self.scheduler.step).parameters:
            options["generator"] = generator
        self.scheduler.set_timesteps(steps)
        x = torch.randn(4, 2, 4, 4, generator=generator) * getattr(self.scheduler, "init_noise_sigma", 1)
        for t in self.scheduler.timesteps:
            scaled = getattr(self.scheduler, "scale_model_input", lambda x, _: x)(x, t)
            output = self.transformer(scaled, timestep=t) if getattr(self.scheduler, "needs_model", True) else None
            x = self.scheduler.step(output, t, x, **options)[0]
            self.latents.append(x)
        return x


def error(result, exact):
    return ((result - exact).norm() / exact.norm()).item()
