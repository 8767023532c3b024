"""Qwen3.5 against Transformers, and its recurrent state in the engine."""

import json
import math
import random
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import tenon
from hybrids import KINDS, save_hybrid
from support import (
    END_OF_TURN,
    EOS,
    ROOT,
    VOCAB_SIZE,
    all_tokens,
    assert_right_in_float32,
    assert_right_in_half,
    edit_json,
    generate,
    open_judge,
    open_llm,
    random_prompts,
    scores,
    tokens_of,
)
from tenon._bench.engine_cases import open_meter
from tenon._cli import _app
from tenon._options import EngineOptions

NO_SCORES = {"prompt_logprobs": None}  # Scoring a prompt needs all of it computed.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    forms = [kind + ending for kind in KINDS for ending in ("", "_text")]
    return {form: save_hybrid(tmp_path_factory.mktemp(form), form) for form in forms}


@pytest.fixture
def dense(folders):
    return folders["qwen3_5"]


def prompt_of(tokens):
    return {"prompt_token_ids": tokens}


@pytest.mark.parametrize("form", ["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_float32_agrees_in_chunks_and_in_decode(folders, device, form):
    """With these prompts, no router's choice is closer than 4e-5 in its logits, which float32 cannot flip."""
    llm = open_llm(folders[form], device, max_num_batched_tokens=37)
    assert_right_in_float32(open_judge(folders[form]), generate(llm, random_prompts(1, 2, 3, 16, 47, 234), 64))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("form", KINDS)
def test_half_types_err_no_more_than_transformers(folders, device, form, dtype):
    llm = open_llm(folders[form], device, dtype=dtype)
    assert_right_in_half(folders[form], device, dtype, generate(llm, random_prompts(*range(150, 250, 10)), 40))


def test_a_next_turn_reuses_the_last_one_whether_or_not_the_template_keeps_its_answer(dense, device):
    llm, uncached = (open_llm(dense, device, deterministic=True, enable_prefix_caching=on) for on in (True, False))
    (first,) = generate(llm, random_prompts(97), 70, **NO_SCORES)
    for start, cached in [(first.prompt_token_ids[:-2], 80), (all_tokens(first), 160)]:
        (turn,), (expected,) = (generate(each, prompt_of([*start, 5, 6, 7]), **NO_SCORES) for each in (llm, uncached))
        assert (turn.num_cached_tokens, turn.outputs) == (cached, expected.outputs)


def test_a_shared_system_prompt_is_computed_twice_and_the_answers_to_one_prompt_share_it(dense, device):
    llm = open_llm(dense, device)
    system, *questions = (each["prompt_token_ids"] for each in random_prompts(100, 40, 41, 42, 43, 44))
    results = generate(llm, [prompt_of(system + question) for question in questions], **NO_SCORES)
    assert [result.num_cached_tokens for result in results] == [0, 0, 96, 96, 96]
    before = llm._engine.stats().num_cached_tokens
    generate(llm, random_prompts(200), n=4, temperature=1, **NO_SCORES)
    assert llm._engine.stats().num_cached_tokens - before == 3 * 192


@pytest.mark.parametrize("form", KINDS)
def test_cache_hits_chunks_and_preemption_together_change_no_bit(folders, device, form):
    common = {"dtype": "bfloat16", "deterministic": True, "max_model_len": 200}
    draw = random.Random(0)
    stem = random_prompts(120)[0]["prompt_token_ids"]
    prompts = [prompt_of(stem[: draw.randrange(120)] + draw.choices(range(9), k=draw.randint(1, 9))) for _ in range(16)]
    settings = NO_SCORES | {"max_tokens": 40, "n": 2, "temperature": 0.9, "seed": 7, "logprobs": 2}
    alone = open_llm(folders[form], device, max_num_seqs=1, enable_prefix_caching=False, **common)
    expected = [result.outputs for result in generate(alone, prompts, **settings)]
    for limits in ({"num_kv_blocks": 16, "max_num_batched_tokens": 23}, {"num_kv_blocks": 7, "block_size": 48}):
        llm = open_llm(folders[form], device, **common | limits)
        for _ in range(2):
            assert [result.outputs for result in generate(llm, prompts, **settings)] == expected
        assert llm._engine.stats().num_preemptions > 0
        assert llm._engine.stats().num_cached_tokens > 0
    (decoded,) = generate(llm, prompts[0], 40)
    assert torch.equal(scores(generate(llm, prompt_of(all_tokens(decoded)[:-1]), 1)[0]), scores(decoded))


@pytest.mark.parametrize(("form", "size"), [("qwen3_5", 4), ("qwen3_5_moe", 2)])
def test_ranks_agree_with_transformers_and_share_prefixes(folders, form, size):
    """Four ranks outnumber the key heads."""
    llm = open_llm(
        folders[form], tensor_parallel_size=size, max_num_batched_tokens=24, num_kv_blocks=7, max_model_len=100
    )
    try:
        prompts = random_prompts(40, 1, 57)
        results = generate(llm, prompts, 40)
        again = generate(llm, prompts[-1], 40, **NO_SCORES)
        assert llm._engine.stats().num_preemptions > 0
    finally:
        llm._engine.close()
    assert_right_in_float32(open_judge(folders[form]), results)
    assert (again[0].num_cached_tokens, tokens_of(again)) == (48, tokens_of(results[-1:]))


def test_a_state_that_is_not_finite_reaches_no_later_request(folders, device, tmp_path):
    folder = shutil.copytree(folders["qwen3_5_moe_text"], tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][299, 0] = math.nan
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    stem = random_prompts(50, vocab_size=299)[0]["prompt_token_ids"]
    llm, settings = open_llm(folder, device, max_num_seqs=1), NO_SCORES | {"logit_bias": {299: -100}}
    with pytest.raises(Exception, match="not finite"):
        generate(llm, prompt_of([*stem, 299]), **settings)
    expected = generate(open_llm(folder, device), prompt_of(stem), **settings)
    assert tokens_of(generate(llm, prompt_of(stem), **settings)) == tokens_of(expected)


def test_the_published_form_loads_silently_and_both_end_tokens_end_an_answer(dense, tmp_path, recwarn):
    """Its config names the end of a text, and only its tokenizer the end of a turn."""
    folder = shutil.copytree(dense, tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.zeros(2, 2)}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").unlink()
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>")
    llm = open_llm(folder)
    assert not recwarn.list
    for token in (EOS, END_OF_TURN):
        (result,) = generate(llm, "Hello", ignore_eos=False, logit_bias={token: 100})
        assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([token], "stop")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("form", KINDS)
def test_verify_raises_no_false_alarm(folders, device, form, dtype, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reports = []
    for flag in ("--strict", "--against=transformers"):
        arguments = ["verify", f"--model={folders[form]}", f"--device={device}", f"--dtype={dtype}", "--json", flag]
        _app(arguments, standalone_mode=False)
        reports.append(json.loads(capsys.readouterr().out))
        assert reports[-1]["ok"], str(reports[-1])
    checked = {row["op"] for row in reports[0]["checked"]}
    assert {"causal_conv1d_update", "fused_sigmoid_gating_delta_rule_update", "rmsnorm_fn"} < checked


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_verify_allows_for_cancellation_in_a_gate_of_one_column(folders, device, dtype, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prompt = " ".join(map(str, random.Random(0).choices(range(VOCAB_SIZE), k=590)))
    options = [f"--device={device}", f"--dtype={dtype}", "--skip-tokenizer-init", f"--prompt={prompt}", "--json"]
    _app(["verify", f"--model={folders['qwen3_5_moe']}", *options], standalone_mode=False)
    report = json.loads(capsys.readouterr().out)
    assert report["ok"], report["first_bad"]


def test_an_image_is_refused_by_name(dense):
    llm = open_llm(dense)
    for kind in ("image", "image_url", "video"):
        with pytest.raises(ValueError, match=f"'{kind}' is not supported"):
            llm.chat([{"role": "user", "content": [{"type": kind}, {"type": "text", "text": "What is this?"}]}])
    with pytest.raises(ValueError, match="multi_modal_data"):
        llm.generate({"prompt": "What is this?", "multi_modal_data": {"image": b""}})


def test_explain_names_its_operators(dense, capsys):
    _app(["explain", f"--model={dense}", "--device=cpu"], standalone_mode=False)
    assert "fused_sigmoid_gating_delta_rule_update" in capsys.readouterr().out


def refusal(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError) as error:
        tenon.LLM(folder, device="cpu", load_format="dummy", skip_tokenizer_init=True, **options)
    return str(error.value)


@pytest.mark.parametrize("kind", KINDS)
def test_the_defaults_are_those_of_transformers(tmp_path, kind):
    stated = transformers.AutoConfig.for_model(f"{kind}_text").to_dict()
    sizes = [refusal(tmp_path, config, num_kv_blocks=2**26) for config in ({"model_type": f"{kind}_text"}, stated)]
    assert "of recurrent state" in sizes[0]
    assert sizes[0].partition(", but")[0] == sizes[1].partition(", but")[0]


@pytest.mark.parametrize(
    "changes",
    [
        {"linear_key_head_dim": 256},
        {"linear_conv_kernel_dim": 5},
        {"linear_conv_kernel_dim": 1},
        {"linear_num_key_heads": 3},
        {"attn_output_gate": False},
        {"hidden_act": "gelu"},
        {"output_gate_type": "sigmoid"},
        {"norm_topk_prob": False},
        {"layer_types": ["sliding_attention"] * 3},
        {"num_hidden_layers": 1},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, changes):
    (name,) = changes
    assert name in refusal(tmp_path, {"model_type": "qwen3_5_moe_text"} | KINDS["qwen3_5_moe"] | changes)


def test_the_suggested_numbers_of_ranks_suit_both_kinds_of_layer():
    # Linear attention alone could also have 16 or 48, and full attention 12 or 24.
    with pytest.raises(ValueError, match=r"size=3 cannot split .*these sizes can: 1, 2, 4, 8$"):
        open_llm(ROOT / "benchmarks/qwen3.5-27b", load_format="dummy", skip_tokenizer_init=True, tensor_parallel_size=3)


def test_a_decode_step_is_metered_with_one_read_and_one_write_of_each_state():
    meter = open_meter(ROOT / "benchmarks/qwen3.5-0.8b", EngineOptions(device="cpu"))
    state = 18 * (16 * 128 * 128 * 4 + 3 * 6144 * 2)
    assert 2 * state < meter.decode([16, 16]).bytes - meter.decode([16]).bytes < 2.2 * state
