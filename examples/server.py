"""A small server that batches requests step by step. Each request has the dial in a scheduler of its own.

python examples/server.py

It serves three prompts with the demo's small FLUX, on the CPU. For another model, give `Server` another function.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxPipeline

import cache_dit

Row = tuple[torch.Tensor, ...]  # one request's latents, timestep and conditioning, each with a batch axis


class Server:
    """`model(latents, timesteps, *conditioning)` gives a batch's guided output. `settings` go to `wrap_scheduler`."""

    def __init__(self, model: Callable[..., torch.Tensor], scheduler: Any, max_batch: int = 8, **settings: Any) -> None:
        self.model = torch.no_grad()(model)
        self.scheduler, self.max_batch, self.settings = scheduler, max_batch, settings
        self.waiting: dict[asyncio.Future[torch.Tensor], Row] = {}
        self.worker: asyncio.Task[None] | None = None

    async def generate(self, latents: torch.Tensor, steps: int, *conditioning: torch.Tensor) -> torch.Tensor:
        """Denoise one request. Cancel the task to drop it."""
        scheduler = cache_dit.wrap_scheduler(self.scheduler, **self.settings)
        scheduler.set_timesteps(steps, device=latents.device)
        for t in scheduler.timesteps:
            output = await self.predict(latents, t[None], *conditioning) if scheduler.needs_model else None
            latents = scheduler.step(output, t, latents).prev_sample
        return latents

    def predict(self, *row: torch.Tensor) -> asyncio.Future[torch.Tensor]:
        future = asyncio.get_running_loop().create_future()
        self.waiting[future] = row
        if self.worker is None or self.worker.done():
            self.worker = asyncio.create_task(self.work())
        return future

    async def work(self) -> None:
        while batch := self.next_batch():
            try:
                outputs = await asyncio.to_thread(self.model, *map(torch.cat, zip(*batch.values(), strict=True)))
                for future, output in zip(batch, outputs, strict=True):
                    if not future.cancelled():
                        future.set_result(output[None])
            except Exception as error:  # such as running out of memory; the other requests go on
                for future in batch:
                    if not future.done():
                        future.set_exception(error)
            await asyncio.sleep(0)  # those requests now take their skipped steps, and queue again

    def next_batch(self) -> dict[asyncio.Future[torch.Tensor], Row]:
        """The oldest row, and those of its shapes. Their timesteps may differ."""
        self.waiting = {future: row for future, row in self.waiting.items() if not future.cancelled()}
        shapes = {future: [tensor.shape for tensor in row] for future, row in self.waiting.items()}
        alike = [future for future in shapes if shapes[future] == next(iter(shapes.values()))]
        return {future: self.waiting.pop(future) for future in alike[: self.max_batch]}


async def main() -> None:
    pipe = FluxPipeline.from_pretrained(Path(cache_dit.__file__).parent / "cli" / "demo_pipeline")
    channels = pipe.transformer.config.in_channels // 4

    def noise(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        return pipe.prepare_latents(1, channels, 32, 32, torch.float32, "cpu", torch.Generator().manual_seed(seed))

    def flux(latents: torch.Tensor, t: torch.Tensor, text: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        print(f"a batch at timesteps {t.round().tolist()}")
        ids = {"img_ids": noise(0)[1], "txt_ids": torch.zeros(text.shape[1], 3)}
        return pipe.transformer(latents, text, pooled, t / 1000, **ids).sample

    async def request(prompt: str, steps: int) -> None:
        with torch.no_grad():
            text, pooled, _ = pipe.encode_prompt(prompt, None, max_sequence_length=8)
        latents = await server.generate(noise(steps)[0], steps, text, pooled)
        print(f"{prompt}: {steps} steps done; latents of shape {tuple(latents.shape)}, for the VAE")

    server = Server(flux, pipe.scheduler, speedup=3, min_computed_steps=6)
    await asyncio.gather(request("a red boot on sand", 28), request("a blue bag on snow", 20), request("a coat", 8))


if __name__ == "__main__":
    asyncio.run(main())
