"""Count one rank's convolutions and peak memory in full-size VAEs, as fractions of one process's.

python -m benchmarks.parallel.vae [--ranks 2 4] [--tiling] [NAME ...]

The tensors are fake: they have shapes and no values, and nothing is sent. So it needs no weights and little memory.
The peak is the bytes of live tensors, less the weights, the input and a kernel's own workspace. The rank is the last,
which has the most rows.
"""

import argparse
import functools

import diffusers
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.counters import counted
from cache_dit import hooks
from cache_dit.parallel.comm.group import RankGroup
from cache_dit.parallel.vae import model as sharded

FLUX = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
FLUX |= {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "latent_channels": 16, "sample_size": 1024}
VAES = {  # class, config, and the size of the pixels
    "flux": ("AutoencoderKL", FLUX, (1024, 1024)),
    "qwen_image": ("AutoencoderKLQwenImage", {}, (1, 1328, 1328)),
    "wan": ("AutoencoderKLWan", {}, (81, 720, 1280)),
    "hunyuan_video": ("AutoencoderKLHunyuanVideo", {}, (33, 544, 960)),
    "ltx": ("AutoencoderKLLTXVideo", {}, (161, 480, 704)),
    "cogvideox": ("AutoencoderKLCogVideoX", {}, (49, 480, 720)),
}


def counts(name, ranks, tiling):
    """Of decoding and of encoding."""
    cls, config, size = VAES[name]
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    group = RankGroup(dist.group.WORLD)
    group.device = torch.device("cpu")
    with FakeTensorMode(), torch.no_grad():
        vae = getattr(diffusers, cls)(**config).eval()
        if tiling:
            vae.enable_tiling()
        handler = functools.partial(sharded.run_sharded, group) if ranks > 1 else None
        with hooks.scoped(hooks.HookOrder.PARALLEL, {vae.encoder: handler, vae.decoder: handler}):
            encoded, encoding = counted(vae.encode, torch.empty(1, 3, *size))
            _, decoding = counted(vae.decode, encoded.latent_dist.mode())
    dist.destroy_process_group()
    return decoding, encoding


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(VAES), metavar="NAME", help=", ".join(VAES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2])
    parser.add_argument("--tiling", action="store_true")
    args = parser.parse_args()
    for name in args.names:
        alone = counts(name, 1, args.tiling)
        for ranks in args.ranks:
            for method, one, each in zip(("decode", "encode"), alone, counts(name, ranks, args.tiling), strict=True):
                print(
                    f"{name} {method} on {ranks} ranks: {each.convolutions / one.convolutions:.2f} of the convolutions,"
                    f" {each.peak / one.peak:.2f} of {one.peak / 2**30:.1f} GiB,"
                    f" {each.collectives.total()} collectives",
                    flush=True,
                )


if __name__ == "__main__":
    main()
