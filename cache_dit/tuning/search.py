"""Search for the fewest computed steps, and for the optimisations that make a step faster, within a floor."""

import itertools
import math
import statistics
import time
from dataclasses import dataclass, field

from tqdm.auto import tqdm

from cache_dit import optimize
from cache_dit.caching.settings import MODEL_SETTINGS
from cache_dit.optimize import kernels
from cache_dit.tuning import settings as setting
from cache_dit.tuning.results import Result, Sample
from cache_dit.tuning.runner import Runner
from cache_dit.tuning.settings import Keywords

MOST_GENERATIONS = 6  # the cost of a search, in uncached generations a request
LEAST_GAIN = 0.03  # of a step's time; less is not worth an ingredient
# Those that speed up the matrix products. The weight-only types mostly save memory.
QUANT_TYPES = ("float8_per_row", "int8_per_row")
LOSSLESS = {"speedup": 1}  # with no keyword at all, `enable_cache` would skip steps
NEARBY = 3  # counts below the best that are tried before the optimisations get the rest of the budget
_SCORES = {"psnr": "{:.1f} dB", "lpips": "LPIPS {:.3f}"}


def is_lossless(settings: Keywords) -> bool:
    """Whether they change at most the rounding."""
    lossy = "quantize_config" in settings or kernels.is_lossy(settings.get("attention_backend", "native").lower())
    return setting.without(settings, MODEL_SETTINGS) == LOSSLESS and not lossy


class SearchStopped(Exception):
    """The time or the budget is spent."""


@dataclass(frozen=True)
class Floor:
    min_psnr: float | None
    max_lpips: float | None

    def holds(self, sample: Sample) -> bool:
        return sample.holds(self.min_psnr, self.max_lpips)

    def closeness(self, sample: Sample) -> float:
        return sample.scores["psnr"] if self.max_lpips is None else -sample.scores["lpips"]

    def __str__(self) -> str:
        psnr = None if self.min_psnr is None else f"{self.min_psnr:g} dB"
        lpips = None if self.max_lpips is None else f"LPIPS {self.max_lpips:g}"
        return " and ".join(filter(None, [psnr, lpips]))


@dataclass(eq=False)
class Recipe:
    """Settings but for the number of computed steps, and what they did at each number that was tried."""

    settings: Keywords
    ingredients: Keywords = field(default_factory=dict)  # those of the settings that the search has added
    step_times: list[float] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)
    fewest: int | None = None  # the lowest number that has held the floor on every request
    error: str | None = None

    @property
    def runs(self) -> bool:
        return bool(self.step_times) and not self.error

    @property
    def step_price(self) -> float:
        """Noise only ever adds time, so a step costs its best. Each ingredient has to earn its place."""
        return min(self.step_times, default=1.0) / (1 - LEAST_GAIN) ** len(self.ingredients)


