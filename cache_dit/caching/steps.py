"""The default policy: skip whole steps on a schedule made before the loop, and forecast them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import Module

from cache_dit import trees
from cache_dit.caching.forecast import History
from cache_dit.caching.shelf import Outputs
from cache_dit.caching.trajectory import Trajectory
from cache_dit.gates import Call
from cache_dit.loop import PipelineRun
from cache_dit.run import Branch, Cache, Run
from cache_dit.summary import CacheStats


@dataclass(frozen=True)
class StepCache:
    source: Any  # a Dial or a Plan

    def check(self, models: dict[str, Module]) -> None:
        """Any model will do: a skipped step never enters it."""

    def start(self, run: Run) -> Cache:
        return _Steps(run, self.source)


@dataclass
class _LastOutput:
    """A ControlNet's output, which its pipeline holds anyway. Only a call that is computed out of turn reads it."""

    value: Any
    nbytes = 0


class _Steps(Cache):
    """On a skipped step each branch gets a forecast of its own, and the scheduler a better one of the guided output."""

    def __init__(self, run: Run, source: Any) -> None:
        super().__init__(run)
        self.source = source
        self.errors: dict[int, torch.Tensor] = {}
        self.computed: frozenset[int] | None = None
        self.trajectories: dict[Any, Trajectory] = {}
        self.skipping = False  # so far, in this step
        self.surprised = False  # by a call with no history, in this step
        self.guidance: Any = None  # how the last step combined its calls
        self.unsteady = False  # whether that differed from the step before
        self.due = -1  # a step that must be computed, whatever the schedule
        self.skipped = self.missed = 0

    def call(self, call: Call, branch: Branch) -> tuple[Any, float]:
        if self._skips(branch):
            return branch.memory["output"].forecast(self.run.step), 0.0
        output = call()
        branch.memory.setdefault("output", Outputs(History)).record(self.run.step, output)
        if not trees.tensors(output):
            self.run.give_up(f"the {branch.model} returns a {type(output).__name__}, in which we find no tensor")
        return output, 1.0

    def assist(self, call: Call, branch: Branch) -> Any:
        if not self._skips(branch):
            branch.memory["output"] = _LastOutput(call())
        return branch.memory["output"].value

    def _skips(self, branch: Branch) -> bool:
        run = self.run
        if self.computed is None and not isinstance(run, PipelineRun):
            if run.steps is None:
                run.give_up("a bare model needs num_inference_steps, to plan which steps to skip")
            self.computed = self.source.schedule(run.steps, run.say) if run.steps else None
        if len(run.calls) == 1:
            self.surprised = False
            self.skipping = self.computed is not None and run.step not in self.computed and run.step != self.due
            self.skipped += self.skipping and bool(branch.memory)
            self.missed += self.skipping and not branch.memory
        if not branch.memory:
            self.surprised = True
            self.skipping = self.skipping and len(run.calls) > 1
        return self.skipping and bool(branch.memory)

    def step(self, scheduler: Any, output: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        run = self.run
        assert isinstance(run, PipelineRun)
        if any(stepped is scheduler for stepped in run.stepped):
            run.give_up("the pipeline steps its scheduler more than once for each call of the model")
        if not run.stepped:
            self._compare_guidance(run)
        trajectory = self._trajectory(run, scheduler)
        if trajectory is None or run.exact:
            return output
        if self.skipping:  # with no history of this guidance, the branches' own forecasts have to do
            return trajectory.forecast(run.step, sample) if trajectory.nbytes else output
        output = trajectory.correct(run.step, output, sample)
        if scheduler is run.pipe.scheduler and run.step in trajectory.errors:
            self.errors[run.total_steps] = trajectory.errors[run.step]
        return output

    def _compare_guidance(self, run: PipelineRun) -> None:
        """The guided output's history holds only while the same calls are combined in the same way."""
        scales = [value for name, value in vars(run.pipe).items() if "guidance_scale" in name or "cfg_scale" in name]
        guidance = run.calls, [scale for scale in scales if not trees.tensors(scale)]
        changed = run.step > 0 and (self.surprised or guidance != self.guidance)
        if changed:
            for trajectory in self.trajectories.values():
                trajectory.forget()
            if run.step == 1 and run.calls != self.guidance[0]:  # too early to know that positions kept their meaning
                run.forget()
            if self.skipping and not self.unsteady:
                self.due = run.step + 1
        self.guidance, self.unsteady = guidance, changed

    def _trajectory(self, run: PipelineRun, scheduler: Any) -> Trajectory | None:
        if scheduler not in self.trajectories and run.steps and not run.step:
            model = next(run.models[branch.model] for branch in run.calls if branch.model in run.models)
            trajectory = self.source.follow(trees.unwrapped(model), scheduler, run.start, run.steps, run.say)
            self.trajectories[scheduler] = trajectory
            if scheduler is run.pipe.scheduler:
                self.computed = trajectory.computed
        return self.trajectories.get(scheduler)

    def restart(self) -> None:
        if self.missed > self.skipped:
            self.run.say("Most steps were computed: the model's conditioning or settings change from step to step.")
        self.computed, self.trajectories, self.due = None, {}, -1

    def nbytes(self) -> int:
        return sum(trajectory.nbytes for trajectory in self.trajectories.values())

    def report(self, model: str, stats: CacheStats) -> list[CacheStats]:
        steps = [step for step in stats.computed_steps if step in self.errors]
        errors = torch.stack([self.errors[step] for step in steps]).tolist() if steps else []  # one sync, after the run
        options = {"name": model, "speedup": self.source.speedup}
        return [replace(stats, cache_options=options, forecast_errors=dict(zip(steps, errors, strict=True)))]
