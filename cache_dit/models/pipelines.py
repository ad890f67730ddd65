"""Find a pipeline's components, and among them its denoisers."""

from collections.abc import Mapping

from torch.nn import Module

from cache_dit.models import conventions, internals


def denoisers(target: object) -> dict[str, Module]:
    """The transformers or UNets of a pipeline, by attribute name. A bare model is its own."""
    if isinstance(target, Module) and not is_pipeline(target):
        return {"transformer": target}
    found = {name: part for name, part in components(target).items() if conventions.matches("denoiser", name)}
    if not found or not callable(target) or isinstance(target, type):
        raise TypeError(
            f"expected a pipeline with a transformer or unet, or a torch.nn.Module; got {type(target).__name__}"
        )
    return found


def models_of(target: object) -> list[Module]:
    """The denoisers, each once, and out of any wrapper that `torch.compile` gave them."""
    return list(dict.fromkeys(map(internals.unwrapped, denoisers(target).values())))


def components(pipe: object) -> dict[str, Module]:
    """The modules that a pipeline holds, itself or through its class, in alphabetical order."""
    held = {name: part for owner in (*type(pipe).__mro__[::-1], pipe) for name, part in _attributes(owner).items()}
    return dict(sorted((name, part) for name, part in held.items() if isinstance(part, Module)))


def of_kind(pipe: object, kind: str) -> list[Module]:
    """The components whose names say that they are a "vae", a "text_encoder" or a "controlnet"."""
    held = components(pipe) if is_pipeline(pipe) else {}
    return [internals.unwrapped(part) for name, part in held.items() if conventions.matches(kind, name)]


def _attributes(owner: object) -> Mapping[str, object]:
    children = internals.child_table(owner) if isinstance(owner, Module) else {}
    return {**getattr(owner, "__dict__", {}), **children}


def is_pipeline(target: object) -> bool:
    """Some servers' pipelines are modules too; those are recognised by their `scheduler`."""
    return not isinstance(target, Module) or (hasattr(target, "scheduler") and hasattr(target, "transformer"))
