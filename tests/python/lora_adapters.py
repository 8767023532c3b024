"""Seeded LoRA adapters, saved by PEFT, and PEFT's merged model as their judge."""

import peft
import torch
import transformers

from support import with_softcap

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EVERY_PROJECTION = r".*\.(self_attn|linear_attn|mlp|mlp\.shared_expert)\.(\w+_proj|in_proj_\w+)"

# In Qwen3's mixture, PEFT takes any name of the MLP to mean the experts too. It cannot wrap Gemma 4's vision tower.
LIMITS = {"qwen3_moe": {"target_modules": ATTENTION}, "gemma4": {"exclude_modules": r".*vision_tower.*"}}

# Arguments of peft.LoraConfig. No rank is above 16.
KINDS = {
    "all": {"r": 16, "lora_alpha": 8, "target_modules": EVERY_PROJECTION},
    "rslora": {"r": 3, "lora_alpha": 2, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "r": 4,
        "lora_alpha": 4,
        "target_modules": EVERY_PROJECTION,
        "rank_pattern": {"k_proj": 11, r"layers\.1\..*\.(gate|down)_proj": 1},
        "alpha_pattern": {"o_proj": 7, "layers.0.mlp.up_proj": 0.5},
    },
    "one_layer": {"r": 8, "lora_alpha": 16, "target_modules": ATTENTION, "layers_to_transform": [1]},
}


def open_base(checkpoint, dtype=torch.float32):
    """As the class that saved it, so that a multimodal model's adapter has its prefixes."""
    (architecture,) = transformers.AutoConfig.from_pretrained(checkpoint).architectures
    return with_softcap(getattr(transformers, architecture).from_pretrained(checkpoint, dtype=dtype))


def save_adapter(folder, checkpoint, kind="all", *, seed=0, dtype=torch.float32, deviation=0.05, **changes):
    """`changes` replace arguments of the kind. B is random too, since PEFT's zeros would change no answer."""
    base = open_base(checkpoint)
    settings = KINDS[kind] | LIMITS.get(base.config.model_type, {}) | changes
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            values = deviation * torch.randn(parameter.shape, generator=generator)
            parameter.data = values.bfloat16().to(dtype)  # So that every dtype starts from the same weights.
    model.save_pretrained(folder)
    return folder


def open_adapted(checkpoint, adapter, device="cpu", dtype="float32"):
    """PEFT's model with the adapter beside the weights."""
    return peft.PeftModel.from_pretrained(open_base(checkpoint, getattr(torch, dtype)), adapter).to(device).eval()


def open_merged(checkpoint, adapter, device="cpu"):
    """The float32 judge, as `support.open_judge` gives for a base model."""
    return open_adapted(checkpoint, adapter, device).merge_and_unload()
