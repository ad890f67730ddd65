"""The layer cache: chosen layers run every few steps, and are reused or forecast in between."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.nn import Module

from cache_dit import checks, hooks, trees
from cache_dit.caching.runtime.run import Branch, Cache, Run
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.storage import LastValue, LinearForecaster, OutputForecaster
from cache_dit.hooks import Call
from cache_dit.models import blocks


@dataclass(frozen=True)
class LayerCacheConfig:
    """`layers` is a path (see `find_submodules`), a class, or a list of either. They run every `interval` steps.

    In between, their last output is reused, or with `forecast` the line through their last two is extended, which
    stores twice as much. The first `warmup_steps` steps are all computed.
    """

    layers: str | type | Sequence[str | type]
    interval: int = 2
    forecast: bool = True
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        checks.number("interval", self.interval, 1, whole=True)
        checks.number("warmup_steps", self.warmup_steps, 0, whole=True)
        checks.one_of("forecast", self.forecast, (True, False))
        if isinstance(self.layers, list):
            object.__setattr__(self, "layers", tuple(self.layers))
        if not all(isinstance(choice, str | type) for choice in _choices(self)):
            raise TypeError(f"layers must be a path, a class or a list of them; got {self.layers!r}")
        if not _choices(self):
            raise ValueError(f"layers={self.layers!r} chooses nothing")


def _choices(config: LayerCacheConfig) -> tuple[Any, ...]:
    return config.layers if isinstance(config.layers, tuple) else (config.layers,)


@dataclass(frozen=True)
class LayerCache:
    config: LayerCacheConfig
    offload: bool = False

    def layers(self, model: Module) -> list[Module]:
        model, found = trees.unwrapped(model), []
        for choice in _choices(self.config):
            if isinstance(choice, str):
                matches = blocks.blocks_at(model, choice)
            else:
                matches = [part for part in model.modules() if isinstance(part, choice)]
            if not matches or model in matches:
                raise ValueError(f"layers={choice!r} matches no layer inside {type(model).__name__}")
            found += matches
        nested = {part for layer in found for child in layer.children() for part in child.modules()}
        return [layer for layer in dict.fromkeys(found) if layer not in nested]

    def check(self, models: dict[str, Module]) -> None:
        for model in models.values():
            self.layers(model)

    def start(self, run: Run) -> Cache:
        return _Layers(run, self)


class _Layers(Cache):
    stores_activations = True

    def __init__(self, run: Run, policy: LayerCache) -> None:
        super().__init__(run)
        self.policy = policy
        self.fractions: dict[str, dict[Module, float]] = {}  # of the model's weights, which stand in for its work

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        if branch.model not in self.fractions:
            total = _size(call.target)
            self.fractions[branch.model] = {layer: _size(layer) / total for layer in self.policy.layers(call.target)}
        fractions, config, step = self.fractions[branch.model], self.policy.config, self.run.step
        due = step < config.warmup_steps or step % config.interval == 0
        forecaster = LinearForecaster if config.forecast else LastValue
        following = dict(itertools.pairwise(branch.memory.values()))  # they are in the order of their calls
        calls: Counter[Module] = Counter()
        skipped: set[Module] = set()

        def handle(inner: Call) -> object:
            if not calls and hooks.graph_is_bypassed():
                self.run.warn_once(
                    "graph_bypassed", "Compiled graphs around cached layers are set aside. Use speedup= to keep them."
                )
            calls[inner.target] += 1
            key = inner.target, calls[inner.target]
            if due or key not in branch.memory:
                output = inner()
                if trees.tensors(output):
                    stored = branch.memory.setdefault(key, OutputForecaster(forecaster, self.policy.offload))
                    stored.record(step, output)
                return output
            skipped.add(inner.target)
            hooks.run_offload_hooks(hooks.offloaded_parts(inner.target))
            stored = branch.memory[key]
            output = stored.forecast(step)
            for store in following[stored].stores if stored in following else ():
                store.prefetch()
            return output

        output = hooks.call_with_submodule_hooks(call, dict.fromkeys(fractions, handle), compile_parts=False)
        if not calls:
            self.run.warn_once(
                "no_effect", f"Nothing is skipped: no call reaches layers={config.layers!r}. Choose others."
            )
        return output, 1 - sum(fractions[layer] for layer in skipped)

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        return [replace(stats, cache_options={"name": model, "cache_config": self.policy.config})]


def _size(module: Module) -> int:
    return max(1, sum(parameter.numel() for parameter in module.parameters()))
