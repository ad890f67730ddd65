"""What a setting did on the requests, the figures that follow from it, and a table of them."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from statistics import fmean
from typing import Any

from cache_dit.tuning import settings as setting
from cache_dit.tuning.measure import STAGES
from cache_dit.tuning.settings import Keywords

MOST_BYTES_IN_MEMORY = 32 * 2**20  # of one spool


class Kind(Enum):
    UNCACHED = "uncached"
    CACHED = "cached"
    CALIBRATED = "calibrated"
    CONFIG = "your config"
    FEWER_STEPS = "fewer steps"


@dataclass
class Sample:
    """One setting on one request."""

    index: int  # of the request
    seconds: float
    stages: dict[str, float]
    calls: int
    work: float  # in whole steps
    peak_bytes: int
    cache_bytes: int
    scores: dict[str, float] = field(default_factory=dict)  # against the uncached result, which itself has none
    is_finite: bool = True
    uncached: "Sample | None" = None

    def holds(self, min_psnr: float | None, max_lpips: float | None = None) -> bool:
        close = min_psnr is None or self.scores["psnr"] >= min_psnr
        return self.is_finite and close and (max_lpips is None or self.scores["lpips"] <= max_lpips)


@dataclass(eq=False, repr=False)
class Result:
    """One setting on all the requests. A figure that was not measured is NaN, which holds no floor."""

    settings: Keywords
    name: str
    kind: Kind = Kind.CONFIG
    steps: int | None = None  # of the first request
    fewer_steps: float | None = None  # how many times fewer steps each request is given
    plan: str | None = None  # the file that the settings came from, if a plan, ...
    config: str | None = None  # ... or a file of settings
    loaded_by: str | None = None  # the code that gives the settings, where that is shorter than spelling them
    beside: str | None = None  # for a file's row, the dial's row that costs the same
    error: str | None = None  # why the setting failed; it then has no samples
    refused: bool = False  # the error came before any run: the setting is wrong, or cannot run here
    optimizations: Keywords = field(default_factory=dict)  # what was on, with the backend that "auto" chose
    computed_steps: list[int] = field(default_factory=list)  # of the latest request that was run
    skipped_steps: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)  # in the requests' order

    @property
    def seconds(self) -> float:
        return _mean(sample.seconds for sample in self.samples)

    @property
    def time_speedup(self) -> float:
        return _mean((sample.uncached or sample).seconds for sample in self.samples) / self.seconds

    @property
    def work_speedup(self) -> float:
        uncached = _mean((sample.uncached or sample).work for sample in self.samples)
        return uncached / _mean(sample.work for sample in self.samples)

    @property
    def psnr(self) -> float:
        return _mean(self._scores("psnr"))

    @property
    def worst_psnr(self) -> float:
        return min(self._scores("psnr"), default=math.nan)

    @property
    def ssim(self) -> float:
        return _mean(self._scores("ssim"))

    @property
    def lpips(self) -> float:
        return _mean(self._scores("lpips"))

    @property
    def worst_lpips(self) -> float:
        return max(self._scores("lpips"), default=math.nan)

    @property
    def peak_bytes(self) -> float:
        return max((sample.peak_bytes for sample in self.samples), default=math.nan)

    @property
    def cache_bytes(self) -> float:
        return max((sample.cache_bytes for sample in self.samples), default=math.nan)

    def _scores(self, name: str) -> list[float]:
        return [sample.scores[name] for sample in self.samples if name in sample.scores]

    def holds(self, min_psnr: float) -> bool:
        return bool(self.samples) and all(sample.holds(min_psnr) for sample in self.samples)

    @property
    def code(self) -> str:
        if self.kind in (Kind.UNCACHED, Kind.FEWER_STEPS):
            return f"pipe(..., num_inference_steps={self.steps})"
        plan = self.plan and f"cache_config=cache_dit.Plan.load({self.plan!r})"
        keywords = plan or self.loaded_by or setting.spelled(self.settings)
        return f"cache_dit.enable_cache(pipe, {keywords})" if keywords else "cache_dit.enable_cache(pipe)"

    def figures(self) -> dict[str, Any]:
        """Plain data, as in results.json, less what was not measured."""
        described = ("name", "steps", "plan", "config", "beside", "error", "optimizations", "code")
        listed = ("computed_steps", "skipped_steps", "notes")
        measured = ("seconds", "time_speedup", "work_speedup", "psnr", "worst_psnr", "ssim", "lpips", "worst_lpips")
        numbers = {name: getattr(self, name) for name in (*measured, "peak_bytes", "cache_bytes")}
        numbers |= {f"{name}_seconds": _mean(sample.stages[name] for sample in self.samples) for name in STAGES}
        return {
            **{name: getattr(self, name) for name in (*described, *listed)},
            "kind": self.kind.value,
            "speedup": None if self.config else self.settings.get("speedup"),
            **{name: value for name, value in numbers.items() if not math.isnan(value)},
        }

    def __repr__(self) -> str:
        return table([self])


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [math.nan])


_COLUMNS = {
    "seconds": ("time", "{:.2f} s"),
    "text_encoder_seconds": ("text", "{:.2f} s"),
    "transformer_seconds": ("transformer", "{:.2f} s"),
    "vae_seconds": ("VAE", "{:.2f} s"),
    "time_speedup": ("speed", "{:.2f}x"),
    "work_speedup": ("less work", "{:.2f}x"),
    "psnr": ("PSNR", "{:.1f} dB"),
    "worst_psnr": ("worst", "{:.1f} dB"),
    "ssim": ("SSIM", "{:.4f}"),
    "lpips": ("LPIPS", "{:.4f}"),
}


def table(results: Sequence[Result]) -> str:
    """A line for each result. It ends with the optimisations that were on, or with why the setting failed."""
    figures = [result.figures() for result in results]
    columns = {key: column for key, column in _COLUMNS.items() if any(key in row for row in figures)}
    rows, ends = [["", *(title for title, _ in columns.values())]], [""]
    for row, result in zip(figures, results, strict=True):
        cells = [form.format(row[key]) if key in row else "" for key, (_, form) in columns.items()]
        rows.append([result.name, *(cells if result.samples else [])])
        ends.append(f"failed: {result.error}" if result.error else optimizations_in_words(result.optimizations))
    first, *widths = (max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue=""))
    lines = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows)
    return "\n".join("  ".join([*line, end]).rstrip() for line, end in zip(lines, ends, strict=True))


def optimizations_in_words(applied: Keywords) -> str:
    quantized = applied.get("quantize_config")
    words = (
        "compiled" if "compile" in setting.switched_on(applied, applied) else None,
        quantized.get("quant_type", "quantised") if isinstance(quantized, dict) else quantized,
        applied.get("attention_backend") and f"{applied['attention_backend']} attention",
    )
    return ", ".join(map(str, filter(None, words)))


class Spool:
    """Bytes by key: in memory while they are few, and then in a temporary file, which goes when this does."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._places: dict[object, tuple[int, int]] = {}
        self.nbytes = 0
        self.close = weakref.finalize(self, self._file.close)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __setitem__(self, key: object, data: bytes) -> None:
        self._file.seek(self.nbytes)
        self._file.write(data)
        self._places[key] = self.nbytes, len(data)
        self.nbytes += len(data)

    def __getitem__(self, key: object) -> bytes:
        start, length = self._places[key]
        self._file.seek(start)
        return self._file.read(length)
