"""The default policy: skip whole steps on a schedule made before the loop, and forecast them."""

from dataclasses import dataclass, field, replace
from numbers import Real

import torch
from torch.nn import Module

from cache_dit import ranks, trees
from cache_dit.caching.forecast import LinearForecaster
from cache_dit.caching.plans.plan import subject_of
from cache_dit.caching.runtime.fingerprint import is_sharded_by_caller
from cache_dit.caching.runtime.model_run import ModelRun
from cache_dit.caching.runtime.pipeline_run import PipelineRun
from cache_dit.caching.runtime.run import PATIENCE, Branch, Cache, Run
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.bare import BareForecaster, BareSchedule
from cache_dit.caching.steps.dial import Source
from cache_dit.caching.steps.forecaster import Forecaster, sample_size
from cache_dit.caching.storage import LastValue, OutputForecaster, TensorStore
from cache_dit.hooks import Call
from cache_dit.models import conventions
from cache_dit.models.protocols import Pipeline, Scheduler


@dataclass(frozen=True)
class StepCache:
    source: Source

    def check(self, models: dict[str, Module]) -> None:
        """Accept every model, because a skipped step never enters it."""

    def start(self, run: Run) -> Cache:
        return _BareSteps(run, self.source) if isinstance(run, ModelRun) else _Steps(run, self.source)


@dataclass
class _Decision:
    """What happens in one step. It is made at the step's first call; a call with no history runs all the same."""

    skip: bool = False
    guidance_changed: bool = False  # the step combines other calls than the one before, or combines them otherwise
    branches: list[Branch] = field(default_factory=list)  # those calls, and their scales, once the scheduler steps
    scales: list[object] = field(default_factory=list)


