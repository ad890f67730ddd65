"""What ranks compare: the bits of inputs and weights, and what kernels computed within a tolerance."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import cache_dit
from benchmarks.launch import error, on_ranks
from benchmarks.models import reference
from cache_dit.parallel.comm import checksums, sync
from cache_dit.parallel.comm.checksums import checksum, weights_checksum
from cache_dit.parallel.comm.group import RankGroup
from tests.parallel import cases
from tests.workflows import scenes


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def nudged(x, index=-1):
    """`x` with one bit changed."""
    x = x.clone()
    x.view(-1).view(torch.uint8)[index * x.element_size()] ^= 1
    return x


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int8])
def test_a_checksum_depends_on_every_bit_and_on_their_order_but_not_on_the_layout(dtype):
    values = 10 * noise(7, 9)  # torch 2.6 cannot index float8
    x, *others = (y.to(dtype) for y in (values, values[[1, 0, *range(2, 7)]], values[:, [1, 0, *range(2, 9)]]))
    others += [nudged(x, index) for index in range(63)]
    assert len({checksum([each]) for each in (x, *others)}) == 66
    assert checksum([x.T.contiguous().T]) == checksum([x]) and checksum([x[1:]]) == checksum([x[1:].clone()])
    assert checksum([x.flatten()[::2]]) == checksum([x.flatten()[::2].clone()])
    assert checksum([x[0], x[1]]) != checksum([x[1], x[0]])


def test_signs_masks_pictures_and_seeds_do_not_cancel():
    x, mask = noise(2, 8).double(), torch.eye(64, dtype=torch.bool)
    values = [x, -x, x[:1, 0], mask, mask.flip(0), torch.tensor(1.0), torch.empty(0)]
    values += [np.zeros(3), np.ones(3), Image.new("L", (2, 2), 1), Image.new("L", (2, 2), 2)]
    values += [torch.Generator().manual_seed(seed) for seed in range(2)]
    assert len({checksum([value]) for value in values}) == len(values)


def test_the_sums_that_a_gpu_sends_to_the_host_depend_on_every_bit_and_on_their_order():
    x = noise(2, checksums._CHUNK)
    values = [x, -x, x.flip(0), x.flip(1), x.double(), -x.double(), nudged(x), nudged(x, 0)]
    values = [each.view(-1).view(torch.uint8) for each in values]
    sums = [checksums._keyed_sums(data).tolist() for data in (*values, values[0][1:], values[0][1:].clone())]
    assert len({*map(tuple, sums)}) == len(sums) - 1 and sums[-1] == sums[-2]


def test_large_weights_are_read_again_only_when_they_change(monkeypatch):
    monkeypatch.setattr(checksums, "_SAMPLED_BYTES", 256)
    weights, known, read = [torch.nn.Parameter(noise(64, 64), False) for _ in range(3)], {}, []
    seen = [weights_checksum(weights, known)]
    monkeypatch.setattr(
        checksums,
        "checksum",
        lambda values: read.append(sum(x.numel() for x in values if torch.is_tensor(x))) or checksum(values),
    )
    assert weights_checksum(weights, known) == seen[0] and sum(read) < 100
    weights[1][5, 7] += 1e-6
    seen.append(weights_checksum(weights, known))
    assert 4096 < sum(read) < 4096 + 200
    weights[2].data *= 1.001  # as peft fuses a LoRA
    assert len({*seen, weights_checksum(weights, known)}) == 3


def test_computed_values_may_differ_by_rounding_and_by_nothing_else():
    x, mask = noise(2, 61, 64), torch.tensor([0, 0, -torch.inf])
    changes = [x.roll(61), x + 0.1, 1.05 * x, x.flip(0), torch.cat([x[:, :60], -x[:, 60:]], 1)]
    other = [(x.to(dtype), y.to(dtype)) for y in changes for dtype in (torch.float32, torch.bfloat16)]
    other += [(mask, mask.flip(0)), (mask == 0, mask != 0), (torch.tensor(999), torch.tensor(990)), (x, x[:1])]

    def work(rank):
        group = RankGroup(torch.distributed.group.WORLD)
        rounded = [x * (1 + rank * 1e-4), mask, mask == 0, x[:0], torch.tensor(1), x.to(torch.complex64)]
        sync.assert_in_sync(group, "", rounded)
        for pair in other:
            with pytest.raises(ValueError, match="the ranks were given different"):
                sync.assert_in_sync(group, "", [*rounded, pair[rank]])

    on_ranks(2, work, timeout=30)


def test_a_pipeline_refuses_one_other_bit_in_an_input_or_a_weight():
    pipe = reference.load("flux")
    tokens, pooled, *_ = reference.embeddings(0, 1, "cpu")

    def picture(tokens=tokens):
        call = {"height": 32, "width": 32, "num_inference_steps": 1, "generator": torch.Generator().manual_seed(0)}
        return pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, output_type="latent", **call).images

    expected, weight = picture(), pipe.transformer.proj_out.weight

    def work(rank):
        cache_dit.enable_parallelism(pipe)
        with pytest.raises(ValueError, match="different values, and would make"):
            picture(nudged(tokens, 5) if rank else tokens)
        for target in (weight, weight.data):
            before = weight.clone()
            target.copy_(nudged(before, 5) if rank else before)
            with pytest.raises(ValueError, match="different values in their weights"):
                picture()
            weight.data.copy_(before)  # which torch does not count, so the remembered checksum is out of date
            assert error(picture(), expected) < 1e-4

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
def test_text_encoders_are_compared_only_where_they_are_used():
    pipe = diffusers.DiffusionPipeline.from_pretrained(reference.FLUX)
    call = {"height": 32, "width": 32, "num_inference_steps": 1, "max_sequence_length": 8, "output_type": "latent"}

    def work(rank):
        tokens, pooled, _ = pipe.encode_prompt("a boot", None, max_sequence_length=8)
        cache_dit.enable_parallelism(pipe)
        pipe.text_encoder_2.shared.weight[0, 0] += rank
        with pytest.raises(ValueError, match="different values in their weights"):
            pipe("a boot", **call)
        pipe.text_encoder_2 = None if rank else pipe.text_encoder_2
        pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, **call)
        pipe.transformer.proj_out.bias[0] += rank
        with pytest.raises(ValueError, match="different values in their weights"):
            pipe(prompt_embeds=tokens, pooled_prompt_embeds=pooled, **call)

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
def test_a_controlnet_and_the_scheduler_are_compared_too():
    scene = scenes.flux_controlnet().given(num_inference_steps=2)

    def work(rank):
        pipe = cache_dit.enable_parallelism(scene.pipe)
        own = pipe.scheduler
        pipe.scheduler = type(own).from_config(own.config, shift=own.config.shift + 1e-6 * rank)
        with pytest.raises(ValueError, match="different shapes or settings"):
            scene()
        pipe.scheduler = type(own).from_config(own.config) if rank else own
        scene()
        pipe.controlnet.x_embedder.bias[0] += 1e-6 * rank
        with pytest.raises(ValueError, match="different values in their weights"):
            scene()

    on_ranks(2, work, timeout=30)


def test_a_bare_model_takes_rounding_in_bfloat16_but_not_another_word():
    model, inputs = cases.CASES["wan"]()
    model.bfloat16()
    inputs = cache_dit.trees.map_tensors(lambda _, x: x.bfloat16(), inputs)
    text = (3 + noise(1, 512, 16)).bfloat16()  # so long that one word changes it by under 3%

    def work(rank):
        cache_dit.enable_parallelism(model)
        rounded, reworded = (text * (1 + rank * 2**-8 * noise(1, 512, 16))).bfloat16(), text.clone()
        reworded[0, [0, rank]] = reworded[0, [rank, 0]]  # which keeps every sum
        outputs = [model(**inputs | {"encoder_hidden_states": each}) for each in (text, rounded)]
        assert error(*outputs) < 5e-2
        with pytest.raises(ValueError, match="different values"):
            model(**inputs | {"encoder_hidden_states": reworded})

    on_ranks(2, work, timeout=30)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"ulysses_size": 2}, {"cfg_size": 2}], ids=str)
def test_a_bare_model_notices_weights_that_one_rank_loads_later(sizes):
    model, inputs = cases.CASES["wan"]()
    expected, weights = model(**inputs), {name: x.clone() for name, x in model.state_dict().items()}

    def work(rank):
        cache_dit.enable_parallelism(model, **sizes)(**inputs)
        assert not rank or model.load_state_dict(weights | {"proj_out.bias": weights["proj_out.bias"] + 1e-3})
        for _ in range(2):
            with pytest.raises(ValueError, match="different values in their weights"):
                model(**inputs)
        assert not rank or model.load_state_dict(weights)
        assert error(model(**inputs), expected) < 1e-5

    on_ranks(2, work, timeout=30)
