"""A real ComfyUI on loopback, with this repository in its `custom_nodes`, and workflows for the reference models.

`COMFYUI_PATH` is a checkout, which is left as it is. `COMFYUI_PYTHON` is the interpreter that has its requirements,
diffusers and accelerate, if that is not this one.
"""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from benchmarks.models import reference

ROOT = Path(__file__).parents[2]
PATIENCE = 600  # seconds, for the server to start or a workflow to end


class Node:
    """One output of a node, with all that leads to it. `node[1]` is the second."""

    def __init__(self, kind, /, **inputs):
        self.kind, self.inputs, self.origin, self.output = kind, inputs, self, 0

    def __getitem__(self, output):
        other = Node(self.kind, **self.inputs)
        other.origin, other.output = self.origin, output
        return other

    def added_to(self, graph):
        """Write it into a graph in the API's format, and return the link to it."""
        inputs = {name: v.added_to(graph) if isinstance(v, Node) else v for name, v in self.inputs.items()}
        graph[key := str(id(self.origin))] = {"class_type": self.kind, "inputs": inputs}
        return [key, self.output]


class Result(NamedTuple):
    latent: torch.Tensor
    calls: int  # of the network
    log: str  # what the server printed meanwhile

    def psnr(self, other):
        return reference.psnr(self.latent / 4, other.latent / 4)


