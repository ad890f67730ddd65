"""Parallelism's settings as a value, with cache-dit's field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from cache_dit import checks


class ParallelismBackend(Enum):
    """Who does the work. Names are accepted as strings, in any letter case."""

    AUTO = "Auto"
    CACHE_DIT = "Cache_DiT"
    NATIVE = "Native"  # diffusers' own context parallelism
    NATIVE_DIFFUSER = "Native_Diffuser"  # despite its name, cache-dit takes this to mean CACHE_DIT
    NATIVE_PYTORCH = "Native_PyTorch"  # tensor parallelism
    NATIVE_HYBRID = "Native_Hybrid"
    NONE = "None"

    @classmethod
    def _missing_(cls, value: object) -> "ParallelismBackend":
        name = str(value).strip().upper().replace("-", "_")
        if not isinstance(value, str) or name not in cls.__members__:
            raise ValueError(f"backend={value!r} is unknown; choose 'auto' or 'native'")
        return cls[name]


def check_sizes(**sizes: object) -> None:
    for name, size in sizes.items():
        if size is not None:
            checks.number(name, size, 1, whole=True)


@dataclass
class ParallelismConfig:
    """Any of cache-dit's settings can be written down; those that we do not run are refused on enabling."""

    backend: ParallelismBackend | str = ParallelismBackend.AUTO
    ulysses_size: int | None = None
    ring_size: int | None = None
    tp_size: int | None = None
    cp_plan: Mapping[str, Any] | None = None
    attention_backend: str | None = None
    ulysses_anything: bool = False  # our backend takes any size, with or without it
    ulysses_float8: bool = False
    ulysses_async: bool = False
    ring_rotate_method: str = "p2p"
    ring_convert_to_fp32: bool = True
    extra_parallel_modules: list[Any] = field(default_factory=list)
    extra_parallel_kwargs: dict[str, Any] = field(default_factory=dict)
    use_ray: bool = False
    parallel_kwargs: dict[str, Any] = field(default_factory=dict)  # an older way to set the fields above
    cfg_size: int | None = None
    vae: bool = False
    shard_weights: bool = False

    def __post_init__(self) -> None:
        names = {setting.name for setting in fields(self)}
        for key, value in (self.parallel_kwargs or {}).items():
            if key.removeprefix("experimental_") not in names:
                raise TypeError(f"parallel_kwargs has an unknown key, {key!r}")
            setattr(self, key.removeprefix("experimental_"), value)
        check_sizes(ulysses_size=self.ulysses_size, ring_size=self.ring_size, tp_size=self.tp_size)
        check_sizes(cfg_size=self.cfg_size)
        if (self.cfg_size or 1) > 2:
            raise ValueError(f"cfg_size must be 1 or 2, one half of the ranks for each branch; got {self.cfg_size}")
        checks.one_of("vae", self.vae, (True, False))
        checks.one_of("shard_weights", self.shard_weights, (True, False))
        if not self.enabled():
            raise ValueError(
                f"one of ulysses_size={self.ulysses_size}, ring_size={self.ring_size} and tp_size={self.tp_size} "
                "must be above 1; to have the sizes picked, call enable_parallelism(pipe)"
            )
        self.backend = ParallelismBackend(self.backend)
        if self.backend is ParallelismBackend.AUTO and self.tp_enabled():
            self.backend = ParallelismBackend("native_hybrid" if self.cp_enabled() else "native_pytorch")
        elif self.backend in (ParallelismBackend.AUTO, ParallelismBackend.NATIVE_DIFFUSER):
            self.backend = ParallelismBackend.CACHE_DIT

    def enabled(self) -> bool:
        return self.cp_enabled() or self.tp_enabled() or self.cfg_size == 2 or self.vae or self.shard_weights

    def cp_enabled(self) -> bool:
        return (self.ulysses_size or 1) > 1 or (self.ring_size or 1) > 1

    def tp_enabled(self) -> bool:
        return (self.tp_size or 1) > 1

    def usp_enabled(self) -> bool:
        return (self.ulysses_size or 1) > 1 and (self.ring_size or 1) > 1

    def strify(self, details: bool = False) -> str:
        """A label for file names, such as `Ulysses2_Ring2`; with `details`, every field."""
        sizes = {"CFG": self.cfg_size, "Ulysses": self.ulysses_size, "Ring": self.ring_size, "TP": self.tp_size}
        parts = [f"{name}{size}" for name, size in sizes.items() if (size or 1) > 1]
        switches = {"UAA": self.ulysses_anything, "VAE": self.vae, "FSDP": self.shard_weights}
        return repr(self) if details else "_".join(parts + [name for name, on in switches.items() if on])

    def _ignored(self) -> list[str]:
        """A notice for each setting that is accepted but changes nothing, or is served in another way."""
        native = self.backend is ParallelismBackend.NATIVE
        notices = {
            f"tp_size={self.tp_size} shards the weights and the tokens; the picture is the same.": self.tp_enabled(),
            "ulysses_async=True is ignored: queries, keys and values travel in one all-to-all.": self.ulysses_async,
            "cp_plan is for backend='native' only; ours finds what to split.": self.cp_plan and not native,
            "ring_rotate_method='allgather' is ignored: the backend decides how keys and values go round the ring.": (
                self.ring_rotate_method == "allgather"
            ),
        }
        return [notice for notice, asked in notices.items() if asked]

    def _refuse_unsupported(self) -> None:
        instead = {
            "backend": (self.backend not in _RUNNABLE + _FOR_TP * self.tp_enabled(), "use 'auto' or 'native'"),
            "ulysses_float8": (self.ulysses_float8, "leave it off: tokens travel in the model's own dtype"),
            "ring_rotate_method": (self.ring_rotate_method not in ("p2p", "allgather"), "use 'p2p'"),
            "extra_parallel_kwargs": (
                self.extra_parallel_kwargs,
                "leave it out: the VAE and the text encoders need no settings",
            ),
            "use_ray": (self.use_ray, "start the ranks with torchrun"),
        }
        for name, (asked, advice) in instead.items():
            if asked:
                raise ValueError(f"{name}={getattr(self, name)!r:.80} is not supported; {advice}")
        if self.cp_plan is not None and not isinstance(self.cp_plan, Mapping):
            raise TypeError(f"cp_plan must be a dict in the form of diffusers' _cp_plan; got {self.cp_plan!r}")


_RUNNABLE = (ParallelismBackend.CACHE_DIT, ParallelismBackend.NATIVE)
_FOR_TP = (ParallelismBackend.NATIVE_PYTORCH, ParallelismBackend.NATIVE_HYBRID)
