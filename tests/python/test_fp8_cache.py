"""kv_cache_dtype="fp8", with compressed-tensors' rounding of Transformers' keys and values as the judge."""

import json
import logging
import re
import shutil

import pytest
import torch
import transformers
from compressed_tensors import quantization as ct

import tenon
from checkpoint_edits import edit_tensors
from gemmas import save_gemma
from hybrids import save_hybrid
from quantized_checkpoints import FP8
from support import (
    all_tokens,
    assert_close,
    edit_json,
    generate,
    judge_scores,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    scores,
)
from tenon import ops

FLOAT8 = torch.float8_e4m3fn
K_SCALE = "model.layers.1.self_attn.k_scale"


def calibrate(source, target, strategy):
    """Saves a copy with scales, if there is a `strategy`. Returns a judge that rounds with them."""
    judge = open_judge(source)
    config = ct.QuantizationConfig(config_groups={}, kv_cache_scheme=FP8 | {"strategy": strategy or "tensor"})
    ct.apply_quantization_config(judge, config)
    scales = {name: each.data for name, each in judge.named_parameters() if name.endswith(("k_scale", "v_scale"))}
    torch.manual_seed(0)
    for scale in scales.values():
        scale.uniform_(0.01, 0.05) if strategy else scale.fill_(1)
    for name, zero in judge.named_parameters():
        if name.endswith("zero_point"):
            zero.data.zero_()
    shutil.copytree(source, target)
    if strategy:
        edit_tensors(target, lambda tensors: tensors.update(scales))
        edit_json(target / "config.json", quantization_config=json.loads(config.model_dump_json()))
    return judge


def assert_rounds_as(judge, source, folder, device="cpu", **options):
    """A value that rounds the other way moves all later ones, so the mean is judged."""
    llm = open_llm(folder, device, dtype="float32", kv_cache_dtype="fp8", max_num_batched_tokens=50, **options)
    results = generate(llm, random_prompts(3, 20, 70), 12)
    ours = torch.cat([scores(result) for result in results])
    rounded, plain = (
        torch.cat([judge_scores(each, all_tokens(result)) for result in results])
        for each in (judge, open_judge(source))
    )
    assert (ours - rounded).abs().mean() < 0.1 * (plain - rounded).abs().mean()


@pytest.mark.parametrize(("family", "strategy"), [("qwen3", None), ("llama", "attn_head"), ("mistral", "tensor")])
def test_keys_and_values_are_rounded_as_compressed_tensors_does(checkpoints, tmp_path, device, family, strategy):
    judge = calibrate(checkpoints(family), tmp_path / "model", strategy)
    assert_rounds_as(judge, checkpoints(family), tmp_path / "model", device)


@pytest.mark.parametrize(("save", "kind"), [(save_hybrid, "qwen3_5"), (save_gemma, "2")])
def test_other_families_round_their_caches(tmp_path, save, kind, device):
    source = save(tmp_path / "plain", kind)
    assert_rounds_as(calibrate(source, tmp_path / "model", "tensor"), source, tmp_path / "model", device)


def test_layers_that_share_keys_share_their_scales(tmp_path, device, monkeypatch):
    """compressed-tensors cannot calibrate Gemma 4, so PyTorch rounds."""
    source = save_gemma(tmp_path / "plain", "4-e")
    folder = shutil.copytree(source, tmp_path / "model")
    scales = {f"model.layers.{i}.self_attn.{kind}_scale": torch.tensor([0.03]) for i in range(3) for kind in "kv"}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    judge, functions = open_judge(source), transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa, rounding = functions["sdpa"], set(judge.modules())

    def attend(module, query, key, value, *others, **options):
        if module in rounding:
            key, value = ((each / 0.03).clamp(-448, 448).to(FLOAT8).float() * 0.03 for each in (key, value))
        return sdpa(module, query, key, value, *others, **options)

    monkeypatch.setitem(functions._local_mapping, "sdpa", attend)
    assert_rounds_as(judge, source, folder, device)


@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_has_the_scales_of_its_heads(checkpoint, tmp_path, ranks):
    judge = calibrate(checkpoint, tmp_path / "model", "attn_head")
    assert_rounds_as(judge, checkpoint, tmp_path / "model", tensor_parallel_size=ranks)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_chunks_hits_preemption_and_drafts_together_change_no_bit(checkpoint, tmp_path, device, dtype):
    calibrate(checkpoint, tmp_path / "model", "attn_head")
    options = {"dtype": dtype, "kv_cache_dtype": "fp8", "deterministic": True, "max_model_len": 160}
    alone = open_llm(tmp_path / "model", device, speculative_config={"num_speculative_tokens": 0}, **options)
    drafts = {"num_speculative_tokens_per_batch_size": [(1, 32, 3)]}
    options |= {"num_kv_blocks": 12, "max_num_batched_tokens": 23, "speculative_config": drafts}
    crowded = open_llm(tmp_path / "model", device, **options)
    prompts = random_prompts(5, 40, 70) * 2
    settings = {"prompt_logprobs": None, "logit_bias": dict.fromkeys([5, 6], 100)}
    expected = [generate(alone, [prompt], 60, **settings)[0].outputs for prompt in prompts]
    assert [result.outputs for result in generate(crowded, prompts, 60, **settings)] == expected
    stats = crowded._engine.stats()
    assert min(stats.num_preemptions, stats.num_cached_tokens, stats.num_accepted_tokens) > 0