class Server:
    def __init__(self, port, folder, process):
        self.port, self.folder, self.process = port, folder, process

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def request(self, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            raise ValueError(text.decode())
        return json.loads(text or "null")

    def wait_for(self, answer):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(ConnectionRefusedError):
                if found := answer():
                    return found
            time.sleep(0.1)
        raise RuntimeError(f"ComfyUI does not answer:\n{self.log[-4000:]}")

    def queue(self, latent):
        Node("ReferenceResult", latent=latent).added_to(graph := {})
        return self.request("/prompt", {"prompt": graph})["prompt_id"]

    def history(self, ticket):
        return self.wait_for(lambda: self.request(f"/history/{ticket}").get(ticket))

    def run(self, latent):
        start = len(self.log)
        history = self.history(self.queue(latent))
        if history["status"]["status_str"] != "success":
            raise RuntimeError(self.log[start:])
        (output,) = history["outputs"].values()
        return Result(torch.tensor(output["latent"]), len(output["times"]), self.log[start:])


@contextmanager
def serve():
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as free:
        folder, port = Path(name), free.getsockname()[1]
        free.close()
        (nodes := folder / "custom_nodes").mkdir()
        (nodes / "cache_dit").symlink_to(ROOT)
        (nodes / "reference.py").symlink_to(Path(__file__).with_name("comfyui_nodes.py"))
        _write_loras(folder / "models" / "loras")
        main = Path(os.environ["COMFYUI_PATH"]).expanduser().absolute() / "main.py"
        command = [
            os.environ.get("COMFYUI_PYTHON", sys.executable), "-u", main, "--cpu", "--listen", "127.0.0.1",
            "--port", str(port), "--base-directory", folder, "--database-url", "sqlite:///:memory:",
            "--disable-api-nodes", "--cache-none", "--preview-method", "latent2rgb",
        ]  # fmt: skip
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            server = Server(port, folder, process)
            server.wait_for(lambda: server.request("/system_stats"))
            yield server
        finally:
            process.kill()
            process.wait()


def _write_loras(folder):
    """A random LoRA on each model's value projections, under the model's name."""
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(0)
    for name in reference.STEPS:
        source = reference.FLUX if name == "flux" else reference.HERE / name
        lora = {}
        for key, weight in load_file(source / "transformer" / "diffusion_pytorch_model.safetensors").items():
            if key.endswith("to_v.weight"):
                stem = "diffusion_model.net." + key.removesuffix(".weight")
                lora[f"{stem}.lora_up.weight"] = 0.1 * torch.randn(len(weight), 2, generator=generator)
                lora[f"{stem}.lora_down.weight"] = 0.1 * torch.randn(2, weight.shape[1], generator=generator)
        save_file(lora, folder / f"{name}.safetensors")


class Workflow:
    """A KSampler and its inputs, which the methods named in `VARIANTS` change as a user would."""

    VARIANTS = ("plain", "img2img", "mask", "lora", "two_samplers", "prompt_switch", "controlnet", "hook", "cfg_range")

    def __init__(self, name, variant="plain", batch=2, seed=0, **options):
        self.name, self.batch, self.seed, self.stages = name, batch, seed, 1
        self.model = Node("ReferenceLoader", name=name, batch=batch)
        self.inputs = {
            "positive": self._prompt(seed), "negative": self._prompt(-1), "latent_image": self.model[1],
            "cfg": 1.0 if name == "flux" else 3.0, "sampler_name": "euler", "scheduler": "simple",
        }  # fmt: skip
        self.denoise, self.setup_calls = 1.0, 0
        getattr(self, variant)()
        self.inputs |= options

    def sampled(self, steps=28, speedup=None):
        """The latent, through the node if `speedup` is given."""
        model = self.model if speedup is None else Node("CacheDiTSpeedup", model=self.model, speedup=speedup)
        inputs = self.inputs | {"model": model, "steps": steps}
        if self.stages == 1:
            return Node("KSampler", **inputs, seed=self.seed, denoise=self.denoise)
        for start, end, first in ((0, steps // 2, "enable"), (steps // 2, steps, "disable")):
            stage = {"start_at_step": start, "end_at_step": end, "add_noise": first, "noise_seed": self.seed}
            inputs["latent_image"] = Node("KSamplerAdvanced", **inputs, **stage, return_with_leftover_noise=first)
        return inputs["latent_image"]

    def _prompt(self, seed):
        return Node("ReferencePrompt", seed=seed, batch=self.batch)

    def _start_from_a_picture(self):
        self.setup_calls = 6
        inputs = self.inputs | {"positive": self._prompt(self.seed + 1), "steps": self.setup_calls}
        self.picture = Node("KSampler", **inputs, model=self.model, seed=self.seed + 1, denoise=1.0)
        self.inputs["latent_image"] = self.picture

    def plain(self):
        pass

    def img2img(self):
        self._start_from_a_picture()
        self.denoise = 0.6

    def mask(self):
        """The left half is painted anew."""
        self._start_from_a_picture()
        whole, half = (Node("SolidMask", value=value, width=width, height=80) for value, width in ((0, 80), (1, 40)))
        mask = Node("MaskComposite", destination=whole, source=half, x=0, y=0, operation="add")
        self.inputs["latent_image"] = Node("SetLatentNoiseMask", samples=self.picture, mask=mask)

    def lora(self):
        self.model = Node("LoraLoaderModelOnly", model=self.model, lora_name=self._lora_file, strength_model=1.0)

    def two_samplers(self):
        self.stages = 2

    def prompt_switch(self):
        first = Node("ConditioningSetTimestepRange", conditioning=self.inputs["positive"], start=0, end=0.5)
        second = Node("ConditioningSetTimestepRange", conditioning=self._prompt(self.seed + 1), start=0.5, end=1)
        self.inputs["positive"] = Node("ConditioningCombine", conditioning_1=first, conditioning_2=second)

    def controlnet(self):
        """One that ends early, and after it in the chain one that never does."""
        image = Node("EmptyImage", width=16, height=16, batch_size=1, color=0)
        for strength, end in ((0.5, 0.6), (0.1, 1.0)):
            applied = Node(
                "ControlNetApplyAdvanced", positive=self.inputs["positive"], negative=self.inputs["negative"],
                control_net=Node("ReferenceControl"), image=image, strength=strength, start_percent=0, end_percent=end,
            )  # fmt: skip
            self.inputs |= {"positive": applied, "negative": applied[1]}

    def hook(self):
        """A LoRA that a keyframe turns off."""
        keyframes = Node("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
        keyframes = Node("CreateHookKeyframe", strength_mult=0.0, start_percent=0.6, prev_hook_kf=keyframes)
        hooks = Node("CreateHookLoraModelOnly", lora_name=self._lora_file, strength_model=2.0)
        hooks = Node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
        prompts = {"positive_NEW": self.inputs["positive"], "negative_NEW": self.inputs["negative"]}
        hooked = Node("PairConditioningSetProperties", **prompts, strength=1.0, set_cond_area="default", hooks=hooks)
        self.inputs |= {"positive": hooked, "negative": hooked[1]}

    def cfg_range(self):
        """A model patch that acts in a range of its own."""
        self.model = Node("CFGOverride", model=self.model, cfg=self.inputs["cfg"] - 1, start_percent=0.4, end_percent=1)

    @property
    def _lora_file(self):
        return f"{self.name}.safetensors"
