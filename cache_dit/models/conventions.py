"""What we guess from the names of a model's arguments and parts, and of a pipeline's.

`register(cls, arguments=...)` overrides the guesses about a model's arguments. The names of the layers that stay
unquantised are a setting, so they are in `QuantizeConfig`.
"""

import functools
import re
from collections.abc import Mapping

ROLES = ("time", "control", "prompt", "scale", "condition")  # of an argument; one that fits no pattern is a condition
HEAD_COUNTS = ("heads", "num_heads", "n_heads")  # attributes of an attention module

_PATTERNS = {
    # Arguments of a denoiser. "scale" also picks the attributes of a pipeline that weigh its CFG branches.
    "time": r"t|(\w+_)?(timesteps?|time|sigmas?)(_r|_next)?",
    "timestep": r"t|timesteps?",  # among several "time" arguments, these and then the next are the model's own
    "bare_time": r"time|sigmas?",
    "control": (  # computed from the latents
        r".*controlnet_((\w+_)?samples|hidden_states|residuals?)|(down|mid)_(intra)?block_additional_residuals?"
    ),
    "prompt": r".*(encoder_hidden_states|prompt|pooled|text|cap_feats).*",
    "scale": r".*scale.*",
    "mask": r".*mask.*",
    "state": r".*(cache|past_key).*",  # the model may write into it
    # Attention processors that treat the samples of a batch differently.
    "cross_branch": r"PAG.*|CrossFrame.*",
    # Arguments of a block.
    "text_stream": r"(.*_)?(txt|text|encoder|context|und|cap|caption|cond|prompt)(_.*)?",
    # Arguments of a pipeline's call.
    "negative": r"negative_.*",
    "prompt_text": r".*(negative_prompt|prompt_\d)",
    "callback": r"callback.*",
    "per_rank": r"(output_type|return_dict|callback).*",  # often only the first rank decodes and shows progress
    # Components of a pipeline.
    "denoiser": r"(\w+_)?(transformer|unet)(_\d+)?|prior",
    "vae": r"(\w+_)?vae(_\d+)?",
    "text_encoder": r"text_encoder.*|mllm",
    "controlnet": r".*controlnet.*",
    "scheduler": r".*scheduler.*",
    "vae_setting": r"(use|tile)_.*",
    # Submodules. Lists whose names differ only by a "stack_part" word form one stack. Any other word (refiner, vace,
    # text) marks a side stack, which works on other tokens and always runs.
    "stack_part": r"single|double|dual|joint|stream|spatial|temporal|early|mid|middle|late|in|out|down|up|\d*",
    "attention": r"(?i).*att(n|ention).*",
    "output_head": r"\w*(out|final)(?!\w*norm)(?!.*adaLN).*",
    # Model classes, where cache-dit's settings count in another way. A model's lists of blocks usually join into one
    # stack, but in these each list decides for itself, or only the last is cached.
    "separate_lists": r"(Boogu|Bria|Chroma|Flux2|HiDream|HunyuanImage|HunyuanVideo|LongCatImage|OvisImage).*",
    "last_list": r"AuraFlow.*",
    "flux": r"Flux.*",
    "guided": (  # a bare model is taken to be called twice a step, unless its timestep moves on at once
        r"(Boogu|Chroma|ChronoEdit|CogView4|Cosmos|GlmImage|Helios|HunyuanImage|HunyuanVideo15|JoyImage|Kandinsky5"
        r"|Krea2|LongCatImage|OvisImage|QwenImage|SkyReelsV2|Wan).*"
    ),
}


def matches(kind: str, name: object, declared: Mapping[str, str] | None = None) -> bool:
    """Whether `name` stands for this kind of thing. A role in `declared` overrides the name's spelling."""
    if declared and name in declared:
        return declared[str(name)] == kind
    return _fits(kind, str(name))


@functools.lru_cache(4096)
def _fits(kind: str, name: str) -> bool:
    return re.fullmatch(_PATTERNS[kind], name) is not None
