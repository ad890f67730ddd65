"""Quantise a model's linear layers with torchao, one at a time."""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn
from torch.nn import Module

from cache_dit import checks, hooks, trees
from cache_dit.logger import show
from cache_dit.models import conventions, internals, pipelines, weights
from cache_dit.optimize import compilation, outliers, quant_types
from cache_dit.optimize.config import QuantizeConfig, by_component, describe
from cache_dit.optimize.quant_types import TYPES, name_of
from cache_dit.optimize.state import set_check, state_of
from cache_dit.optimize.trial import first_line

_RECORD = "_cache_dit_quantize_config"  # on the model, since a copy of it is quantised too


class Quantization:
    """The layers of one model that are to be quantised. Making it refuses what must be refused, and changes nothing."""

    def __init__(self, model: Module, config: QuantizeConfig) -> None:
        self.model, self.config = model, config
        _check_model(model)
        chosen = {name: (layer, _type_for(name, layer.weight, config)) for name, layer in _layers(model, config)}
        self.layers = {name: (layer, kind) for name, (layer, kind) in chosen.items() if kind}
        if chosen:  # also where every layer has fallen back to another type
            weight = next(iter(chosen.values()))[0].weight
            quant_types.check_runs(config.quant_type, _device_for(weight), weight.dtype)
        if not self.layers:
            raise ValueError(f"quantize_config={describe(config)} fits no linear layer of {type(model).__name__}")
        uses = {(name_of(kind), _device_for(x.weight), x.weight.dtype): kind for x, kind in self.layers.values()}
        for (_, device, dtype), kind in uses.items():
            quant_types.check_runs(kind, device, dtype)
        self.uses = list(uses)

    def run(self, until: ExitStack | None = None) -> None:
        """Small layers come first: what they free makes room for the temporary copies of the large ones.

        With a stack, the original weights wait in host memory until it closes.
        """
        if until:
            until.callback(set_check, self.model, "outliers", None)
            until.callback(vars(self.model).pop, _RECORD, None)
        left: dict[str, str] = {}
        for name, (layer, kind) in sorted(self.layers.items(), key=lambda item: item[1][0].weight.numel()):
            if until:
                until.callback(_put_back, layer, original := layer.weight)
            if reason := _quantize_layer(layer, kind):
                left[name] = reason
            elif until:
                original.data = original.data.cpu()
        done = {name: kind for name, (_, kind) in self.layers.items() if name not in left}
        vars(self.model)[_RECORD] = describe(self.config)
        if watched := [name for name, kind in done.items() if quant_types.quantizes_inputs(kind)]:
            set_check(self.model, "outliers", functools.partial(outliers.check_inputs, watched))
        owner = type(self.model).__name__
        if left:
            name, reason = next(iter(left.items()))
            text = f"{len(left)} of {len(self.layers)} layers of {owner} stay unquantised, such as {name}: {reason}."
            state_of(self.model).notes.warn_once("layers_not_quantized", text)
        if self.config.verbose:
            show(f"Quantised layers of {owner}: {dict(Counter(map(name_of, done.values())))}")

    def warn_if_slow(self, compiled: bool) -> None:
        notes = state_of(self.model).notes
        for name, device, _ in self.uses:
            if name.lower().startswith(("int8_per", "int8dynamic")) and device.type == "cpu" and not _has_vnni():
                text = f"{name} is many times slower than no quantisation on this CPU, which lacks AVX-512 VNNI."
                notes.warn_once("slow_quantization", text)
        slow = sorted({name for name, *_ in self.uses if name not in TYPES or TYPES[name].needs_compile})
        if slow and not compiled:
            text = f"Without compile=True, quantising as {', '.join(slow)} saves memory but makes the model slower."
            notes.warn_once("slow_quantization", text)


def jobs(target: object, config: QuantizeConfig) -> list[Quantization]:
    """One for each model that `config` names, unless it has been quantised in this very way."""
    quant_types.torchao()
    models, configs = pipelines.denoisers(target), by_component(config)
    if configs:
        models = pipelines.components(target) if pipelines.is_pipeline(target) else models
        checks.known("component in components_to_quantize", configs, models, ValueError)
    wanted = {trees.unwrapped(models[name]): own for name, own in (configs or dict.fromkeys(models, config)).items()}
    return [Quantization(model, own) for model, own in wanted.items() if record_of(model) != describe(own)]


