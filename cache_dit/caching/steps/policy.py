"""The default policy: skip whole steps on a schedule made before the loop, and forecast them."""

import copy
import functools
from dataclasses import dataclass, field, replace

import torch
from torch.nn import Module

from cache_dit import ranks, trees
from cache_dit.caching.bare.fingerprint import is_sharded_by_caller
from cache_dit.caching.bare.model_run import ModelRun
from cache_dit.caching.runtime.pipeline_run import PipelineRun
from cache_dit.caching.runtime.run import PATIENCE, Branch, Cache, Run
from cache_dit.caching.runtime.stats import CacheStats
from cache_dit.caching.steps import schedulers
from cache_dit.caching.steps.bare import NO_LATENTS, BareForecaster, BareSchedule
from cache_dit.caching.steps.dial import Source, plan_key
from cache_dit.caching.steps.driver import Driver, SchedulerDriver
from cache_dit.caching.steps.forecaster import sample_size
from cache_dit.caching.steps.guidance import Guidance, guidance_scales
from cache_dit.caching.storage import LastValue, LinearForecaster, OutputForecaster
from cache_dit.hooks import Call
from cache_dit.models.protocols import Scheduler


@dataclass(frozen=True)
class StepCache:
    source: Source

    def check(self, models: dict[str, Module]) -> None:
        """Accept every model, because a skipped step never enters it."""

    def start(self, run: Run) -> Cache:
        return _BareSteps(run, self.source) if isinstance(run, ModelRun) else _SchedulerSteps(run, self.source)


@dataclass
class _Decision:
    """What happens in one step. It is made at the step's first call; a call with no history runs all the same."""

    skip: bool = False
    guidance_changed: bool = False  # the step combines other calls than the one before, or combines them otherwise
    branches: list[Branch] = field(default_factory=list)  # those calls, and their scales, once the scheduler steps
    scales: list[object] = field(default_factory=list)


class _Steps(Cache):
    """On a skipped step each branch gets a rough forecast of its own. Subclasses give the solver a better one."""

    def __init__(self, run: Run, source: Source) -> None:
        super().__init__(run)
        self.source = source
        self.errors: dict[int, float] = {}
        self.sharded_by_caller = False
        self.restart()

    def restart(self) -> None:
        self.previous, self.decision = _Decision(), _Decision()

    def fork(self) -> "_Steps":
        return copy.deepcopy(self, {id(item): item for item in self._shared()})

    def _shared(self) -> list[object]:
        branches = *self.run.branches.values(), *self.decision.branches, *self.previous.branches
        return [self.run, self.source, self.run.notes, self.run.calls, *branches]

    def _compute_or_forecast(self, call: Call, branch: Branch) -> tuple[object, float]:
        if self.decision.skip and branch.memory:
            return branch.memory["output"].forecast(self.run.step), 0.0
        output = call()
        history = branch.memory.setdefault("output", OutputForecaster(LinearForecaster))
        history.record(self.run.step, output, _kv_cache_tensors(call))
        if not trees.tensors(output):
            reason = f"the {branch.model} returns a {type(output).__name__}, in which we find no tensor"
            self.run.fall_back("no_tensor", reason)
        return output, 1.0

    def call_controlnet(self, call: Call, branch: Branch) -> object:
        """Pipelines may work on a ControlNet's output, but only a call that is computed out of turn depends on it."""
        self._decide(call, branch)
        if self.decision.skip and branch.memory:
            return branch.memory["output"].forecast(self.run.step)
        output = call()
        history = branch.memory.setdefault("output", OutputForecaster(LastValue))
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
        raise NotImplementedError

    def _size(self, latents: torch.Tensor) -> int:
        """The size that the schedule follows. Ranks must agree on it, also where their shards are uneven."""
        size = sample_size(latents)
        return ranks.largest_on_server(size, latents.device) if self.sharded_by_caller else size

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        errors = {step: self.errors[step] for step in stats.computed_steps if step in self.errors}
        return [replace(stats, cache_options={"name": model, "speedup": self.source.speedup}, forecast_errors=errors)]