def test_a_page_takes_half_the_memory(checkpoint, device):
    def needed(kv_cache_dtype):
        with pytest.raises(ValueError, match="does not fit") as refusal:
            open_llm(checkpoint, device, dtype="bfloat16", kv_cache_dtype=kv_cache_dtype, num_kv_blocks=2**23)
        return re.search(r"([\d.]+) GiB of KV cache", str(refusal.value))[1]

    assert (float(needed("bfloat16")), float(needed("fp8"))) == (384, 192)


def test_without_the_option_the_cache_is_plain_and_the_scales_are_named(checkpoint, tmp_path, caplog):
    calibrate(checkpoint, tmp_path / "model", "tensor")
    with caplog.at_level(logging.WARNING, "tenon"):
        ours, plain = (generate(open_llm(each), random_prompts(30))[0] for each in (tmp_path / "model", checkpoint))
    assert ours.outputs == plain.outputs
    assert re.search(r"6 scales such as .*k_scale are not used.*kv_cache_dtype", caplog.text)


def test_one_scale_may_serve_keys_and_values(checkpoint, editable, tmp_path):
    both = shutil.copytree(checkpoint, tmp_path / "both")
    names = [K_SCALE, K_SCALE.replace("k_scale", "v_scale")]
    edit_tensors(both, lambda tensors: tensors.update({name: torch.tensor([0.003]) for name in names}))
    edit_tensors(
        editable, lambda tensors: tensors.update({K_SCALE.replace("k_scale", "kv_scale"): torch.tensor(0.003)})
    )
    shared, separate, none = (
        generate(open_llm(each, kv_cache_dtype="fp8"), random_prompts(30))[0].outputs
        for each in (editable, both, checkpoint)
    )
    assert shared == separate != none


@pytest.mark.parametrize(
    ("scale", "cause"), [([0.0], "positive"), ([1.0, torch.nan], "positive"), ([1.0] * 3, "one scale or 2")]
)
def test_a_bad_scale_is_refused_by_name(editable, scale, cause):
    edit_tensors(editable, lambda tensors: tensors.update({K_SCALE: torch.tensor(scale)}))
    with pytest.raises(ValueError, match=f"{K_SCALE}.*{cause}"):
        open_llm(editable, kv_cache_dtype="fp8")


def test_verify_checks_the_calls_on_it(checkpoint, tmp_path, device):
    calibrate(checkpoint, tmp_path / "model", "attn_head")
    flags = [tmp_path / "model", "--device", device, "--kv-cache-dtype=fp8", "--dtype=bfloat16"]
    writer = "reshape_and_cache_flash" if device == "cpu" else "rope_cache_attention"
    assert writer in run_tenon("verify", *flags).stdout
    assert "no FP8 KV cache" in run_tenon("verify", *flags, "--against=transformers", check=False).stderr


def test_the_cache_holds_what_pytorch_rounds_to(rand, provider):
    key, value, scale = rand(3, 2, 40), rand(3, 2, 40), torch.tensor([0.3, 0.002])
    key_cache, value_cache = torch.zeros(2, 2, 16, 2, 40).to(FLOAT8)
    slots = torch.tensor([17, 0, 5])
    ops.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "fp8", scale, None, provider=provider)
    for cache, wanted in [(key_cache, key.float() / scale[:, None]), (value_cache, value.float())]:
        assert torch.equal(cache.float().flatten(0, 1)[slots], wanted.clamp(-448, 448).to(FLOAT8).float())


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_reads_every_float8_exactly(rand, queries):
    codes = torch.arange(256).to(torch.uint8)
    codes[[127, 255]] = 0
    keys, values = (codes[torch.randperm(50 * 256) % 256].view(FLOAT8).view(2, 50, 2, 64) for _ in "kv")
    q = rand(2, queries, 4, 64)
    k_descale, v_descale = torch.rand(2, 2, 2) / 100
    out = ops.flash_attn_with_kvcache(q, keys, values, k_descale=k_descale, v_descale=v_descale)
    meant = [q.double(), keys.double() * k_descale[:, None, :, None], values.double() * v_descale[:, None, :, None]]
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in meant), enable_gqa=True)
    assert_close(torch.from_dlpack(out), expected.transpose(1, 2))

    narrow, wide = (
        torch.from_dlpack(ops.flash_attn_with_kvcache(q, keys.to(dtype), values.to(dtype), softmax_scale=0.002))
        for dtype in (FLOAT8, q.dtype)
    )
    assert torch.equal(narrow, wide) or q.is_cuda  # There, tensor cores take the wide one.
    keys.view(torch.uint8)[1, 7, 0, 3] = 255
    is_nan = torch.from_dlpack(ops.flash_attn_with_kvcache(q, keys, values)).isnan().any(-1).all(1)
    assert is_nan.tolist() == [[False] * 4, [True, True, False, False]]


def test_a_provider_gets_a_float8_cache_and_its_scales_only_if_it_asks():
    seen = []

    def attend(q, k_cache, v_cache, **others):
        seen.append("k_descale" in others)
        return q

    q, cache = torch.ones(1, 1, 1, 8), torch.ones(1, 4, 1, 8)
    tenon.provider("flash_attn_with_kvcache", name="asking", device="cpu")(attend)
    ops.flash_attn_with_kvcache(q, cache, cache, provider="asking")
    with pytest.raises(ValueError, match="does not take a float8 cache"):
        ops.flash_attn_with_kvcache(q, cache.to(FLOAT8), cache.to(FLOAT8), provider="asking")
    tenon.provider("flash_attn_with_kvcache", name="asking", device="cpu", float8_cache=True)(attend)
    ops.flash_attn_with_kvcache(q, cache.to(FLOAT8), cache.to(FLOAT8), provider="asking")
    assert seen == [False, True]
