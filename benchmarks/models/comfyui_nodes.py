"""ComfyUI nodes for tests: the reference transformers as a MODEL, their prompts, a ControlNet, and a call counter.

`comfyui.serve` links this file into a server's `custom_nodes`. Only ComfyUI imports it.
"""

import json
from pathlib import Path

import diffusers
import torch
from safetensors.torch import load_file

# isort: split
from comfy import controlnet, latent_formats, model_base, model_patcher, supported_models_base
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

WEIGHTS = Path(__file__).resolve().parent / "weights"
FLUX = WEIGHTS.parents[2] / "cache_dit" / "cli" / "demo_pipeline"
PROMPTS = json.loads((WEIGHTS / "prompts.json").read_text())
CLASSES = {"flux": "FluxTransformer2DModel", "pixart": "PixArtTransformer2DModel", "wan": "WanTransformer3DModel"}
SHAPES = {"flux": (4, 16, 16), "pixart": (4, 16, 16), "wan": (3, 3, 20, 20)}
CPU = torch.device("cpu")
TIMES: list[float] = []  # the timestep of each call that reached a network since a model was loaded


class Network(torch.nn.Module):
    """A diffusers transformer, called as ComfyUI calls its own. EasyCache needs the DIFFUSION_MODEL wrappers."""

    dtype = torch.float32

    def __init__(self, name):
        super().__init__()
        folder = FLUX if name == "flux" else WEIGHTS / name
        self.name, self.net = name, getattr(diffusers, CLASSES[name]).from_pretrained(folder / "transformer")

    def forward(self, x, time, context, transformer_options, y=None, control=None, **_):
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        chain = WrapperExecutor.new_class_executor(self.predict, self, wrappers)
        x = x.clone()  # EasyCache writes into it; in a half-precision model the cast makes this copy
        output = chain.execute(x, time, context, y, transformer_options)
        return output + control["output"][0] if control else output

    def predict(self, x, time, text, pooled, _):
        TIMES.append(float(time[0]))
        if self.name == "wan":
            return self.net(x, time, text).sample
        if self.name == "pixart":
            return self.net(x, text, time, added_cond_kwargs={"resolution": None, "aspect_ratio": None}).sample
        patches = torch.pixel_unshuffle(x, 2)
        places = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:]))).float()
        tokens = self.net(patches.flatten(2).mT, text, pooled, time / 1000, places, torch.zeros(text.shape[1], 3))
        return torch.pixel_shuffle(tokens.sample.mT.reshape(patches.shape), 2)


class Model(model_base.BaseModel):
    def __init__(self, name):
        config = supported_models_base.BASE({"disable_unet_model_creation": True})
        config.sampling_settings = {"shift": 3.0}
        config.latent_format = latent_formats.LatentFormat()
        config.latent_format.latent_channels = SHAPES[name][0]
        config.latent_format.latent_rgb_factors = torch.eye(SHAPES[name][0], 3).tolist()  # for previews
        super().__init__(config, model_base.ModelType.EPS if name == "pixart" else model_base.ModelType.FLOW)
        if name == "pixart":  # the betas that it was trained on
            self.model_sampling._register_schedule(given_betas=torch.linspace(1e-4, 0.02, 1000))
        self.diffusion_model = Network(name)

    def encode_adm(self, pooled_output, **_):
        return pooled_output

    def memory_required(self, *_, **__):
        """So that CFG's branches run in one batch, and a step is one call."""
        return 0


class Stripes(torch.nn.Module):
    """A ControlNet's network, which pushes the picture towards stripes."""

    dtype = torch.float32

    def forward(self, x, **_):
        return {"output": [torch.arange(x.shape[-1]).div(2).sin().expand_as(x).clone()]}


def node(inputs, *outputs):
    """Make a node of a function."""

    def define(function):
        members = {"RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs, "CATEGORY": "testing", "FUNCTION": "run"}
        methods = {"INPUT_TYPES": staticmethod(lambda: {"required": inputs}), "run": staticmethod(function)}
        name = f"Reference{function.__name__.title()}"
        NODE_CLASS_MAPPINGS[name] = type(name, (), members | methods)
        return function

    return define


NODE_CLASS_MAPPINGS = {}


@node({"name": (list(CLASSES),), "batch": ("INT", {"min": 1})}, "MODEL", "LATENT")
def loader(name, batch):
    TIMES.clear()  # a cancelled workflow has left some
    return model_patcher.ModelPatcher(Model(name), CPU, CPU), {"samples": torch.zeros(batch, *SHAPES[name])}


@node({"seed": ("INT", {"min": -1}), "batch": ("INT", {"min": 1})}, "CONDITIONING")
def prompt(seed, batch):
    """A prompt for each sample, drawn by `seed`. A seed of -1 gives the empty prompt."""
    table = load_file(WEIGHTS / "prompts.safetensors")
    drawn = torch.randint(len(PROMPTS) - 1, (batch,), generator=torch.Generator().manual_seed(abs(seed)))
    rows = drawn if seed >= 0 else [-1]
    return ([[table["tokens"][rows], {"pooled_output": table["pooled"][rows]}]],)


@node({}, "CONTROL_NET")
def control():
    return (controlnet.ControlNet(Stripes(), load_device=CPU),)


@node({"model": ("MODEL",)}, "MODEL")
def watcher(model):
    """Prints a line whenever the sampler hands ComfyUI a latent to preview."""

    def sample(executor, guider, sigmas, extra_args, callback, *rest):
        def preview(step, denoised, *others):
            print("a finite preview" if denoised.isfinite().all() else "a broken preview", flush=True)
            callback(step, denoised, *others)

        return executor(guider, sigmas, extra_args, preview, *rest)

    clone = model.clone()
    clone.add_wrapper(WrappersMP.SAMPLER_SAMPLE, sample)
    return (clone,)


@node({"latent": ("LATENT",)})
def result(latent):
    """Puts the latent, and the timesteps of the network's calls in this workflow, in `/history`."""
    return {"ui": {"latent": latent["samples"].tolist(), "times": TIMES.copy()}}
