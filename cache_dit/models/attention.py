"""A model's attention processors, and the backends that diffusers can give them."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from torch.nn import Module
from torch.nn.attention import SDPBackend

from cache_dit.models import internals, user_code

DISPATCH = "diffusers.models.attention_dispatch"
SDPA = "sdpa"  # in place of a backend's name, where a processor calls scaled_dot_product_attention itself
# The backends that only call scaled_dot_product_attention, and the kernel that each pins.
TORCH_BACKENDS = {
    SDPA: None,
    "native": None,
    "_native_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_sdpa_cudnn": SDPBackend.CUDNN_ATTENTION,
    "_native_flash": SDPBackend.FLASH_ATTENTION,
    "_native_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "_native_math": SDPBackend.MATH,
}


class MissingBackendError(ValueError, RuntimeError):
    """A backend's package is not installed. That is a bad setting, for which diffusers raises a RuntimeError."""


def backends() -> dict[str, object]:
    """What an attention processor is given for each backend, by name. Empty before diffusers 0.35."""
    with suppress(ModuleNotFoundError):
        importlib.import_module(DISPATCH)
    return {getattr(key, "value", key): key for key in internals.attention_backends()}


def check_installed(name: str) -> None:
    """Refuse a backend that diffusers does not know, or whose package is missing. One of the user's needs none."""
    if name in TORCH_BACKENDS:
        return
    if name not in backends():
        raise ValueError(f"attention_backend={name!r} is not an attention backend of this diffusers")
    try:
        if user_code.is_library_code(internals.attention_backends()[name]):
            internals.load_attention_backend(name)
    except (RuntimeError, OSError) as error:  # the latter if its kernel cannot be fetched from the Hub
        raise MissingBackendError(f"attention_backend={name!r} cannot be used: {error}") from None


def processors(model: Module, having: str = "__dict__") -> list[object]:
    """Those that have this attribute, each once."""
    found = (getattr(module, "processor", None) for module in internals.submodules(model))
    return list({id(processor): processor for processor in found if hasattr(processor, having)}.values())


def backend_of(model: Module) -> str:
    """That of its first attention, since `set_attention_backend` gives all the same one."""
    return internals.attention_backend(next((m.processor for m in model.modules() if hasattr(m, "processor")), None))


def using_backend(model: Module, name: str | None) -> AbstractContextManager[None]:
    """Use this backend inside a `with` block; None keeps what the model has."""
    owners = processors(model, internals.ATTENTION_BACKEND) if name else ()
    return set_on(owners, internals.ATTENTION_BACKEND, name)


@contextmanager
def set_on(owners: Iterable[object], name: str, value: object) -> Iterator[None]:
    """Give each owner this attribute for a while."""
    before = [(owner, {name: vars(owner)[name]} if name in vars(owner) else {}) for owner in owners]
    try:
        for owner, _ in before:
            vars(owner)[name] = value
        yield
    finally:
        for owner, own in before:
            vars(owner).pop(name, None)
            vars(owner).update(own)
