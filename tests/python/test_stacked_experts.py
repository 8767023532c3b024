"""Quantised checkpoints that hold all of a layer's experts in a few tensors."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from checkpoint_edits import assert_refused, edit_tensors, fingerprint, stack_experts
from gemmas import save_gemma
from hybrids import save_hybrid
from quantized_checkpoints import FP8, SCHEMES, CompressedTensors, Groups, quantize
from support import assert_right_in_float32, edit_json, generate, open_judge, open_llm, random_prompts, save_checkpoint

EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 4}
    return save_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3_moe", num_hidden_layers=2, head_dim=64, **sizes)


def stacked(model):
    folder = shutil.copytree(model.folder, model.folder.with_name("stacked"))
    edit_tensors(folder, stack_experts)
    assert not any(".experts.0." in name for name in load_file(folder / "model.safetensors"))
    return folder


@pytest.mark.parametrize("scheme", ["w4a16", "w4a16-zeros", "w8a16", "fp8-channel", "fp8-block", "qwen-fp8"])
def test_stacking_changes_no_bit(plain, tmp_path, scheme):
    model = quantize(plain, tmp_path, SCHEMES[scheme])
    assert fingerprint(stacked(model)) == fingerprint(model.folder)


@pytest.mark.parametrize(("save", "kind"), [(save_gemma, "4-experts"), (save_hybrid, "qwen3_5_moe")])
def test_other_families_agree_with_transformers_on_two_ranks(tmp_path, save, kind):
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    source = save(tmp_path / "plain", kind, **dict.fromkeys(sizes, 96), head_dim=64)
    model = quantize(source, tmp_path, CompressedTensors({"num_bits": 4, "group_size": 32}))
    llm = open_llm(stacked(model), dtype="float32", tensor_parallel_size=2)
    assert_right_in_float32(open_judge(model.judge), generate(llm, random_prompts(3, 90)))


@pytest.mark.parametrize(("scheme", "dtype"), [("w4a16", torch.int64), ("w8a16", torch.int32)])
def test_a_stack_may_repeat_its_shape(plain, tmp_path, scheme, dtype):
    model = quantize(plain, tmp_path, SCHEMES[scheme])
    folder = stacked(model)
    shapes = {f"{EXPERTS}.gate_up_proj_shape": [4, 256, 256], f"{EXPERTS}.down_proj_shape": [4, 256, 128]}
    edit_tensors(
        folder,
        lambda tensors: tensors.update({name: torch.tensor(sizes, dtype=dtype) for name, sizes in shapes.items()}),
    )
    assert fingerprint(folder) == fingerprint(model.folder)


@pytest.mark.parametrize(
    ("tensor", "change", "cause"),
    [
        ("gate_up_proj_packed", None, ["gate_up_proj", "is missing"]),
        ("down_proj_scale", None, ["experts.0.gate_proj is not quantised as the other two"]),
        ("gate_up_proj_packed", lambda words: words.mT.contiguous(), ["gate_up_proj_packed has shape"]),
        ("gate_up_proj_packed", lambda words: words.view(torch.uint8), ["gate_up_proj_packed is U8"]),
        ("gate_up_proj_packed", lambda words: words[:3], ["experts.3.gate_proj.weight_packed is missing"]),
        ("gate_up_proj_scale", lambda scales: scales[:, 1:].contiguous(), ["gate_up_proj_scale", "not a stack"]),
        ("down_proj_scale", lambda scales: scales.flatten(1), ["down_proj_scale", "not a stack"]),
        ("down_proj_scale", lambda scales: scales.repeat(2, 1, 1), ["down_proj_scale", "gives no use"]),
        ("down_proj_shape", lambda _: torch.tensor([4, 128, 256]), ["down_proj_shape says [4, 128, 256]"]),
        ("down_proj_g_idx", lambda _: torch.zeros(4, 128, dtype=torch.int32), ["down_proj_g_idx has no place"]),
        ("down_proj_global_scale", lambda _: torch.ones(4), ["down_proj_global_scale is a quantisation scale"]),
        ("1.down_proj.weight_scale", lambda _: torch.ones(256, 1), ["both by itself and within"]),
    ],
)
def test_a_bad_stack_is_refused_by_name(plain, tmp_path, tensor, change, cause):
    name = f"{EXPERTS}.{tensor}"
    folder = stacked(quantize(plain, tmp_path, SCHEMES["w4a16"]))
    edit_tensors(folder, lambda all: all.update({name: change(all.get(name))}) if change else all.pop(name))
    assert_refused(folder, *cause)


def test_a_block_may_not_span_a_gate_and_its_up(plain, tmp_path):
    scheme = CompressedTensors(FP8 | {"strategy": "block", "block_structure": [80, 128]})  # 4 blocks either way.
    assert_refused(stacked(quantize(plain, tmp_path, scheme)), "gate_up_proj_scale stacks", "not whole blocks of 80")


def test_a_stack_may_have_a_group_of_its_own(plain, tmp_path):
    """The other group's blocks do not divide an expert."""
    model = quantize(plain, tmp_path, Groups({"Linear": "fp8-weights", r"re:.*experts\..*_proj$": "w4a16"}))
    folder = stacked(model)
    named_as_stacks = Groups({"Linear": "fp8-weights", r"re:.*experts\.(gate_up|down)_proj$": "w4a16"})
    edit_json(folder / "config.json", quantization_config=named_as_stacks.config)
    assert fingerprint(folder) == fingerprint(model.folder)
