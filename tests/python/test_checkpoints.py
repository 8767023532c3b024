"""Checkpoints in their ordinary forms load alike, and broken ones are refused by name."""

import json
import re
import struct

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import tenon
from support import (
    LLAMA3_ROPE,
    assert_right_in_float32,
    edit_json,
    generate,
    open_judge,
    open_llm,
    random_prompts,
    scores,
)

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


def fingerprint(folder):
    return scores(generate(open_llm(folder, dtype="float32"), random_prompts(200))[0]).tolist()


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_header(folder, change):
    content = (folder / "model.safetensors").read_bytes()
    end = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.loads(content[8:end])
    change(header)
    encoded = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + content[end:])


def assert_refused(folder, *parts):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, parts))):
        tenon.LLM(folder, device="cpu")


def test_rope_settings_read_alike_from_transformers_4_and_5(editable):
    config = editable / "config.json"
    edit_json(config, rope_parameters=LLAMA3_ROPE)
    scaled = fingerprint(editable)
    edit_json(config, rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    plain = fingerprint(editable)
    assert plain != scaled

    edit_json(config, rope_parameters=None, rope_theta=500000)
    assert fingerprint(editable) == plain
    edit_json(config, rope_scaling={key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"})
    assert fingerprint(editable) == scaled


def test_a_byte_order_mark_crlf_and_symlinks_change_nothing(checkpoint, editable):
    edit_json(editable / "config.json", unused=[float("inf"), float("-inf"), float("nan"), 'NaN " [[['])
    for file in [*editable.glob("*.json"), editable / "chat_template.jinja"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    (editable / "model.safetensors").unlink()
    (editable / "model.safetensors").symlink_to(checkpoint / "model.safetensors")
    assert fingerprint(editable) == fingerprint(checkpoint)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_stored_in_a_half_type_are_widened(editable, dtype):
    edit_tensors(editable, lambda tensors: tensors.update({name: t.to(dtype) for name, t in tensors.items()}))
    assert_right_in_float32(open_judge(editable), generate(open_llm(editable, dtype="float32"), random_prompts(20)))


def test_a_tied_head_may_be_stored_again_and_wins_if_it_differs(checkpoint, editable, caplog):
    edit_tensors(editable, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()}))
    assert fingerprint(editable) == fingerprint(checkpoint)
    assert not caplog.messages

    edit_tensors(editable, lambda tensors: tensors["lm_head.weight"][-1].neg_())
    warned = fingerprint(editable)
    assert "lm_head.weight differs" in caplog.text
    edit_json(editable / "config.json", tie_word_embeddings=False)
    assert warned == fingerprint(editable) != fingerprint(checkpoint)


def test_tensors_that_the_config_leaves_out_are_reported(editable, caplog):
    edit_json(editable / "config.json", num_hidden_layers=2, layer_types=None)
    open_llm(editable)
    assert "model.layers.2." in caplog.text


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(editable, name):
    (editable / name).unlink()
    assert_refused(editable, name, "missing")


def test_a_missing_shard_is_named_and_none_may_lie_outside(editable):
    (editable / "model.safetensors").rename(editable.parent / "outside.safetensors")
    index = editable / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {K_PROJ: "model-00001-of-00001.safetensors"}}))
    assert_refused(editable, "model-00001-of-00001.safetensors", "missing")
    index.write_text(json.dumps({"weight_map": {K_PROJ: "../outside.safetensors"}}))
    assert_refused(editable, "../outside.safetensors", "not a file in the model's folder")


@pytest.mark.parametrize(
    ("changes", "parts"),
    [
        ({"architectures": ["MambaForCausalLM"]}, ["MambaForCausalLM", "Qwen3ForCausalLM"]),
        ({"architectures": None, "model_type": "gpt2"}, ["model_type", "gpt2"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["quantization_config", "awq"]),
        ({"rope_scaling": {"type": "longrope"}}, ["longrope"]),
        ({"rope_scaling": {"factor": 4}}, ["type", "missing"]),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, ["full_attention", "yarn"]),
        ({"rope_parameters": {"rope_theta": float("nan")}}, ["rope_theta", "NaN"]),
        ({"dtype": "int8"}, ["config.json", "dtype", "int8"]),
        ({"head_dim": 33}, ["config.json", "head size", "33"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"use_sliding_window": True}, ["use_sliding_window"]),
        ({"hidden_size": None}, ["hidden_size", "missing"]),
        ({"hidden_size": "big"}, ["hidden_size", "big"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "4096"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divisor"]),
        ({"tie_word_embeddings": False}, ["lm_head.weight", "missing"]),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(editable, changes, parts):
    edit_json(editable / "config.json", **changes)
    assert_refused(editable, *parts)


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        (lambda tensors: tensors.pop(K_PROJ), ["missing"]),
        (lambda tensors: tensors.update({K_PROJ: tensors[K_PROJ].T.contiguous()}), ["[192, 256]", "[256, 192]"]),
        (lambda tensors: tensors.update({K_PROJ: tensors[K_PROJ].to(torch.int8)}), ["I8"]),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(editable, change, parts):
    edit_tensors(editable, change)
    assert_refused(editable, K_PROJ, *parts)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"shape": [2**40, 2**40]}, "does not make"),
        ({"shape": [-1, 192]}, "malformed"),
        ({"data_offsets": [0, 2**62]}, "truncated"),
        ({"data_offsets": [4, 4 + 256 * 192 * 4]}, "overlap"),
    ],
)
def test_a_header_that_lies_is_refused(editable, entry, cause):
    edit_header(editable, lambda header: header[K_PROJ].update(entry))
    assert_refused(editable, "model.safetensors", cause)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(editable, kept_bytes):
    weights = editable / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept_bytes])
    assert_refused(editable, "model.safetensors", "truncated")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"{", "not valid"), (b"[1]", "object"), (b"[" * 10**6, "nested"), (b"\xff\xfe{", "UTF-8")],
    ids=["cut", "list", "deep", "utf-16"],
)
def test_bad_json_is_refused(editable, content, cause):
    (editable / "config.json").write_bytes(content)
    assert_refused(editable, "config.json", cause)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "factor"]), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(data=st.data())
def test_any_value_in_the_config_runs_or_is_refused(checkpoint, editable, data):
    config = json.loads((checkpoint / "config.json").read_text())
    config[data.draw(st.sampled_from(sorted(config)))] = data.draw(JSON_VALUES)
    (editable / "config.json").write_text(json.dumps(config))
    try:
        llm = open_llm(editable)
    except ValueError as error:
        assert re.search("config.json|missing|max_position_embeddings", str(error))
    else:
        assert len(generate(llm, random_prompts(3), 2)[0].outputs[0].token_ids) == 2
