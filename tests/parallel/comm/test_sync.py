"""An error on one rank is an error on all, and the next request is served."""

import asyncio
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit import hooks
from cache_dit.parallel.comm import sync
from tests.parallel import cases


def picture(pipe, **changes):
    tokens, pooled, *_ = reference.embeddings(0, 1, "cpu")
    call = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"} | changes
    return pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, generator=torch.manual_seed(0), **call).images


def fail(*_):
    raise OSError("disk full")


def cancel():
    raise asyncio.CancelledError  # not an Exception


def test_an_error_in_a_callback_the_vae_or_a_hook_names_its_rank_and_the_next_request_is_served():
    pipe = reference.load("flux")
    expected = picture(pipe)

    def work(rank):
        cache_dit.enable_parallelism(pipe)
        raises = pytest.raises(OSError) if rank else pytest.raises(RuntimeError, match=r"rank 1 .*OSError: disk full")
        for last in (0, 1):

            def callback(_pipe, step, *_, last=last):
                return fail() if rank and step == last else {}

            with raises:
                picture(pipe, callback_on_step_end=callback)
        for module in (pipe.vae.decoder, pipe.transformer, pipe.transformer.transformer_blocks[1].ff):
            handle = module.register_forward_pre_hook(fail if rank else lambda *_: None)
            with raises:
                picture(pipe)
            handle.remove()
        with pytest.raises(asyncio.CancelledError) if rank else pytest.raises(RuntimeError, match=r"rank 1 .*Cancel"):
            picture(pipe, callback_on_step_end=lambda *_: cancel() if rank else {})
        with pytest.raises(ValueError, match="different shapes or settings"):  # one rank stops early
            picture(pipe, callback_on_step_end=lambda pipe, *_: setattr(pipe, "_interrupt", bool(rank)) or {})
        assert error(picture(pipe), expected) < 1e-4

    on_ranks(2, work, timeout=20)


def test_an_error_in_a_block_of_every_rank_leaves_them_usable():
    model, inputs = cases.CASES["wan"]()
    expected = model(**inputs)

    def work(rank):
        cache_dit.enable_parallelism(model)(**inputs)
        for _ in range(2):
            model.blocks[1].ffn.net[0].gelu = fail
            with pytest.raises(OSError, match="disk full"):
                model(**inputs)
            del model.blocks[1].ffn.net[0].gelu
            assert error(model(**inputs), expected) < 1e-5

    on_ranks(2, work, timeout=20)


@pytest.mark.slow
def test_an_error_in_one_ranks_block_ends_the_job_within_the_timeout_and_says_so():
    model, inputs = cases.CASES["wan"]()

    def work(rank):
        cache_dit.enable_parallelism(model)(**inputs)
        dist.barrier()  # the slow part is over, so a group with a short timeout can take over
        group = hooks.attached(model, hooks.HookOrder.PARALLEL).group
        group.process_group, sync._GRACE = dist.new_group(timeout=timedelta(seconds=3)), 0.5
        if rank:
            torch.nn.functional.gelu = lambda x, gelu=torch.nn.functional.gelu, **options: (
                fail() if x.shape[-1] == model.config.ffn_dim else gelu(x, **options)
            )
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"rank 1 failed .* restart the job.*OSError: disk full"):
                model(**inputs)
        dist.barrier()

    on_ranks(2, work, timeout=30)


def test_ignored_settings_are_named_once(caplog):
    model, inputs = cases.CASES["wan"]()
    config = cache_dit.ParallelismConfig(ring_size=2, ulysses_async=True, ring_rotate_method="allgather")

    def work(rank):
        cache_dit.enable_cache(model, parallelism_config=config)
        model(**inputs), model(**inputs)
        return [caplog.text.count(name) for name in ("ulysses_async", "ring_rotate_method")]

    assert on_ranks(2, work)[0] == [1, 1]