def record_of(model: Module) -> dict[str, object] | None:
    return vars(model).get(_RECORD)


def _check_model(model: Module) -> None:
    reason = None
    if hooks.attached(model, hooks.HookOrder.WEIGHTS):
        reason = "shard_weights has sharded it. Call disable_parallelism, quantise, and then enable it again"
    elif record := record_of(model):
        reason = f"it is already quantised, as {record}. Load it again first"
    elif getattr(model, "hf_quantizer", None) or not all(map(weights.is_plain, model.parameters())):
        reason = "its weights are already quantised or sharded. Load it again without that"
    elif any(weight.is_meta for weight in model.parameters()):
        reason = "sequential offload or a device_map has left its weights on the meta device. Quantise first"
    elif weights.offloads_to_disk(model) or any(group.stream is not None for group in weights.offload_groups(model)):
        reason = "group offload with a stream or a disk keeps its own copy of each weight. Quantise first"
    elif any("layerwise_casting" in internals.diffusers_hooks(part) for part in internals.hooked_parts(model)):
        reason = "layerwise casting already stores its weights in fewer bits. Use one or the other"
    if reason:
        raise ValueError(f"quantize_config cannot quantise this {type(model).__name__}: {reason}")


def _layers(model: Module, config: QuantizeConfig) -> Iterator[tuple[str, nn.Linear]]:
    """A LoRA's own layers, tied weights and the output layer are never among them."""
    classes = {type(part).__name__ for part in model.modules()}
    checks.known("class in repeated_blocks", config.repeated_blocks or (), classes, ValueError)
    blocks = [part for part in model.modules() if type(part).__name__ in (config.repeated_blocks or ())]
    with suppress(ValueError):  # a model with no blocks is quantised as a whole
        blocks = blocks or compilation.repeated_blocks(model)
    inside = {part for block in blocks for part in trees.submodules(block)}
    owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or ".lora_" in name or owners[id(layer.weight)] != 1:
            continue
        is_output = conventions.matches("output_head", name.partition(".")[0]) or name == "lm_head"
        if layer not in inside and (is_output or (blocks and config.regional_quantize)):
            continue
        if not _is_excluded(name, config.exclude_layers or []) and (
            not config.filter_fn or config.filter_fn(layer, name)
        ):
            yield name, layer


def _is_excluded(name: str, words: list[str]) -> bool:
    """The word "mod" stands for modulation, which a path through `model` or `_orig_mod` is not."""
    return any(word in (re.sub("model|module|_orig_mod", "", name) if word == "mod" else name) for word in words)


def _type_for(name: str, weight: Tensor, config: QuantizeConfig) -> object:
    kind = next((kind for part, kind in (config.precision_plan or {}).items() if part in name), config.quant_type)
    fallback = ["float8_per_tensor"] if kind == "float8_per_block" and config.per_tensor_fallback else []
    return next((each for each in (kind, *fallback) if quant_types.suits(each, weight)), None)


def _device_for(weight: Tensor) -> torch.device:
    """A model in host memory is on its way to the GPU, or offloaded from it, if there is one."""
    return torch.device("cuda") if weight.is_cpu and torch.cuda.is_available() else weight.device


def _quantize_layer(layer: nn.Linear, kind: object) -> str | None:
    """Returns why the layer was left as it is, if so."""
    original = layer.weight
    with torch.inference_mode(False), torch.no_grad():
        try:
            weight = original.detach().to(_device_for(original))
            new = quant_types.quantized(weight, kind)
            if new is weight:
                return "torchao does not take its shape"
            if (error := outliers.weight_error(new, weight)) > outliers.TOLERANCE:
                return f"outliers or a row of zeros in its weight would give a typical error of {error:.0%}"
        except (AssertionError, RuntimeError) as failure:
            return first_line(failure)
        layer.weight = nn.Parameter(new.to(original.device), requires_grad=False)
    return None


def _put_back(layer: nn.Linear, original: Tensor) -> None:
    table = internals.weight_table(layer)
    with torch.inference_mode(original.is_inference()):
        original.data = original.data.to(table["weight"].device)
    table["weight"] = original


def _has_vnni() -> bool:
    """Without it, torch multiplies int8 matrices in a plain loop. Older releases do not tell, so are not warned of."""
    return not hasattr(torch.cpu, "get_capabilities") or bool(torch.cpu.get_capabilities().get("avx512_vnni"))
