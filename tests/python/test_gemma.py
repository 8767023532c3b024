"""Gemma 2, 3 and 4 against Transformers, flat and inside multimodal models."""

import functools
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tenon
from checkpoint_edits import assert_refused, assert_right, edit_tensors, fingerprint
from gemmas import FULL, KINDS, SLIDING, randomize, save_gemma
from support import (
    BOS,
    ROOT,
    assert_right_in_float32,
    assert_right_in_half,
    edit_json,
    generate,
    open_judge,
    open_llm,
    random_prompts,
    tokens_of,
)
from tenon._bench.engine_cases import open_meter
from tenon._cli import _app
from tenon._options import EngineOptions

SHAPE = ROOT / "benchmarks/gemma-4-26b-a4b"


@pytest.fixture(scope="module")
def gemmas(tmp_path_factory):
    return functools.cache(lambda kind: save_gemma(tmp_path_factory.mktemp("gemma"), kind))


@pytest.fixture
def copy_of(gemmas, tmp_path):
    return lambda kind: shutil.copytree(gemmas(kind), tmp_path / "model")


def edit_text_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    if "text_config" in config:
        text = config["text_config"] | changes
        changes = {"text_config": {key: value for key, value in text.items() if changes.get(key, 0) is not None}}
    edit_json(folder / "config.json", **changes)


@pytest.fixture
def run(capsys):
    def run_command(*arguments):
        _app([*map(str, arguments), "--json"], standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run_command


@pytest.mark.parametrize("kind", KINDS)
def test_float32_agrees_with_cache_hits_chunks_and_preemption_together(gemmas, device, kind, caplog):
    llm = open_llm(gemmas(kind), device, max_num_batched_tokens=37, num_kv_blocks=14, max_model_len=200)
    assert not caplog.text
    (stem,) = random_prompts(100)
    prompts = [{"prompt_token_ids": [*stem["prompt_token_ids"][:cut], cut]} for cut in (100, 64, 0, 90, 33)]
    scored = generate(llm, prompts, 64)
    assert_right_in_float32(open_judge(gemmas(kind)), scored)
    preemptions = llm._engine.stats().num_preemptions
    cached = generate(llm, prompts, 64, prompt_logprobs=None)
    assert tokens_of(cached) == tokens_of(scored)
    assert sum(result.num_cached_tokens for result in cached) >= 64
    assert llm._engine.stats().num_preemptions > preemptions


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_half_types_err_no_more_than_transformers(gemmas, device, kind, dtype):
    results = generate(open_llm(gemmas(kind), device, dtype=dtype), random_prompts(*range(250, 290, 5)), 70)
    assert_right_in_half(gemmas(kind), device, dtype, results)


@pytest.mark.parametrize("kind", ["4-experts", "4-e"])
def test_two_ranks_agree(gemmas, kind):
    llm = open_llm(gemmas(kind), tensor_parallel_size=2, max_num_batched_tokens=24)
    try:
        assert_right_in_float32(open_judge(gemmas(kind)), generate(llm, random_prompts(40, 1, 17), 20))
    finally:
        llm._engine.close()


@pytest.mark.parametrize("kind", ["3", "4-experts", "4-e"])
def test_verify_raises_no_false_alarm(run, gemmas, device, kind):
    flags = ["--model", gemmas(kind), "--device", device, "--dtype=bfloat16"]
    for report in (run("verify", *flags), run("verify", *flags, "--against=transformers", "--max-tokens=24")):
        assert report["ok"], report


def test_layers_that_share_keys_store_none(run, gemmas):
    calls = run("explain", "--model", gemmas("4-e"), "--device=cpu")
    assert {call["layer"] for call in calls if "reshape_and_cache_flash" in call.get("parts", ())} == {0, 1, 2}


def test_the_unused_keys_of_those_layers_may_be_stored_but_no_others(gemmas, copy_of, caplog):
    folder = copy_of("4-e")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.self_attn.k_proj.weight": torch.ones(2, 2)}))
    assert fingerprint(folder) == fingerprint(gemmas("4-e"))
    assert not caplog.text
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.3.self_attn.k_proj2.weight": torch.ones(2)}))
    assert_refused(folder, "k_proj2.weight has no place")


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
@pytest.mark.parametrize("kind", ["3", "4-experts"])
def test_a_flat_config_and_each_prefix_mean_the_same(gemmas, copy_of, kind, prefix):
    folder = copy_of(kind)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    tensors = load_file(folder / "model.safetensors")
    text = {name.partition("language_model.")[2].removeprefix("model."): tensor for name, tensor in tensors.items()}
    del text[""]  # The vision tower's.
    save_file({prefix + name: tensor for name, tensor in text.items()}, folder / "model.safetensors")
    assert fingerprint(folder) == fingerprint(gemmas(kind))


def test_the_published_spellings_mean_the_same(gemmas, tmp_path):
    older = {
        "3": {"rope_parameters": None, "rope_theta": 5000, "rope_local_base_freq": 300, "layer_types": None}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8}, "sliding_window_pattern": 3},
        "4-experts": {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
    }
    for kind, changes in older.items():
        folder = shutil.copytree(gemmas(kind), tmp_path / kind)
        edit_text_config(folder, **changes)
        assert fingerprint(folder) == fingerprint(gemmas(kind))


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"])
def test_each_setting_left_out_is_what_transformers_assumes(tmp_path, model_type):
    """With the real heads of 256 and 512."""

    def size_of(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match="does not fit") as refusal:
            tenon.LLM(tmp_path, device="cpu", load_format="dummy", skip_tokenizer_init=True, num_kv_blocks=2**26)
        return str(refusal.value).partition(", but")[0]

    assert size_of({"model_type": model_type}) == size_of(transformers.AutoConfig.for_model(model_type).to_dict())
    stated = {"vocab_size": 300, "vocab_size_per_layer_input": 300, "hidden_size": 16, "intermediate_size": 8}
    stated["num_hidden_layers"] = 7
    config = transformers.AutoConfig.for_model(model_type, **stated)
    randomize(transformers.AutoModelForCausalLM.from_config(config), deviation=0.2).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | stated))
    assert_right(tmp_path, skip_tokenizer_init=True)
    with pytest.raises(ValueError, match=f"max_model_len must be 2 to {config.max_position_embeddings},"):
        open_llm(tmp_path, max_model_len=config.max_position_embeddings + 1, skip_tokenizer_init=True)


