"""The tests on every supported minor release of diffusers, and on the oldest torch.

    nox                                  every release
    nox -t edges                         the oldest, and the first with native context parallelism
    nox -s "diffusers(0.36.0)" -- -x     one release; what follows `--` goes to pytest
    nox -R -- tests/test_compat.py       only these tests, in the environments as they stand
    nox -s oldest_torch                  the whole suite on the oldest torch and Python; only when it is named

Run it where the project is installed: each release's environment borrows that torch, so none is downloaded.
"""

import sys
from importlib import metadata
from pathlib import Path

import nox
from packaging.requirements import Requirement

TRANSFORMERS_4 = ("transformers==4.57.6", "huggingface_hub==0.36.2", "peft<1")
HUB_1 = (f"transformers=={'5.24.1' if sys.version_info >= (3, 11) else '5.20.2'}", "huggingface_hub==1.33.0")
HUB_2 = ("transformers==5.27.1", "huggingface_hub==2.8.0")
PINS = {
    **dict.fromkeys(["0.30.3", "0.31.0", "0.32.2", "0.33.1", "0.34.0", "0.35.2"], TRANSFORMERS_4),
    **dict.fromkeys(["0.36.0", "0.37.1", "0.38.0", "0.39.0", "0.40.0", "0.41.0"], HUB_1),
    **dict.fromkeys(["0.42.1", "0.43.0"], HUB_2),
}
EDGES = ("0.30.3", "0.36.0")
TESTS = (
    *("hooks", "models", "caching/runtime", "caching/blocks", "caching/bare"),
    *("caching/test_scheduler.py", "optimize/test_attention.py"),
    *(f"caching/steps/test_{name}.py" for name in ("steps", "schedulers")),
    *(f"test_{name}.py" for name in ("compat", "patches", "logger", "import", "refusals")),
)
OLDEST_TORCH = ("torch==2.6.0", "diffusers==0.41.0", "transformers==5.20.2", "huggingface_hub==1.33.0")
NOTHING_SELECTED = 5  # pytest's exit status


@nox.session(venv_backend="uv", reuse_venv=True)
@nox.parametrize("release", [nox.param(r, id=r, tags=["edges"] if r in EDGES else []) for r in PINS])
def diffusers(session: nox.Session, release: str) -> None:
    """The tests that depend on diffusers' version, on one release."""
    if PINS[release] is HUB_2 and sys.version_info < (3, 11):
        session.skip(f"diffusers {release} needs Python 3.11")
    install(session, f"diffusers=={release}", *PINS[release])
    session.env["PYTHONDONTWRITEBYTECODE"] = None  # uv compiles nothing, and tests start many interpreters
    pytest = ("python", "-m", "pytest", "-q", "-m", "", *session.posargs)  # slow cases too
    if any(Path(arg.partition("::")[0]).parts[:1] == ("tests",) for arg in session.posargs):
        session.run(*pytest)
        return
    passing = [0, NOTHING_SELECTED] if "-k" in session.posargs else [0]  # `-k` may leave one of the two runs empty
    session.run(*pytest, *(f"tests/{name}" for name in TESTS), success_codes=passing)
    session.run(*pytest, "tests/parallel", "-m", "matrix", success_codes=passing)


@nox.session(python="3.10", venv_backend="uv", reuse_venv=True, default=False)
def oldest_torch(session: nox.Session) -> None:
    """Every test on the oldest torch and Python, with the newest diffusers that runs on them."""
    session.install("--quiet", "--editable", ".[test]", *OLDEST_TORCH)
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.run("python", "-m", "pytest", "-q", "-m", "", *session.posargs)


def install(session: nox.Session, *pins: str) -> None:
    """Install the project and `pins`, with the torch of the environment that runs nox."""
    home = Path(session.virtualenv.location)
    borrowed = home / "borrowed"
    borrowed.mkdir(exist_ok=True)
    for stale in borrowed.iterdir():
        stale.unlink()
    # Links, because the whole of the outer site-packages would bring packages too new for an old diffusers.
    for source in installed_files(Requirement("torch")):
        (borrowed / source.name).symlink_to(source, source.is_dir())
    (next(home.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(f"{borrowed}\n")
    (home / "excludes.txt").write_text("torch\n")
    session.install("--quiet", "--excludes", str(home / "excludes.txt"), "--editable", ".[test]", *pins)


def installed_files(wanted: Requirement) -> set[Path]:
    """The entries in site-packages of a distribution and of all that it requires."""
    distribution = metadata.distribution(wanted.name)
    names = {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}
    found = {Path(str(distribution.locate_file(name))) for name in names}
    for needed in map(Requirement, distribution.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
            found |= installed_files(needed)
    return found
