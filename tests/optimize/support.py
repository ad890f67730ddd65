"""What the tests of compilation, quantisation and attention share."""

import accelerate
import torch

from benchmarks.models import reference
from cache_dit.models import internals
from tests.support.cases import load

CPU = torch.device("cpu")
LAYOUTS = {
    "ulysses": {"ulysses_size": 2},
    "ring": {"ring_size": 2},
    "cfg": {"cfg_size": 2},
    "shard_weights": {"ulysses_size": 2, "shard_weights": True},
}
OLD_TORCH = "compiled_one_by_one"  # the note of all that is compiled before torch 2.8
BACKENDS_BREAK_GRAPHS = torch.__version__ < "2.7"  # it cannot trace diffusers' look-up of a chosen attention backend
OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipe: [accelerate.cpu_offload(model, CPU) for model in (pipe.transformer, pipe.vae)],
    "group": lambda pipe: pipe.transformer.enable_group_offload(CPU, num_blocks_per_group=1),
}


class Graphs:
    """A backend for torch.compile that counts its graphs and their runs."""

    def __init__(self):
        torch.compiler.reset()
        self.made = self.runs = 0
        self.options = {"backend": self}

    def __call__(self, graph, inputs):
        self.made += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def graphs_for(twins):
    """How many graphs so many blocks of one kind need."""
    return 1 if internals.TWINS_SHARE_GRAPHS else twins


def short(name="flux"):
    """A trained pipeline with two blocks of each kind."""
    pipe = load(name)
    for stack in pipe.transformer.children():
        if isinstance(stack, torch.nn.ModuleList):
            del stack[2:]
    return pipe


def picture(pipe, steps=2, side=32, **call):
    if type(pipe).__name__ != "FluxPipeline":
        return reference.generate(pipe, 0, steps)
    tokens, pooled, *_ = (x.to(pipe.transformer.dtype) for x in reference.embeddings(0, 1, "cpu"))
    call |= {"height": side, "width": side, "output_type": "pt", "generator": torch.Generator().manual_seed(0)}
    return pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, num_inference_steps=steps, **call).images


def load_lora(pipe, name="style", seed=0, **options):
    generator = torch.Generator().manual_seed(seed)
    weights = {
        f"transformer.{path}.lora_{part}.weight": 0.1 * torch.randn(shape, generator=generator)
        for path, _ in pipe.transformer.named_modules()
        if path.endswith("to_v")
        for part, shape in (("A", (2, 64)), ("B", (64, 2)))
    }
    pipe.load_lora_weights(weights, adapter_name=name, **options)
    return pipe


def codes(caplog):
    return [record.reason for record in caplog.records if getattr(record, "reason", OLD_TORCH) != OLD_TORCH]


def close(a, b, tolerance=1e-4):
    return bool((a - b).abs().max() < tolerance)
