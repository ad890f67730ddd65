"""Peak memory of one transformer call on each rank, beside one process's: the bytes of live tensors, less weights.

python -m benchmarks.parallel.memory [--ranks 2 4] [--side 48]

The models are narrow ones with two blocks, on gloo. The first call includes the trial runs. A kernel's own workspace is
not counted.
"""

import argparse
import functools
import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cache_dit
from benchmarks.launch import LAYOUTS, error, on_ranks
from benchmarks.models import zoo
from cache_dit import trees


class LiveBytes(TorchDispatchMode):
    """Counts the storages that are made inside it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.storages, self.live, self.peak, self.largest = weakref.WeakSet(), 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = [x.untyped_storage() for x in trees.tensors((args, kwargs)).values()]
        for x in trees.tensors(result).values():
            storage = x.untyped_storage()
            if storage not in self.storages and storage not in given:
                self.storages.add(storage)
                self.add(storage.nbytes())
                self.largest = max(self.largest, x.numel())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def built(name, **config):
    entry = (zoo.MODELS | zoo.BEYOND)[name]
    return zoo.build(name, entry | {"config": entry["config"] | config})


def wan(side):
    model, inputs = built(
        "WanTransformer3DModel", num_layers=2, num_attention_heads=8, ffn_dim=256, rope_max_seq_len=side
    )
    return model, inputs | {"hidden_states": torch.randn(1, 4, 1, 2 * side, 2 * side)}


def wan_custom_processor(side):
    model, inputs = wan(side)
    model.set_attn_processor(type("Custom", (type(model.blocks[0].attn1.processor),), {})())
    return model, inputs


def flux(side):
    model, inputs = built("FluxTransformer2DModel", num_layers=1, num_single_layers=1, num_attention_heads=8)
    return model, inputs | {"hidden_states": torch.randn(1, side**2, 4), "img_ids": torch.rand(side**2, 3)}


def hunyuan_video_15(side):
    """Its processor turns a padding mask into an N x N one."""
    model, inputs = built("HunyuanVideo15Transformer3DModel", num_layers=2, num_attention_heads=4)
    return model, inputs | {"hidden_states": torch.randn(*inputs["hidden_states"].shape[:2], 1, side, side)}


def measure(model, inputs):
    """The output and its `LiveBytes`. The garbage collector is off, so that a reference cycle shows."""
    gc.disable()
    try:
        with LiveBytes() as memory:
            return model(**inputs), memory
    finally:
        gc.enable()


def peaks(model, inputs, expected, layout, rank):
    """Of the first call and the second."""
    cache_dit.enable_parallelism(model, *layout)
    (output, first), (_, second) = measure(model, inputs), measure(model, inputs)
    assert error(output, expected) < 1e-4
    return first.peak, second.peak


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", nargs="+", type=int, choices=LAYOUTS, default=[2, 4])
    parser.add_argument("--side", type=int, default=48, help="the image has this many tokens, squared")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for make in (wan, flux, hunyuan_video_15, wan_custom_processor):
        model, inputs = make(args.side)
        expected, alone = measure(model, inputs)
        print(f"{make.__name__}: {alone.peak / 2**20:.1f} MiB in one process")
        for size in args.ranks:
            for layout in ((size, 1), (1, size)):
                found = on_ranks(size, functools.partial(peaks, model, inputs, expected, layout))
                first, later = (max(calls) / alone.peak for calls in zip(*found, strict=True))
                print(f"  Ulysses {layout[0]} x ring {layout[1]}: first call {first:.2f} of that, later {later:.2f}")


if __name__ == "__main__":
    main()