class _SchedulerSteps(_Steps):
    """For a loop whose scheduler we see: the guided output is forecast and repaid as it enters `scheduler.step`."""

    run: PipelineRun

    def restart(self) -> None:
        super().restart()
        self.computed: frozenset[int] | None = None
        self.loops: dict[Scheduler, SchedulerDriver] = {}  # LTX-2 has a second one, for audio
        self.guidance: Guidance | None = None
        self.model_input: torch.Tensor | None = None  # of the step's first call, until the scheduler steps
        self.histories: list[OutputForecaster | None] = []  # of the step's calls

    def _shared(self) -> list[object]:
        return [*super()._shared(), *self.loops]

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        self._decide(call, branch)
        if self.model_input is None:
            self.model_input = next(iter(_latents(call)), None)
        result = self._compute_or_forecast(call, branch)
        self.histories.append(branch.memory.get("output"))
        return result

    def _computes(self, call: Call, branch: Branch) -> bool:
        run, loop, self.histories = self.run, self.loops.get(self.run.scheduler), []
        if loop and (reason := loop.lost(run.step)):
            run.fall_back("repeated_timestep", reason)
        return self.computed is None or run.step in self.computed or not branch.memory

    def step(self, scheduler: Scheduler, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        run, start = self.run, functools.partial(self._start, scheduler, sample)
        if not run.step and run.steps:
            self.loops.setdefault(scheduler, SchedulerDriver())
        loop = self.loops.get(scheduler)
        if loop is None or not loop.follows(run.step, sample, run.step_arguments, start) or loop.lost(run.step):
            return output
        assert loop.driver and self.guidance
        if not self.decision.branches:
            self._compare_guidance(self.guidance, sample)
        if self.decision.skip:
            return self.guidance.choose(loop.answer(run.step, None, sample), output)
        outputs = (history.forecast(run.step) for history in filter(None, self.histories))  # as just recorded
        answer = loop.answer(run.step, output, sample, (_part_for(output, each) for each in outputs))
        if scheduler is run.scheduler and run.step in (errors := loop.driver.forecaster.errors):
            self.errors[run.total_steps] = errors[run.step]
        return answer

    def _compare_guidance(self, guidance: Guidance, sample: torch.Tensor) -> None:
        """The guided output's history holds while the same calls are combined in the same way."""
        run, now, before = self.run, self.decision, self.previous
        model_input, self.model_input = sample if self.model_input is None else self.model_input, None
        now.branches, now.scales = run.calls, guidance_scales(run.pipe, run.step)
        other_calls = now.guidance_changed or now.branches != before.branches
        changed = now.guidance_changed = bool(run.step) and (other_calls or now.scales != before.scales)
        guidance.see(changed, changed and (other_calls or not before.guidance_changed), model_input, sample)
        if not now.skip and not guidance.keeps_history(model_input, sample):
            for driver in self._drivers():
                driver.forecaster.forget()
        if run.step == 1 and now.branches != before.branches:  # too early to know that positions kept their meaning
            run.clear_history()
        if changed and now.skip and not before.guidance_changed and self.computed:
            self.computed |= {run.step + 1}

    def _start(self, scheduler: Scheduler, sample: torch.Tensor) -> Driver:
        run = self.run
        assert run.steps is not None
        model = next(run.models[branch.model] for branch in run.calls if branch.model in run.models)
        solver = schedulers.describe(scheduler, run.times.start, run.steps, run.step_arguments)
        key = plan_key(solver, trees.unwrapped(model), scheduler)
        forecaster = self.source.forecaster(solver, self._size(sample), key, run.warn_once)
        driver = Driver(forecaster, run.warn_once, run.changes())
        self.guidance = self.guidance or Guidance(solver.stochastic, sample.device)
        if scheduler is run.scheduler:
            self.computed = driver.computed
        for each in (*self._drivers(), driver):  # they repay up to the next computed step
            each.computed = self.computed or each.computed
        return driver

    def _drivers(self) -> list[Driver]:
        return [loop.driver for loop in self.loops.values() if loop.driver]

    def nbytes(self) -> int:
        return sum(driver.nbytes for driver in self._drivers())


class _BareSteps(_Steps):
    """For a bare model with no scheduler: each branch's outputs are forecast and repaid by themselves."""

    run: ModelRun
    schedule: BareSchedule | None = None
    arrivals = 0  # steps in which a branch has joined the others with no history

    def call(self, call: Call, branch: Branch) -> tuple[object, float]:
        self._decide(call, branch)
        given = _latents(call)
        if not (self.decision.skip and branch.memory):  # a model may write into its latents
            given = [tensor.detach().clone() for tensor in given]
        output, work = self._compute_or_forecast(call, branch)
        step, schedule = self.run.step, self.schedule
        if schedule is None or step >= schedule.steps:
            return output, work
        latents = dict(zip(trees.tensors(output), given, strict=False))
        borrowed = set(map(id, _kv_cache_tensors(call)))

        def refined(path: trees.Path, tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or id(tensor) in borrowed:
                return tensor
            if (key := (path, tensor.shape)) not in branch.memory:
                branch.memory[key] = Driver(BareForecaster(schedule, tensor.dtype), self.run.warn_once)
            driver = branch.memory[key]
            if (step == driver.latest) if work else not driver.forecaster.has_history:  # a corrector is not recorded
                return tensor
            if driver.computed is not schedule.computed:  # it has met a corrector
                driver.computed = schedule.computed
            return driver.answer(step, tensor if work else None, latents.get(path, NO_LATENTS))

        return trees.map_tensors(refined, output), work

    def _decide(self, call: Call, branch: Branch) -> None:
        known = len(self.run.calls) > 1 and self.decision.guidance_changed
        super()._decide(call, branch)
        self.arrivals += len(self.run.calls) > 1 and self.decision.guidance_changed and not known
        if self.arrivals == PATIENCE and self.schedule:  # CFG would magnify the gap between a real and a forecast call
            reason = "a step's later calls keep changing, as when guidance is on at every other step"
            self.run.fall_back("conditioning_changes", reason)

    def _computes(self, call: Call, branch: Branch) -> bool:
        run = self.run
        if self.source.speedup == 1:
            return True
        if run.steps is None:
            run.fall_back("no_step_count", "a bare model needs scheduler= or num_inference_steps=, to plan its steps")
            return True
        if self.schedule is None:
            size = next(map(self._size, _latents(call)), 0)
            self.schedule = BareSchedule(run.steps, size, self.source.budget(run.steps, run.warn_once))
        new_branch = self.decision.guidance_changed and not self.previous.guidance_changed  # it needs a slope
        return self.schedule.computes(run.step, run.repeats, forced=new_branch or not branch.memory)


def _latents(call: Call) -> list[torch.Tensor]:
    """The first argument that has tensors. Some models take a list of them."""
    return list(next(filter(None, map(trees.tensors, call.arguments.values())), {}).values())


def _part_for(guided: torch.Tensor, output: object) -> torch.Tensor:
    """The tensor of a model's output that became `guided`. LTX-2 returns one for the video and one for the audio."""
    return min(trees.tensors(output).values(), key=lambda tensor: tensor.shape[1:] != guided.shape[1:])


def _kv_cache_tensors(call: Call) -> list[torch.Tensor]:
    """The tensors in containers that a model is given beside its latents. It may hand such a K/V cache back."""
    return [t for path, t in trees.tensors(list(call.arguments.values())[1:]).items() if len(path) > 1]