def test_overrides_reach_a_nested_config_from_either_place(gemmas, copy_of):
    prompts, changes = random_prompts(50), {"sliding_window": 5}
    folder = copy_of("3")
    edit_text_config(folder, **changes)
    for overrides in (changes, {"text_config": changes}):
        assert_right_in_float32(open_judge(folder), generate(open_llm(gemmas("3"), hf_overrides=overrides), prompts))


def test_end_tokens_come_from_the_outer_config_first(copy_of):
    folder, prompts = copy_of("3"), random_prompts(9)
    (folder / "generation_config.json").unlink()
    first = tokens_of(generate(open_llm(folder), prompts))[0][0]
    edit_text_config(folder, eos_token_id=first)
    assert tokens_of(generate(open_llm(folder), prompts, ignore_eos=False)) == [[first]]
    edit_json(folder / "config.json", eos_token_id=[first + 1])
    assert len(tokens_of(generate(open_llm(folder), prompts, ignore_eos=False))[0]) > 1


def test_auto_never_means_float16(copy_of):
    folder = copy_of("3")
    edit_json(folder / "config.json", dtype="float16")
    assert fingerprint(folder, "auto") == fingerprint(folder, "bfloat16") != fingerprint(folder, "float16")


@pytest.mark.parametrize("kind", ["2", "4-experts"])
def test_the_soft_caps_hide_no_overflow_of_float16(copy_of, device, kind):
    def enlarge(tensors):
        (name,) = (name for name in tensors if name.endswith("layers.1.post_feedforward_layernorm.weight"))
        tensors[name].fill_(60_000)

    folder = copy_of(kind)
    edit_tensors(folder, enlarge)
    (result,) = generate(open_llm(folder, device, dtype="bfloat16"), random_prompts(9))
    assert result.outputs[0].finish_reason == "length"
    with pytest.raises(RuntimeError, match="float16 overflows"):
        generate(open_llm(folder, device, dtype="float16"), random_prompts(9), prompt_logprobs=None)


def test_an_image_is_refused_by_name(gemmas):
    content = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "text", "text": "What is this?"}]
    with pytest.raises(ValueError, match="'image_url' is not supported"):
        open_llm(gemmas("4-experts")).chat([{"role": "user", "content": content}])