class Search:
    """A `count` is the number of computed steps of the longest request. The others get the same `speedup`.

    Requests differ far more than counts do. So a count is bisected on the hardest request so far, and only then run
    on the others, where it is left at its first miss.
    """

    def __init__(self, runner: Runner, floor: Floor, deadline: float, progress: tqdm) -> None:
        self.runner, self.floor, self.deadline, self.progress = runner, floor, deadline, progress
        self.searches_steps = True  # or else a recipe holds its own cache settings, and the only count is `steps`
        self.dropped: dict[str, str] = {}  # why, by ingredient
        self.best = self._first = Recipe(LOSSLESS)  # `_first` is the best before any ingredient is added
        self.faster: list[Recipe] = []  # than the one without its last ingredient
        self._order = list(range(len(runner.requests)))  # the hardest first

    @property
    def steps(self) -> int:
        return max(self.runner.steps, default=1)

    @property
    def count(self) -> int:
        """Of the best recipe."""
        return self.best.fewest or self.steps

    def run(self, settings: Keywords, open_keywords: list[str]) -> None:
        """Skipping steps gains the most, so it comes first, and an early stop has something to return."""
        self._start_from(Recipe(settings))
        self.descend(NEARBY)
        likely = self.count
        self._time_optimizations(self.best, open_keywords)
        for faster in sorted(self.faster, key=lambda each: each.step_price):
            most = math.floor(min(self.steps, self.count * self.best.step_price / faster.step_price))
            self.bisect(faster, most, min(most, likely))
        self.descend(self.steps)

    def _start_from(self, recipe: Recipe) -> None:
        """Fixed settings that hold the floor at no count are dropped: the lossy ones, and if need be the others."""
        self._first = recipe
        if self._settings_at(recipe, self.steps) == LOSSLESS:
            self.best = recipe
        self.bisect(recipe, self.steps - (self.best is recipe))
        if self.best is not recipe:
            given = recipe.settings
            cache = setting.without(given, MODEL_SETTINGS) if self.searches_steps else LOSSLESS
            exact = {name: value for name, value in given.items() if is_lossless(LOSSLESS | {name: value})}
            kept = cache | (exact if cache | exact != given else {})
            lost = {name: value for name, value in given.items() if kept.get(name) != value}
            self.dropped[setting.spelled(lost)] = self.why_not(recipe)
            self._start_from(Recipe(kept))

    def untried(self) -> list[int]:
        """The counts below the best that have not been seen to miss the floor."""
        return [count for count in range(self._least(self.best), self.count) if not self._missed(self.best, count)]

    def why_not(self, recipe: Recipe) -> str:
        """Why a recipe is not the best."""
        if recipe.error:
            return f"failed: {recipe.error}"
        misses = [(n, s) for n, result in recipe.results.items() for s in result.samples if not self.floor.holds(s)]
        if not misses:
            return "not tried: the search stopped, or had found something faster"
        count, sample = max(misses, key=lambda miss: miss[0])
        score = ", ".join(_SCORES[name].format(value) for name, value in sample.scores.items())
        steps = f" with {count} of {self.steps} steps computed" * self.searches_steps
        return f"too lossy: requests[{sample.index}] got {score if sample.is_finite else 'NaN'}{steps}"

    def bisect(self, recipe: Recipe, most: int, likely: int | None = None) -> None:
        """Make `recipe` the best, if it holds the floor with at most `most` computed steps."""
        least = self._least(recipe) if likely is None else max(likely, self._least(recipe))
        while least <= most:
            misses, holds = least - 1, most + 1
            guesses = [] if likely is None else [least, most]
            while holds - misses > 1 and not recipe.error:
                middle = round(math.sqrt(max(misses, 1) * holds))  # low counts are cheap
                count = guesses.pop(0) if guesses else min(max(middle, misses + 1), holds - 1)
                misses, holds = (misses, count) if self._holds(recipe, count, self._order[0]) else (count, holds)
            if holds > most or self._holds_on_all(recipe, holds):
                return
            least = holds + 1

    def descend(self, depth: int) -> None:
        """Fidelity does not always grow with the count, so try the counts below the best. Most miss at one run.

        Those that have missed with fewer ingredients come last.
        """
        counts = [count for count in reversed(self.untried()) if count >= self.count - depth]
        for count in sorted(counts, key=lambda count: self._missed(self._first, count)):
            if count < self.count:
                self._holds_on_all(self.best, count)

    def _missed(self, recipe: Recipe, count: int) -> bool:
        return count in recipe.results and not all(map(self.floor.holds, recipe.results[count].samples))

    def _least(self, recipe: Recipe) -> int:
        return min(recipe.settings.get("min_computed_steps") or 1, self.steps) if self.searches_steps else self.steps

    def _holds_on_all(self, recipe: Recipe, count: int) -> bool:
        if self._missed(recipe, count):
            return False
        for index in list(self._order):
            if not self._holds(recipe, count, index):
                self._order.insert(0, self._order.pop(self._order.index(index)))
                return False
        self._order = [sample.index for sample in sorted(recipe.results[count].samples, key=self.floor.closeness)]
        return True

    def _holds(self, recipe: Recipe, count: int, index: int) -> bool:
        """On one request. A count that has now held on them all is the best from then on."""
        if count not in recipe.results:
            settings = self._settings_at(recipe, count)
            recipe.results[count] = Result(settings, setting.spelled(settings), steps=self.runner.uncached.steps)
        result, runner = recipe.results[count], self.runner
        if not recipe.error and all(sample.index != index for sample in result.samples):
            cold = not runner.is_warm(result.settings, index)
            work = min(runner.steps[index], runner.steps[index] * count / self.steps + 1)
            if not self._affords(work + cold * runner.warm_up_work, 1 + cold):
                raise SearchStopped(f"it had cost {MOST_GENERATIONS} uncached generations a request")
            self.start(result.name)
            recipe.error = runner.failure_of(lambda: runner.run(result, index))
            if len(result.samples) == len(runner.requests) and not self._missed(recipe, count):
                self.best, recipe.fewest = recipe, count
        return not recipe.error and any(s.index == index and self.floor.holds(s) for s in result.samples)

    def _settings_at(self, recipe: Recipe, count: int) -> Keywords:
        if not self.searches_steps:
            return recipe.settings
        if count == self.steps:
            return LOSSLESS | setting.on_model(recipe.settings)
        rounded = (math.floor(self.steps * 10**digits / count) / 10**digits for digits in itertools.count(2))
        return {"speedup": next(each for each in rounded if self.steps / each < count + 0.999)} | recipe.settings

    def start(self, what: str) -> None:
        """Before each run: show the progress, and stop if the time is over on any rank."""
        self.progress.total = MOST_GENERATIONS * sum(self.runner.steps)
        self.progress.update(min(self.runner.work, self.progress.total) - self.progress.n)
        self.progress.set_description_str(what)
        if self.runner.ranks.largest(time.monotonic() - self.deadline)[0] >= 0:
            raise SearchStopped("max_seconds had passed")

    def _affords(self, work: float, pipeline_calls: int) -> bool:
        """Whether the budget has room: in computed steps, and with one more for each call's text encoders and VAE.

        No clock has a say in this, so that a busy machine searches as far as an idle one.
        """
        runner = self.runner
        work_left = MOST_GENERATIONS * sum(runner.steps) - runner.work - work
        calls_left = MOST_GENERATIONS * len(runner.steps) - runner.pipeline_calls - pipeline_calls
        return min(work_left, work_left + calls_left) >= 0

    def _time_optimizations(self, recipe: Recipe, open_keywords: list[str]) -> None:
        """Add one ingredient at a time. Quantised layers often gain only when compiled, so they get both chances."""
        compiled = None
        if "attention_backend" in open_keywords:
            attended = self._timed(recipe, attention_backend="auto")
            recipe = attended if attended in self.faster else recipe
        if "compile" in open_keywords:
            compiled = self._timed(recipe, compile=True)
            recipe = compiled if compiled in self.faster else recipe
        for quant_type in QUANT_TYPES if "quantize_config" in open_keywords else ():
            quantized = self._timed(recipe, quantize_config=quant_type)
            if compiled and compiled is not recipe and compiled.runs and quantized.runs:
                if quantized in self.faster:
                    self._timed(quantized, compile=True)
                else:
                    self._timed(recipe, quantize_config=quant_type, compile=True)

    def _timed(self, without: Recipe, **added: object) -> Recipe:
        """The recipe with more ingredients. It joins `faster`, or else the first of them is dropped, with a reason."""
        recipe = Recipe(without.settings | added, without.ingredients | added)
        refusal = self.runner.failure_of(lambda: self.runner.check_settings(recipe.settings), "cannot run here: ")
        if reason := refusal or self._why_not_faster(recipe, without):
            self.dropped[setting.each_spelled(added)[0]] = reason
        else:
            self.faster.append(recipe)
        return recipe

    def _why_not_faster(self, recipe: Recipe, without: Recipe) -> str | None:
        """Time a few steps with and without it, in turns. Most with it must beat the very best without it.

        Noise only adds time, and a burst of it seldom hits every turn without the ingredient and spares those between.
        """
        count = 4 if sum(self.runner.steps) >= 32 else 2
        # Each turn has its number of steps, and the ratio of times past which the turns end. A glance at one step
        # comes first, as a kernel that does not suit the device can be twenty times slower.
        turns = [(without, count, math.inf)] * (not without.step_times) + [(recipe, 1, 3.0)]
        turns += [(each, count, 1 - LEAST_GAIN) for each in (recipe, without, recipe, without)]
        for turn, steps, most in turns:
            if not self._time_steps(turn, steps):
                return "not tried: the budget was spent; more requests give a larger one"
            if turn.error:
                return f"failed: {turn.error}"
            if turn is recipe and "attention_backend" not in without.settings and "attention_backend" in turn.settings:
                chosen = optimize.applied(self.runner.pipe)["attention_backend"]
                recipe.settings["attention_backend"] = chosen  # so that what is deployed is what was measured
                if chosen == "native":
                    return "not measurably faster: no backend beats the default here"
            ratio = min(recipe.step_times, default=0) / min(without.step_times)
            if ratio > most:
                break
        if statistics.median_high(recipe.step_times) <= (1 - LEAST_GAIN) * min(without.step_times):
            return None
        verdict = "slower" if ratio > 1 else "not measurably faster"
        noisy = ", but the times varied too much to tell" * (ratio <= 1 - LEAST_GAIN)
        return f"{verdict}: its best step took {ratio:.2f} times as long as the best without it{noisy}"

    def _time_steps(self, recipe: Recipe, count: int) -> bool:
        """On the slowest request, if that leaves enough of the budget to run the best count on every request."""
        runner = self.runner
        reserve = sum(runner.steps) * self.count / self.steps
        if not self._affords(count + 1 + reserve, 1 + len(runner.steps)):
            return False
        self.start(f"timing {setting.spelled(recipe.ingredients) or 'steps'}")
        index = max(runner.uncached.samples, key=lambda sample: sample.seconds).index
        error = runner.failure_of(lambda: recipe.step_times.extend(runner.step_seconds(recipe.settings, index, count)))
        recipe.error = recipe.error or error
        return True
