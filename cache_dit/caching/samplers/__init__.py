"""The dial for sampler functions, as k-diffusion and ComfyUI have them."""