def test_sliding_layers_keep_only_their_window():
    """The memory that a refusal names grows with the context by the full layers' keys and values alone."""

    def cache_gib(length):
        with pytest.raises(ValueError, match="does not fit") as refusal:
            tenon.LLM(
                SHAPE,
                device="cpu",
                load_format="dummy",
                skip_tokenizer_init=True,
                max_model_len=length,
                hf_overrides={"max_position_embeddings": length, "intermediate_size": 2**22},
            )
        return float(re.search(r"([\d.]+) GiB of KV cache", str(refusal.value))[1])

    full_layers, heads, head_dim = 5, 2, 512
    assert cache_gib(2**21) - cache_gib(2**20) == pytest.approx(full_layers * 2 * heads * head_dim * 2 / 1024, abs=0.1)


def test_bench_counts_the_weights_of_transformers_and_the_keys_in_each_window(device):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(SHAPE))
    weights = sum(tensor.numel() * (8 / 128 if "experts" in name else 1) for name, tensor in model.named_parameters())
    cached = 2 * (25 * 1024 * 8 * 256 + 5 * 30_000 * 2 * 512)
    meter = open_meter(SHAPE, EngineOptions(device=device, dtype="float16"))  # Which no provider packs smaller.
    saved = model.lm_head.weight.numel() if device == "cuda" else 0  # By the head's int8 copy.
    assert 1 <= meter.decode([30_000]).bytes / (2 * (weights + cached) - saved) < 1.005


@pytest.mark.parametrize(("kind", "start"), [("4-e", [BOS]), ("3", [])])
def test_gemma_4_gets_one_start_token_where_its_tokenizer_adds_none(copy_of, kind, start):
    folder = copy_of(kind)
    edit_json(folder / "tokenizer.json", post_processor=None)
    plain, started = (result.prompt_token_ids for result in generate(open_llm(folder), ["ab", "<s>ab"], 1))
    assert (plain, started[0], len(started)) == ([*start, *started[1:]], BOS, 3)


@pytest.mark.parametrize(("kind", "count"), [("4-e", 1), ("3", 2)])
def test_gemma_4_gets_no_second_start_token_where_its_tokenizer_adds_one(gemmas, kind, count):
    plain, started = (result.prompt_token_ids for result in generate(open_llm(gemmas(kind)), ["ab", "<s>ab"], 1))
    assert (plain.count(BOS), started.count(BOS)) == (1, count)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("2", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("3", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("3", {"layer_types": [SLIDING, "linear_attention", FULL]}, "layer_types"),
        ("3", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("4-dense", {"enable_moe_block": True}, "enable_moe_block"),
        ("4-e", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("4-e", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("4-e", {"num_kv_shared_layers": 5}, "num_kv_shared_layers"),
        ("4-e", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input"),
        ("4-e", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "skip"),
        ("4-e", {"per_layer_config": {"1": {"head_dim": 32}}}, "one shape of heads"),
        ("4-e", {"per_layer_config": {"last": {}}}, "numbers of layers"),
        ("4-e", {"rope_parameters": {"rope_type": "default"}}, "rope_parameters"),
        ("4-experts", {"per_layer_config": {"2": {"head_dim": 514}}}, "at most 512"),
    ],
    ids=str,
)
def test_other_arithmetic_is_refused_by_name(gemmas, kind, changes, named):
    with pytest.raises(ValueError, match=named):
        open_llm(gemmas(kind), hf_overrides=changes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_widths_on_cuda(tmp_path, dtype):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    shape = json.loads((SHAPE / "config.json").read_text())
    config = transformers.AutoConfig.for_model(**shape | {"num_hidden_layers": 2, "vocab_size": 20_000})
    with torch.device("cuda"):
        randomize(transformers.AutoModelForCausalLM.from_config(config), deviation=0.02).save_pretrained(tmp_path)
    llm = open_llm(tmp_path, "cuda", dtype=dtype, skip_tokenizer_init=True, max_model_len=1400)
    results = generate(llm, random_prompts(5, 700, 1200, vocab_size=20_000), 64)
    if dtype == "float32":
        assert_right_in_float32(open_judge(tmp_path, "cuda"), results)
    else:
        assert_right_in_half(tmp_path, "cuda", dtype, results)
