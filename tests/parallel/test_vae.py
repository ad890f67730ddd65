"""Each rank decodes or encodes some of the rows, and the result is that of one process."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.counters import counted
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import disable_parallelism, enable_parallelism
from cache_dit.parallel.comm import checksums
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.comm.sharded_tensor import gathered
from cache_dit.parallel.vae import model as vae
from cache_dit.parallel.vae.feature_maps import by_height
from tests.parallel import vaes
from tests.workflows.scenes import SCENES


def everyone():
    return RankGroup(torch.distributed.group.WORLD)


def written(x):
    x = x * 2
    x[:, :, 4] += 1
    x.narrow(2, 20, 30).neg_()
    return x.mul_(3)


WEIGHT = torch.linspace(-1, 1, 4 * 4 * 5 * 3).view(4, 4, 5, 3).sin()
OPERATIONS = {
    "a tall kernel": lambda x: F.conv2d(x, WEIGHT, padding=(2, 1)),
    "stride and dilation": lambda x: F.conv2d(x, WEIGHT, stride=2, padding=3, dilation=2),
    "uneven shards": lambda x: F.conv2d(F.pad(x, (0, 0, 40, 1), "replicate"), WEIGHT, padding=1),
    "reflection": lambda x: F.pad(x, (1, 1, 2, 2), "reflect"),
    "wrapping around": lambda x: F.pad(x, (1, 1, 2, 2), "circular"),
    "a norm far from zero": lambda x: F.group_norm(x + 30, 2),
    "nearest": lambda x: F.interpolate(x, size=(130, 7)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "patches": lambda x: x.reshape(2, 4, 13, 5, 6).permute(0, 3, 1, 2, 4).flatten(1, 2),
    "over the rows": lambda x: x - x.mean((2, 3), keepdim=True) + x.flip(2).cumsum(2),
    "over the channels": lambda x: torch.stack([x.sum(1), x[:, 0], x[None, :, -1][0]], 1),
    "a table of rows": lambda x: torch.arange(65.0)[:, None] - x,
    "writing": written,
    "numpy's words": lambda x: torch.concatenate([x, 2 * x], axis=2),
}


@pytest.mark.slow
def test_operations_on_rows_give_the_whole_tensors_result():
    x = torch.randn(2, 4, 65, 6, generator=torch.Generator().manual_seed(0))

    def work(rank):
        for name, operation in OPERATIONS.items():
            assert error(gathered(operation(by_height(x, everyone()))), operation(x)) < 1e-4, name
        for kernel, stride, padding, shift in itertools.product((1, 2, 3, 4), (1, 2, 3), (0, 1), (0, 1, 8)):
            shard, whole = (F.pad(each, (0, 0, shift, 2)) for each in (by_height(x, everyone()), x))
            settings = WEIGHT[:, :, :kernel], None, stride, padding
            assert error(gathered(F.conv2d(shard, *settings)), F.conv2d(whole, *settings)) < 1e-4, settings[2:]

    on_ranks(3, work)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name == "kl")) for name in vaes.VAES]
)
def test_each_vae_on_two_ranks_with_and_without_tiling(name):
    model, pixels = vaes.build(name, rows=7, columns=4)
    latents, encoding = counted(vaes.encode, model, pixels)
    expected = {vaes.encode: (pixels, latents, encoding)}
    expected[vaes.decode] = latents, *counted(vaes.decode, model, latents)
    tiled = copy.deepcopy(model)
    vaes.enable_tiling(tiled, vaes.VAES[name][2])
    narrow = {method: given[..., : given.shape[-1] // 2] for method, (given, *_) in expected.items()}
    tiles = {method: method(tiled, given) for method, given in narrow.items()}

    def work(rank):
        for each in (model, tiled):
            vae.shard(each, everyone())
        for method, (given, result, alone) in expected.items():
            for _ in range(5):  # on a busy machine gloo's thread can let go of a message late, which adds to the peak
                got, counts = counted(method, model, given)
                if not everyone().any(counts.peak >= 0.7 * alone.peak):
                    break
            assert type(got) is torch.Tensor and error(got, result) < 1e-4
            assert counts.convolutions < 0.6 * alone.convolutions and counts.peak < 0.7 * alone.peak
            assert error(method(tiled, narrow[method]), tiles[method]) < 1e-4

    on_ranks(2, work)


@pytest.mark.slow
def test_batches_in_bfloat16_and_fewer_rows_than_ranks():
    built = [vaes.build("cogvideox", 2, 2, batch=2), vaes.build("kl", 5, batch=2)]
    built[1] = built[1][0].bfloat16(), built[1][1].bfloat16()
    expected = [vaes.decode(model, vaes.encode(model, pixels)).float() for model, pixels in built]

    def work(rank):
        for (model, pixels), video, tolerance in zip(built, expected, (1e-4, 5e-2), strict=True):
            vae.shard(model, everyone())
            with torch.inference_mode():
                got = vaes.decode(model, vaes.encode(model, pixels))
            assert got.dtype == pixels.dtype and (got - video).norm() < tolerance * video.norm()

    on_ranks(3, work)


@pytest.mark.slow
def test_ranks_that_do_not_decode_hang_nobody(monkeypatch, caplog):
    run = SCENES["flux_img2img"]().given(num_inference_steps=2, output_type="pt")
    model, latents = run.pipe.vae, torch.randn(2, 1, reference.load_vae().config.latent_channels, 8, 8)
    latents[1] = latents[0]
    latents[1, 0, 0, 7, 2] += 0.005  # the least that two requests might differ by
    (picture, alone), before = counted(run), set(vars(model))
    with torch.no_grad():
        decoded = [counted(vaes.decode, model, each) for each in latents]

    def preview(pipe, step, timestep, tensors):
        assert torch.equal(vaes.decode(model, latents[0]), decoded[0][0])
        return {}

    def work(rank):
        enable_parallelism(run.pipe, vae=True)
        got, counts = counted(run, **{} if rank else {"callback_on_step_end": lambda *_: {}})
        assert error(got, picture) < 1e-4 and counts.convolutions < 0.6 * alone.convolutions
        got = run(**{"output_type": "latent"} if rank else {"callback_on_step_end": preview})
        assert rank or (error(got, picture) < 1e-4 and "by itself" not in caplog.text)

        assert torch.equal(vaes.decode(model, latents[rank]), decoded[rank][0])
        with monkeypatch.context() as patch:
            patch.setattr(vae, "_PATIENCE", (0.1, 0.1))
            assert rank or torch.equal(vaes.decode(model, latents[0]), decoded[0][0])
        assert rank or ("different values" in caplog.text and "Not every rank has called vae.decode" in caplog.text)
        torch.distributed.barrier()
        got, counts = counted(vaes.decode, model, latents[0])
        assert error(got, decoded[0][0]) < 1e-4 and counts.convolutions < 0.6 * decoded[0][1].convolutions

        twin = copy.deepcopy(model)
        disable_parallelism(run.pipe)
        assert set(vars(model)) == before
        assert rank or all(torch.equal(vaes.decode(each, latents[0]), decoded[0][0]) for each in (model, twin))

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
def test_ranks_that_round_differently_decode_together_and_other_weights_do_not(caplog):
    run = SCENES["flux_img2img"]().given(num_inference_steps=2, output_type="pt")
    model, latents = run.pipe.vae, torch.randn(1, reference.load_vae().config.latent_channels, 8, 8)
    (picture, alone), (decoded, decoding) = counted(run), counted(torch.no_grad()(vaes.decode), model, latents)

    def work(rank):
        def rounded(pipe, step, timestep, tensors):
            return {"latents": tensors["latents"].bfloat16().float()} if rank and step == pipe.num_timesteps - 1 else {}

        enable_parallelism(run.pipe, vae=True)
        got, counts = counted(run, callback_on_step_end=rounded)
        assert error(got, picture) < 1e-4 and counts.convolutions < 0.6 * alone.convolutions
        got, counts = counted(vaes.decode, model, latents * (1 + 1e-6 * rank))
        assert error(got, decoded) < 1e-4 and counts.convolutions < 0.6 * decoding.convolutions
        assert "by itself" not in caplog.text
        seen = []
        handle = rank and model.decoder.conv_in.register_forward_hook(lambda *call: seen.append(call[2].max().item()))
        assert torch.equal(vaes.decode(model, latents), decoded) and len(seen) == rank
        assert handle.remove() is None if rank else "A hook must see all of vae.decode" in caplog.text
        if rank:
            model.decoder.conv_act.forward = lambda x: x.tanh()
        assert torch.equal(vaes.decode(model, latents), decoded) == (not rank)
        vars(model.decoder.conv_act).pop("forward", None)
        model.decoder.conv_norm_out.eps *= 1 + 1e4 * rank
        assert torch.equal(vaes.decode(model, latents), decoded) == (not rank)
        model.decoder.conv_norm_out.eps = 1e-6
        checksums._SAMPLED_BYTES = 64  # as in a large VAE, of which a sample holds little
        model.decoder.conv_out.weight.data[0, 1, 0, 1] += rank
        assert torch.equal(vaes.decode(model, latents), decoded) == (not rank)
        assert rank or "different values or weights" in caplog.text

    on_ranks(2, work, timeout=30)


def test_a_pipeline_without_a_vae_is_refused():
    with pytest.raises(ValueError, match="vae=True needs a pipeline with a VAE, and Identity has none"):
        enable_parallelism(torch.nn.Identity(), vae=True)
    with pytest.raises((TypeError, ValueError), match=r"vae must be .*'yes'"):
        enable_parallelism(torch.nn.Identity(), vae="yes")
