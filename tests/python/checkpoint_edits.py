"""Changes a saved checkpoint, and checks what Tenon then makes of it."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import tenon
from support import assert_right_in_float32, generate, open_judge, open_llm, random_prompts, scores

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def fingerprint(model, dtype="float32", **options):
    return scores(generate(open_llm(model, dtype=dtype, **options), random_prompts(200))[0]).tolist()


def assert_right(folder, device="cpu", **options):
    llm = open_llm(folder, device, dtype="float32", max_num_batched_tokens=100, **options)
    assert_right_in_float32(open_judge(folder), generate(llm, random_prompts(66, 250)))


def assert_refused(folder, *parts):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, parts))):
        tenon.LLM(folder, device="cpu")


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def stack_experts(tensors):
    """Joins the tensors of each layer's experts, and leaves out their shapes."""
    for name in list(tensors):
        if first := re.fullmatch(r"(.*experts)\.0\.(gate|down)_proj\.weight(.*)", name):
            parent, kind, suffix = first.groups()
            kinds = ["gate", "up"] if kind == "gate" else ["down"]
            experts = []
            while f"{parent}.{len(experts)}.{kind}_proj.weight{suffix}" in tensors:
                parts = [tensors.pop(f"{parent}.{len(experts)}.{one}_proj.weight{suffix}") for one in kinds]
                experts.append(torch.cat(parts))
            if suffix != "_shape":
                tensors[f"{parent}.{'_'.join(kinds)}_proj{suffix}"] = torch.stack(experts)
