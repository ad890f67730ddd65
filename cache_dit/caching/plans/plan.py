"""A plan: what `calibrate` has learnt of one model, and the steps and weights that suit one call of it."""

import dataclasses
import json
import os
import uuid
import zlib
from pathlib import Path

import numpy as np

from cache_dit import files
from cache_dit.caching.plans.fields import Rows, frozen, is_finite, is_list, is_table, require
from cache_dit.caching.plans.forecaster import MOST_EXTRAS
from cache_dit.caching.plans.profile import Profile
from cache_dit.caching.steps.prior import WINDOW

VERSION = 2
MOST_BYTES = 5_000_000  # of a file that is read
MOST_STEPS = 250  # of a call that `calibrate` fits; a file stays under 200 kB
_SINCE_VERSION_2 = ("profile", "uses_profile")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `calibrate` found. Pass it to `enable_cache` as `cache_config`; `docs/calibration.md` gives the format.

    `profile` serves any call of the model. The fields from `scheduler` to `weights`, `sizes` aside, are about the one
    call that was fitted. With 0 `steps` there is none.
    """

    speedup: float
    model: str
    scheduler: str
    steps: int
    computed: tuple[int, ...]
    sizes: dict[str, int] = dataclasses.field(repr=False, hash=False)  # the whole numbers in the model's config
    levels: tuple[float, ...] = dataclasses.field(repr=False)  # of noise, before each step and after the last
    widths: tuple[float, ...] = dataclasses.field(repr=False)  # how far each step's value moves the final latent
    weights: tuple[Rows, ...] = dataclasses.field(repr=False)  # of each stretch; none leaves that one to the prior
    profile: Profile | None = dataclasses.field(default=None, repr=False)
    uses_profile: bool = dataclasses.field(default=True, repr=False)  # on the fitted call too, in place of the dial

    def __post_init__(self) -> None:
        def check(name: str, what: str, valid: bool) -> None:
            require(name, getattr(self, name), what, valid)

        check("speedup", "a finite number, 1 or more", is_finite(self.speedup) and self.speedup >= 1)
        check("model", "a class's name", isinstance(self.model, str))
        check("scheduler", "a class's name", isinstance(self.scheduler, str))
        whole = isinstance(self.sizes, dict) and all(type(size) is int for size in self.sizes.values())
        check("sizes", "a table of whole numbers", whole)
        check("profile", "what calibrate has learnt", isinstance(self.profile, Profile | None))
        check("uses_profile", "true or false", isinstance(self.uses_profile, bool))
        steps, fewest = self.steps, 0 if self.profile else 1
        check("steps", f"a whole number, {fewest} or more", type(steps) is int and steps >= fewest)
        check("levels", f"{steps and steps + 1} finite numbers", is_table([self.levels], 1, steps and steps + 1))
        check("widths", f"{steps} finite numbers", is_table([self.widths], 1, steps))
        check("computed", f"rising steps from 0 to {steps - 1} at most", _is_schedule(self.computed, steps))
        stretches = is_list(self.weights) and len(self.weights) == len(self.computed)
        check("weights", "one list for each computed step", stretches and all(map(is_list, self.weights)))
        bands = len(self.profile.values) if self.profile else 1
        extras = range(1 + MOST_EXTRAS if self.profile else 1)
        for k, (step, end) in enumerate(zip(self.computed, (*self.computed[1:], steps), strict=False)):
            rows, widths = self.weights[k], [bands * (min(k + 1, WINDOW) + extra) for extra in extras]
            valid = not rows or any(is_table(rows, end - step, width) for width in widths)
            count = " or ".join(map(str, widths))
            require(f"the weights of step {step}", rows, f"{end - step} rows of {count} finite numbers", valid)
        for name in ("computed", "levels", "widths", "weights"):
            object.__setattr__(self, name, frozen(getattr(self, name)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. The file is replaced whole or not at all."""
        text = _as_json(self)
        target = Path(path).resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that this or any earlier release saved. A bad file is a ValueError that gives the cause."""
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        try:
            return _from_json(content)
        except ValueError as error:
            raise ValueError(f"cannot load the plan {path}: {error}") from None


def _is_schedule(computed: object, steps: int) -> bool:
    if not is_list(computed) or any(type(step) is not int or step >= steps for step in computed):
        return False
    return list(computed[:1]) == [0][:steps] and list(computed) == sorted(set(computed))


def _as_json(plan: Plan) -> str:
    """One field to a line. A plan with no profile needs only the first format, which older releases read too."""
    fields = {name: getattr(plan, name) for name in _names(Plan, 2 if plan.profile else 1)}
    fields = {"version": VERSION if plan.profile else 1, **fields}
    if plan.profile:
        fields |= {"profile": vars(plan.profile), "checksum": _checksum(plan)}
    lines = (f'  "{name}": {json.dumps(value, separators=(",", ":"))}' for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _from_json(content: bytes) -> Plan:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is too large, over {MOST_BYTES // 10**6} MB")
    try:
        data = json.loads(content, object_pairs_hook=files.without_repeats)
    except files.RepeatedKey:
        raise
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is truncated, or not valid JSON ({error})") from None
    version = data.get("version") if isinstance(data, dict) else None
    if version is None:
        raise ValueError("it has no format version, so it is not a plan")
    if type(version) is not int or version < 1:
        raise ValueError(f"it has no format version that is a whole number, 1 or more; got {version!r:.40}")
    if version > VERSION:
        raise ValueError(f"its format version, {version}, is newer than this release's, {VERSION}; upgrade cache-dit")
    fields = _picked("it", data, _names(Plan, version))
    if version == 1:
        return Plan(**fields)
    fields["profile"] = Profile(**_picked("its profile", fields["profile"], _names(Profile, version)))
    plan = Plan(**fields)
    if data.get("checksum") != _checksum(plan):
        raise ValueError(
            "its weights or profile do not match its checksum, so it is damaged or edited; calibrate again"
        )
    return plan


def _names(cls: type, version: int) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if version > 1 or field.name not in _SINCE_VERSION_2]


def _picked(owner: str, data: object, names: list[str]) -> dict:
    table = data if isinstance(data, dict) else {}
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"{owner} lacks {', '.join(missing)}")
    return {name: table[name] for name in names}


def _checksum(plan: Plan) -> int:
    """Of the fitted numbers, however they are spelt. No other check can tell a wrong digit in them."""
    assert plan.profile
    tables = *plan.weights, [plan.profile.levels], *plan.profile.values, *plan.profile.latents, *plan.profile.guidance
    numbers = [number + 0.0 for rows in tables for row in rows for number in row]  # -0.0 becomes 0.0
    return zlib.crc32(np.array(numbers, dtype="<f8").tobytes())
