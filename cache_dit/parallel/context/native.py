"""diffusers' own context parallelism: its mesh, its split and gather hooks, and the exchange in its attention.

diffusers cannot take them off again, and CPU offload drops them, so they are installed for one call at a time.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import diffusers
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import Module

from cache_dit import compat, trees
from cache_dit.hooks import Call, HookOrder, scoped
from cache_dit.models import attention, blocks, conventions, internals, registry
from cache_dit.models.tolerance import allclose
from cache_dit.parallel.comm.errors import Unshardable
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.config import ParallelismConfig

if TYPE_CHECKING:
    from diffusers import ParallelConfig
    from diffusers.hooks import ModelHook

# Plans that diffusers lacks: the arguments to split along dim 1, or None to gather there. They shard the main blocks.
_PLANS: dict[str, dict[str, tuple[str, ...] | None]] = {
    "ZImageTransformer2DModel": {"layers.0": ("x",), "layers.*": ("freqs_cis",), "all_final_layer": None},
}
_OURS = "leave backend at 'auto'"


class NativeBackend:
    def __init__(
        self, model: Module, config: ParallelismConfig, group: RankGroup, device_mesh: DeviceMesh | None
    ) -> None:
        if not compat._is_diffusers_parallelism_available():
            raise ValueError(f"backend='native' needs diffusers 0.36 or later, not {diffusers.__version__}; {_OURS}")
        plan = config.cp_plan or registry.lookup(model).cp_plan or internals.cp_plan(model)
        self.main_blocks_only = not plan
        self.plan = plan or _our_plan(model)
        if not attention.processors(model, internals.PARALLEL_CONFIG):
            raise Unshardable(f"has attention that diffusers cannot shard; {_OURS}")
        self.group, self.checked = group, set[int]()
        self.native = _set_up(model, config, group, device_mesh)
        self.hooks(model)  # refuses a wrong path

    def __call__(self, call: Call) -> object:
        tensors = trees.tensors(call.arguments)
        masks = [x.flatten().tolist() for path, x in tensors.items() if conventions.matches("mask", path[0])]
        shapes = [(path, x.shape, x.dtype) for path, x in tensors.items()]
        key = hash(str((shapes, masks, attention.backend_of(call.target))))
        if key not in self.checked:
            self.check(call)
            self.checked.add(key)
        return self.run(call)

    def check(self, call: Call) -> None:
        """A wrong plan, or a mask that no longer lines up, gives a wrong picture and no error."""
        with scoped(HookOrder.BLOCKS, {call.target: None}):
            expected = trees.tensors(call())
            try:
                got = trees.tensors(self.run(call))
            except (AssertionError, RuntimeError, ValueError) as error:  # mostly a size that does not divide
                raise Unshardable(f"fails under diffusers' context parallelism ({error}); {_OURS}") from error
        if self.group.any(not all(allclose(got[path], x) for path, x in expected.items())):
            raise Unshardable(f"gives another result under diffusers' context parallelism, for these inputs; {_OURS}")

    def run(self, call: Call) -> object:
        model = trees.unwrapped(call.target)
        handlers = {module: functools.partial(_with_hooks, hooks) for module, hooks in self.hooks(model).items()}
        root = handlers.pop(model, Call.__call__)
        parts = blocks.find_blocks(model) if self.main_blocks_only else [model]
        owners = [model, *(found for part in parts for found in attention.processors(part, internals.PARALLEL_CONFIG))]
        with (
            scoped(HookOrder.PARALLEL, handlers),
            attention.set_on(owners, internals.PARALLEL_CONFIG, self.native),
            internals.cpu_as_accelerator(),
        ):
            return root(call)

    def hooks(self, model: Module) -> "dict[Module, list[ModelHook]]":
        from diffusers.hooks import context_parallel as native

        found, config = defaultdict(list), self.native.context_parallel_config
        for path, entry in self.plan.items():
            for module in internals.cp_plan_modules(model, path):
                if isinstance(entry, Mapping):
                    hook = native.ContextParallelSplitHook(entry, config)
                else:
                    hook = native.ContextParallelGatherHook(
                        entry if isinstance(entry, list | tuple) else [entry], config
                    )
                hook.initialize_hook(module)
                found[module].append(hook)
        return found


def _with_hooks(hooks: "list[ModelHook]", call: Call) -> object:
    args, kwargs = call.args, dict(call.kwargs)
    for hook in hooks:
        args, kwargs = hook.pre_forward(call.target, *args, **kwargs)
    if isinstance(mask := call.arguments.get("attn_mask"), torch.Tensor) and mask.dtype == torch.bool and mask.all():
        args = tuple(None if x is mask else x for x in args)  # 0.36 makes a mask that hides nothing, then refuses it
    output = call.proceed(*args, **kwargs)
    for hook in hooks:  # a split hook refuses diffusers' output classes, even if it has nothing to do
        if not isinstance(hook.metadata, Mapping) or any(isinstance(key, int) for key in hook.metadata):
            output = hook.post_forward(call.target, output)
    return output


def _our_plan(model: Module) -> dict[str, object]:
    row = next((_PLANS[cls.__name__] for cls in type(model).__mro__ if cls.__name__ in _PLANS), None)
    if row is None:
        raise Unshardable(f"has no plan for backend='native'; pass cp_plan, or {_OURS}")
    return {path: internals.cp_plan_entry(names) for path, names in row.items()}


def _set_up(
    model: Module, config: ParallelismConfig, group: RankGroup, device_mesh: DeviceMesh | None
) -> "ParallelConfig":
    """Let diffusers check the model and build its mesh, under an empty plan. Returns its `ParallelConfig`."""
    options: dict[str, object] = {"ulysses_anything": True} if config.ulysses_anything else {}
    if device_mesh is not None and {"ring", "ulysses"} <= set(device_mesh.mesh_dim_names or ()):
        options["mesh"] = device_mesh
    elif group.size != torch.distributed.get_world_size():
        raise ValueError(f"on some of the ranks, backend='native' needs a mesh with 'ring' and 'ulysses' axes; {_OURS}")
    for name in options.keys() - vars(diffusers.ContextParallelConfig)["__dataclass_fields__"].keys():
        raise ValueError(f"backend='native' takes no {name} in diffusers {diffusers.__version__}; {_OURS}")
    settings = diffusers.ContextParallelConfig(
        config.ring_size, config.ulysses_size, config.ring_convert_to_fp32, **options
    )
    owners = [model, *attention.processors(model, internals.PARALLEL_CONFIG)]
    with attention.set_on(owners, internals.PARALLEL_CONFIG, None), internals.cpu_as_accelerator():
        model.enable_parallelism(config=settings, cp_plan={})  # type: ignore[operator]
        return getattr(model, internals.PARALLEL_CONFIG)
