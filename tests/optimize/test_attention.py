"""A backend belongs to one model, and "auto" keeps the fastest of those that are right."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import cache_dit
from benchmarks.models import reference
from cache_dit import optimize
from cache_dit.models import attention, internals
from cache_dit.optimize import kernels
from tests.optimize.support import BACKENDS_BREAK_GRAPHS, Graphs, close, codes, graphs_for, picture, short

pytestmark = pytest.mark.skipif(not attention.backends(), reason="this diffusers has no attention backends")


def backends(pipe):
    return {
        internals.attention_backend(part.processor) for part in pipe.transformer.modules() if hasattr(part, "processor")
    }


@pytest.fixture
def install(monkeypatch):
    """Puts a kernel into diffusers' table, under a name that cannot run on a CPU. A clock counts their `seconds`."""
    clock, calls = [0.0], []
    monkeypatch.setattr(kernels, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(internals, "load_attention_backend", lambda name: None)

    def install(name, seconds, spoil=lambda out: out, masks=True):
        def kernel(query, key, value, attn_mask=None, **_):
            clock[0] += seconds
            calls.append((name, query.shape))
            q, k, v = (x.transpose(1, 2) for x in (query, key, value))
            return spoil(F.scaled_dot_product_attention(q, k, v, attn_mask if masks else None).transpose(1, 2))

        monkeypatch.setitem(internals.attention_backends(), attention.backends()[name], kernel)
        return calls

    for name in ("native", "_native_flash", "_native_math"):
        install(name, 10)
    return install


def test_a_named_backend_is_one_models_and_comes_off():
    pipe, other = short(), short()
    expected = picture(pipe)
    optimize.prepare(pipe, attention_backend="_NATIVE_MATH")()
    assert (backends(pipe), backends(other)) == ({"_native_math"}, {"native"})
    assert not torch.equal(picture(pipe), expected) and optimize.applied(pipe) == {"attention_backend": "_native_math"}
    with optimize.temporarily(pipe):
        assert torch.equal(picture(pipe), expected)
    assert backends(pipe) == {"_native_math"}
    cache_dit.disable_cache(cache_dit.enable_cache(pipe, speedup=2))
    assert torch.equal(picture(pipe), expected)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_backend_as_its_own_and_can_take_it_off(copied):
    pipe, other = short(), short()
    expected = picture(pipe)
    cache_dit.enable_cache(pipe, attention_backend="_native_math")
    other.transformer = copied(pipe.transformer)
    assert optimize.applied(other) == {"attention_backend": "_native_math"}
    with optimize.temporarily(other):
        assert backends(other) == {"native"}
    assert backends(other) == {"_native_math"}
    cache_dit.disable_cache(other)
    assert torch.equal(picture(other), expected) and optimize.applied(other) == {}
    assert backends(pipe) == {"_native_math"} and "cache_dit" not in " ".join(vars(other.transformer))


def test_auto_keeps_the_fastest_exact_backend(install):
    install("_native_cudnn", 5)
    install("_native_efficient", 1, spoil=lambda out: out * 1.01)
    calls = install("sage", 1)
    pipe, other = short(), short()
    expected, real_shape = picture(pipe), calls[0][1]
    optimize.prepare(pipe, attention_backend="auto")()
    with reference.work_meter(pipe.transformer) as work:
        assert torch.equal(picture(pipe), expected) and work[0] == pytest.approx(2)
    assert (backends(pipe), backends(other)) == ({"_native_cudnn"}, {"native"})
    assert {shape for _, shape in calls} == {real_shape} and "sage" not in dict(calls)
    assert optimize.applied(pipe) == {"attention_backend": "_native_cudnn"}
    calls.clear()
    picture(pipe, side=16)
    assert [name for name, _ in calls] == ["_native_cudnn"] * 8


def test_auto_drops_a_backend_that_ignores_masks_when_one_arrives(install):
    calls = install("_native_cudnn", 1, masks=False)
    pipe, eager = short(), short()
    optimize.prepare(pipe, attention_backend="auto")()
    picture(pipe)
    assert backends(pipe) == {"_native_cudnn"}
    mask = {"attention_mask": torch.arange(calls[0][1][1]).view(1, 1, 1, -1) % 2 == 0}
    assert torch.equal(*(picture(each, joint_attention_kwargs=mask) for each in (pipe, eager)))
    assert backends(pipe) == {"native"}


@pytest.mark.slow
def test_auto_chooses_before_anything_is_compiled_or_cached(monkeypatch, caplog):
    monkeypatch.setattr(kernels.AttentionSample, "seconds", lambda _, name, __: 1 + (name != "_native_math"))
    pipe, graphs = cache_dit.enable_cache(short(), speedup=2), Graphs()
    del pipe.transformer.transformer_blocks[:]
    expected = picture(pipe, 8)
    optimize.prepare(pipe, attention_backend="auto", compile=graphs.options)()
    first = picture(pipe, 8)
    assert close(first, expected) and torch.equal(picture(pipe, 8), first)
    assert backends(pipe) == {"_native_math"} and codes(caplog) == ["not_compiled"] * BACKENDS_BREAK_GRAPHS
    assert graphs.made > 1 if BACKENDS_BREAK_GRAPHS else graphs.made == graphs_for(2)


def test_auto_on_the_real_kernels_leaves_the_picture_and_the_seed(caplog):
    for name in ("flux", "pixart"):
        pipe = short(name)
        expected, state = picture(pipe), torch.get_rng_state()
        optimize.prepare(pipe, attention_backend="auto")()
        assert close(picture(pipe), expected) and torch.equal(torch.get_rng_state(), state)
        assert optimize.applied(pipe)["attention_backend"] in kernels.exact_backends() and codes(caplog) == []


def test_a_trial_leaves_a_processors_count_and_the_arguments_alone():
    class Counting(type(short().transformer.transformer_blocks[0].attn.processor)):
        calls = 0

        def __call__(self, attn, *args, log=None):
            self.calls += 1
            log.append(self.calls)
            return super().__call__(attn, *args)

    pipe, log = short(), []
    pipe.transformer.transformer_blocks[0].attn.set_processor(Counting())
    optimize.prepare(pipe, attention_backend="auto")()
    picture(pipe, joint_attention_kwargs={"log": log})
    assert log == [1, 2] and optimize.notes(pipe) == {}


@pytest.mark.parametrize(("spoil", "said"), [(lambda out: out * 1.02, []), (lambda out: out / 0, ["lossy_attention"])])
def test_a_lossy_backend_that_blackens_the_picture_says_so(install, spoil, said, caplog):
    install("sage", 1, spoil)
    pipe = short("wan")
    optimize.prepare(pipe, attention_backend="sage")()
    picture(pipe)
    assert codes(caplog) == said and backends(pipe) == {"sage"}


def test_a_backend_that_the_processors_ignore_says_so(caplog):
    optimize.prepare(short("pixart"), attention_backend="_native_math")()
    assert codes(caplog) == ["no_attention_backend"]


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("flesh", ValueError, "'flesh'; did you mean 'flash'"),
        ("_flash_3", ValueError, "_flash_3"),
        ("_flash_3", RuntimeError, "_flash_3"),  # as diffusers and release 2.1.0 raise
        (3, TypeError, "3"),
    ],
)
def test_bad_names_are_refused(name, error, message):
    with pytest.raises(error, match=message):
        optimize.prepare(short(), attention_backend=name)


def test_a_kernel_that_cannot_be_fetched_is_refused_by_name(monkeypatch):
    def offline(name):
        raise ConnectionError("no network")

    monkeypatch.setattr(internals, "load_attention_backend", offline)
    with pytest.raises(ValueError, match=r"attention_backend='flash'.*no network"):
        cache_dit.enable_cache(short(), attention_backend="flash")