class _Steps(Cache):
    """On a skipped step each branch gets a forecast of its own, and the scheduler a better one of the guided output."""

    def __init__(self, run: Run, source: Source) -> None:
        super().__init__(run)
        self.source = source
        self.errors: dict[int, float] = {}
        self.sharded_by_caller = False
        self.restart()

    def restart(self) -> None:
        self.computed: frozenset[int] | None = None
        self.forecasters: dict[Scheduler, Forecaster] = {}
        self.previous, self.decision = _Decision(), _Decision()

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        self._decide(call, branch)
        if self.decision.skip and branch.memory:
            return branch.memory["output"].forecast(self.run.step), 0.0
        output = call()
        history = branch.memory.setdefault("output", OutputForecaster(LinearForecaster))
        history.record(self.run.step, output, _kv_cache_tensors(call))
        if not trees.tensors(output):
            self.run.fall_back(f"the {branch.model} returns a {type(output).__name__}, in which we find no tensor")
        return output, 1.0

    def call_controlnet(self, call: Call, branch: Branch) -> object:
        """Pipelines may work on a ControlNet's output, but only a call that is computed out of turn depends on it."""
        self._decide(call, branch)
        if self.decision.skip and branch.memory:
            return branch.memory["output"].forecast(self.run.step)
        output = call()
        history = branch.memory.setdefault("output", OutputForecaster(lambda: LastValue(TensorStore())))
        history.record(self.run.step, output)
        return output

    def _decide(self, call: Call, branch: Branch) -> None:
        run = self.run
        if not run.step:
            self.sharded_by_caller = is_sharded_by_caller(call)
        if len(run.calls) == 1:
            self.previous, self.decision = self.decision, _Decision(not self._computes(call, branch))
        if run.step and not branch.memory:
            self.decision.guidance_changed = True

    def _computes(self, call: Call, branch: Branch) -> bool:
        """Whether the model runs in the step that begins with this call."""
        return self.computed is None or self.run.step in self.computed or not branch.memory

    def step(self, scheduler: Scheduler, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        run = self.run
        assert isinstance(run, PipelineRun)
        if any(stepped is scheduler for stepped in run.stepped):
            run.fall_back("the pipeline steps its scheduler more than once for each call of the model")
        if not run.stepped:
            self._compare_guidance(run)
        if scheduler not in self.forecasters and not run.step:
            self._add_forecaster(run, scheduler, self._size(sample))
        forecaster = self.forecasters.get(scheduler)
        if forecaster is None or run.exact:
            return output
        if self.decision.skip:  # with no history of this guidance, the branches' own forecasts have to do
            return forecaster.forecast(run.step, sample) if forecaster.has_history else output
        output = forecaster.observe(run.step, output, sample)
        if scheduler is run.scheduler:
            if run.step in forecaster.errors:
                self.errors[run.total_steps] = forecaster.errors[run.step]
            if run.step == max(forecaster.computed) and (advice := forecaster.advice()):
                run.warn_once(advice)
        return output

    def _compare_guidance(self, run: PipelineRun) -> None:
        """The guided output's history holds only while the same calls are combined in the same way."""
        now, before = self.decision, self.previous
        now.branches, now.scales = run.calls, _guidance_scales(run.pipe, run.step)
        if run.step and (now.branches, now.scales) != (before.branches, before.scales):
            now.guidance_changed = True
        if not now.guidance_changed:
            return
        for forecaster in self.forecasters.values():
            forecaster.forget()
        if run.step == 1 and now.branches != before.branches:  # too early to know that positions kept their meaning
            run.clear_history()
        if now.skip and not before.guidance_changed and self.computed:
            self.computed |= {run.step + 1}

    def _size(self, latents: torch.Tensor) -> int:
        """The size that the schedule follows. Ranks must agree on it, also where their shards are uneven."""
        size = sample_size(latents)
        return ranks.largest_on_server(size, latents.device) if self.sharded_by_caller else size

    def _add_forecaster(self, run: PipelineRun, scheduler: Scheduler, size: int) -> None:
        if not run.steps:
            return
        model = next(run.models[branch.model] for branch in run.calls if branch.model in run.models)
        solver = schedulers.describe(scheduler, run.start, run.steps, run.step_arguments)
        subject = subject_of(trees.unwrapped(model), scheduler, solver)
        self.forecasters[scheduler] = self.source.forecaster(solver, size, subject, run.warn_once)
        if scheduler is run.scheduler:
            self.computed = _with_boundary(self.forecasters[scheduler].computed, run.boundary_step())
        for forecaster in self.forecasters.values():  # they repay up to the next computed step
            forecaster.computed = self.computed or forecaster.computed

    def nbytes(self) -> int:
        return sum(forecaster.nbytes for forecaster in self.forecasters.values())

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        errors = {step: self.errors[step] for step in stats.computed_steps if step in self.errors}
        return [replace(stats, cache_options={"name": model, "speedup": self.source.speedup}, forecast_errors=errors)]


class _BareSteps(_Steps):
    """For a bare model with no scheduler: each branch's outputs are forecast and repaid by themselves."""

    run: ModelRun
    schedule: BareSchedule | None = None
    arrivals = 0  # steps in which a branch has joined the others with no history

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        given = next(filter(None, map(trees.tensors, call.arguments.values())), {})
        copies = [tensor.detach().clone() for tensor in given.values()]  # a model may write into its latents
        output, work = super().call(call, branch)
        step, schedule = self.run.step, self.schedule
        if schedule is None or step >= schedule.steps:
            return output, work
        latents = dict(zip(trees.tensors(output), copies, strict=False))  # some models take and return a list
        borrowed = set(map(id, _kv_cache_tensors(call)))

        def refined(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or id(tensor) in borrowed:
                return tensor
            if (key := (path, tensor.shape)) not in branch.memory:
                branch.memory[key] = BareForecaster(schedule, tensor.dtype)
            method = branch.memory[key].observe if work else branch.memory[key].forecast
            return method(step, tensor, latents.get(path))

        return trees.map_tensors(refined, output), work

    def _decide(self, call: Call, branch: Branch) -> None:
        known = len(self.run.calls) > 1 and self.decision.guidance_changed
        super()._decide(call, branch)
        self.arrivals += len(self.run.calls) > 1 and self.decision.guidance_changed and not known
        if self.arrivals == PATIENCE and self.schedule:  # CFG would magnify the gap between a real and a forecast call
            self.run.fall_back("a step's later calls keep changing, as when guidance is on at every other step")

    def _computes(self, call: Call, branch: Branch) -> bool:
        run = self.run
        if self.source.speedup == 1:
            return True
        if run.steps is None:
            run.fall_back("a bare model needs scheduler= or num_inference_steps=, to plan which steps to skip")
            return True
        if self.schedule is None:
            size = next(map(self._size, trees.tensors(call.arguments).values()), 0)
            self.schedule = BareSchedule(run.steps, size, self.source.budget(run.steps, run.warn_once))
        new_branch = self.decision.guidance_changed and not self.previous.guidance_changed  # it needs a slope
        return self.schedule.computes(run.step, run.repeats, forced=new_branch or not branch.memory)


def _kv_cache_tensors(call: Call) -> list[torch.Tensor]:
    """The tensors in containers that a model is given beside its latents. It may hand such a K/V cache back."""
    return [t for path, t in trees.tensors(list(call.arguments.values())[1:]).items() if len(path) > 1]


def _guidance_scales(pipe: Pipeline, step: int) -> list[object]:
    """How a pipeline, or a modular one's guider, says that it combines a step's calls."""
    guider = getattr(pipe, "guider", None)
    settings = [*vars(pipe).items(), *getattr(guider, "__dict__", {}).items()]
    scales = [value for name, value in settings if isinstance(value, Real) and conventions.matches("scale", name)]
    return [*scales, step < getattr(guider, "zero_init_steps", 0)]


def _with_boundary(computed: frozenset[int], boundary_step: int | None) -> frozenset[int]:
    """The same number of steps, with the nearest one moved to where a second model starts with no history."""
    if boundary_step is None:
        return computed
    nearest = sorted(computed - {0}, key=lambda step: (abs(step - boundary_step), step))[:1]
    return computed.difference(nearest) | {boundary_step}
