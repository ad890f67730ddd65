"""What stands in front of a parallel pipeline and its models: it sees that the ranks are making the same picture."""

import re
from typing import Any

import torch
from torch.nn import Module

from cache_dit import gates, pipelines, ranks, trees
from cache_dit.gates import Call, Handler, Layer
from cache_dit.parallel import inspection
from cache_dit.parallel.config import ParallelismBackend, ParallelismConfig
from cache_dit.parallel.mesh import Mesh
from cache_dit.parallel.watch import Unshardable

_OWN_BUSINESS = ("output_type", "return_dict", "callback")  # say, only the first rank decodes and shows progress


class ParallelModel:
    """A model's handler. It does not hold the model."""

    def __init__(self, model: Module, config: ParallelismConfig, mesh: Mesh, device_mesh: Any) -> None:
        self.config, self.mesh = config, mesh
        self.backend: Handler
        try:  # imported on first use: one needs a recent diffusers, and the other registers an operator with torch
            if config.backend is ParallelismBackend.NATIVE:
                from cache_dit.parallel.native import NativeBackend

                self.backend = NativeBackend(model, config, mesh, device_mesh)
            else:
                from cache_dit.parallel.blockwise import ShardedBlocks

                self.backend = ShardedBlocks(model, config, mesh)
        except Unshardable as reason:
            raise _refusal(model, reason) from None
        self._uncompiled = torch.compiler.disable(ParallelModel._run)

    def __call__(self, call: Call) -> Any:
        return self._uncompiled(self, call)

    def _run(self, call: Call) -> Any:
        model, tensors = trees.unwrapped(call.target), trees.tensors(call.arguments).values()
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise ValueError("context parallelism carries no gradients, but an input needs one; use torch.no_grad()")
        with torch.no_grad():
            self.mesh.agree(f"{type(model).__name__}({_described(call.arguments)}){_cache_of(model)}", tensors)
            try:
                with (
                    ranks.sharded_over(self.mesh.group),
                    inspection.attention_backend(model, self.config.attention_backend),
                ):
                    return self.backend(call)
            except Unshardable as reason:
                raise _refusal(model, reason) from None


class ParallelPipeline:
    def __init__(self, config: ParallelismConfig, mesh: Mesh, device_mesh: Any) -> None:
        self.config, self.mesh, self.device_mesh = config, mesh, device_mesh

    def __call__(self, call: Call) -> Any:
        pipe = call.target
        arguments = trees.by_name(type(pipe).__call__, call.args, call.kwargs)
        shared = {name: value for name, value in arguments.items() if not str(name).startswith(_OWN_BUSINESS)}
        self.mesh.agree(f"{type(pipe).__name__}({_described(shared)}){_cache_of(pipe)}")
        self.mesh.share_randomness()
        for model in map(trees.unwrapped, pipelines.denoisers(pipe).values()):
            if not gates.attached(model, Layer.PARALLEL):  # it has been put in since
                gates.attach(model, Layer.PARALLEL, ParallelModel(model, self.config, self.mesh, self.device_mesh))
        return call()


def _refusal(model: Module, reason: Unshardable) -> ValueError:
    return ValueError(f"{type(model).__name__} cannot be sharded: it {reason}")


def _described(arguments: dict[Any, Any]) -> str:
    """Shapes and settings, in words that do not depend on the rank."""
    parts = []
    for path, leaf in trees.leaves(arguments):
        name = ".".join(map(str, path))
        if isinstance(leaf, torch.Tensor):
            parts.append(f"{name}={leaf.dtype}{list(leaf.shape)}")
        elif isinstance(leaf, int | float | str):
            parts.append(f"{name}={leaf!r}")
    return ", ".join(sorted(parts))


def _cache_of(target: Any) -> str:
    """Ranks with different caches would skip different exchanges."""
    session = (pipelines.attached if pipelines.is_pipeline(target) else gates.attached)(target, Layer.STEPS)
    policy = getattr(session, "policy", None)
    return re.sub(r" at 0x\w+", "", f" under {policy!r}") if policy else ""
