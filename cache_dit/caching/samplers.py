"""What a scheduler does with the model's output, as a few scalars per step."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sampler:
    """Per step: the noise level, and `(p, q)` such that `p * output + q * sample` is the flow velocity."""

    levels: list[float]  # one more than there are steps
    velocity: list[tuple[float, float]]
    repays: bool


def describe(scheduler: Any, start: int, steps: int) -> Sampler:
    name, config = type(scheduler).__name__, getattr(scheduler, "config", {})
    kind = config.get("prediction_type")
    raw = [(1.0, 0.0)] * steps
    if getattr(scheduler, "order", 1) == 1 and len(getattr(scheduler, "sigmas", ())) > start + steps:
        sigmas = scheduler.sigmas[start : start + steps + 1].tolist()
        if name == "FlowMatchEulerDiscreteScheduler" or kind == "flow_prediction":
            return Sampler(sigmas, raw, True)
        if name == "DPMSolverMultistepScheduler" and kind == "epsilon":
            velocity = [(1 + s, -((1 + s * s) ** 0.5)) for s in sigmas[:-1]]
            return Sampler([s / (1 + s) for s in sigmas], velocity, True)
    return Sampler([1 - i / steps for i in range(steps + 1)], raw, False)
