"""Quantised checkpoints against a float32 model of the weights that they stand for."""

import functools
import json
import re
import shutil
import types

import pytest
import torch
from compressed_tensors.utils import match_targets

import tenon
from checkpoint_edits import assert_refused, edit_tensors, fingerprint, stack_experts
from gemmas import save_gemma
from hybrids import save_hybrid
from quantized_checkpoints import (
    BY_TOKEN,
    FP8,
    PROJECTIONS,
    SCHEMES,
    W8A8,
    WEIGHT_ONLY,
    CompressedTensors,
    Groups,
    QuantizedInputs,
    quantize,
)
from real_widths import generate_at_batch, save_shape
from support import (
    ROOT,
    all_tokens,
    assert_right_in_float32,
    assert_right_in_half,
    edit_json,
    generate,
    judge_scores,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    save_checkpoint,
    scores,
)
from tenon import ops
from tenon._bench.engine_cases import open_meter
from tenon._options import EngineOptions

# The first layer has experts, and the second an MLP. Two ranks cut neither evenly.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64, "attention_bias": True}
SIZES |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
Q_PROJ = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("plain"), "qwen3_moe", **SIZES)


@pytest.fixture(scope="module")
def quantized(plain, tmp_path_factory):
    return functools.cache(lambda name: quantize(plain, tmp_path_factory.mktemp(name), SCHEMES[name]))


@pytest.fixture
def copy_of(quantized, tmp_path):
    return lambda name: shutil.copytree(quantized(name).folder, tmp_path / name)


def assert_right(model, device="cpu", **options):
    llm = open_llm(model.folder, device, dtype="float32", max_num_batched_tokens=50, **options)
    assert_right_in_float32(open_judge(model.judge), generate(llm, random_prompts(3, 90)))


def assert_right_with_fp8_inputs(folder, judge_folder, inputs, device="cpu", dtype="float32", **options):
    results = generate(open_llm(folder, device, dtype=dtype, **options), random_prompts(*range(245, 253)), 8)
    assert_errs_as_compressed_tensors(judge_folder, inputs, dtype, results)


def assert_errs_as_compressed_tensors(judge_folder, inputs, dtype, results, judge_device="cpu"):
    """The mean error against float32 is at most 1.1 times that of compressed-tensors."""

    def judged(judge):
        return torch.cat([judge_scores(judge, all_tokens(result)) for result in results])

    truth = judged(open_judge(judge_folder, judge_device))
    judge = open_judge(judge_folder, judge_device, dtype)
    with QuantizedInputs(judge, inputs):
        theirs = (judged(judge) - truth).abs().mean()
    ours = (torch.cat([scores(result) for result in results]) - truth).abs().mean()
    print(f"{len(truth)} tokens: error {ours:.5f}, compressed-tensors {theirs:.5f}")
    assert len(truth) >= 2000
    assert 0.5 * theirs < ours <= 1.1 * theirs


@pytest.mark.parametrize("scheme", WEIGHT_ONLY)
def test_weight_only_formats_agree_in_float32(quantized, scheme, device):
    assert_right(quantized(scheme), device)


@pytest.mark.parametrize("scheme", ["w4a16-zeros", "fp8-weights"])
@pytest.mark.parametrize(
    ("save", "kind"), [(save_hybrid, "qwen3_5_moe"), (save_gemma, "3"), (save_gemma, "4-experts"), (save_gemma, "4-e")]
)
def test_other_families_load_quantised(tmp_path, save, kind, scheme, device):
    sizes = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    source = save(tmp_path / "plain", kind, **dict.fromkeys(sizes, 96), head_dim=64)
    assert_right(quantize(source, tmp_path, SCHEMES[scheme]), device)


@pytest.mark.parametrize(("scheme", "dtype"), [("w4a16", "bfloat16"), ("awq", "float16")])
def test_half_types_err_no_more_than_transformers(quantized, scheme, dtype, device):
    results = generate(open_llm(quantized(scheme).folder, device, dtype=dtype), random_prompts(*range(245, 253)), 8)
    assert_right_in_half(quantized(scheme).judge, device, dtype, results)


@pytest.mark.parametrize(("scheme", "dtype"), [*((scheme, "float32") for scheme in W8A8), ("qwen-fp8", "bfloat16")])
def test_fp8_activations_err_no_more_than_compressed_tensors(quantized, scheme, dtype, device):
    model = quantized(scheme)
    assert_right_with_fp8_inputs(model.folder, model.judge, SCHEMES[scheme].inputs, device, dtype)


@pytest.mark.parametrize(
    ("shape", "scheme", "dtype"),
    [
        ("llama-3.1-8b", "w4a16", "bfloat16"),
        ("llama-3.1-8b", "qwen-fp8", "bfloat16"),
        ("llama-3.1-8b", "fp8-channel", "bfloat16"),
        ("qwen3-30b-a3b", "w4a16", "bfloat16"),
        ("qwen3-30b-a3b", "w4a16-zeros", "float16"),
        ("qwen3-30b-a3b", "qwen-fp8", "bfloat16"),
    ],
)
def test_real_widths_on_cuda(tmp_path_factory, tmp_path, shape, scheme, dtype):
    experts = {"num_experts": 32} if shape == "qwen3-30b-a3b" else {}
    source = save_shape(tmp_path_factory, shape, num_hidden_layers=1, vocab_size=20_000, **experts)
    open_judge(source).save_pretrained(tmp_path / "float32")
    model = quantize(tmp_path / "float32", tmp_path, SCHEMES[scheme])
    for batch in (1, 32, 128):
        results = generate_at_batch(model.folder, dtype, batch, 20_000)
        if inputs := SCHEMES[scheme].inputs:
            assert_errs_as_compressed_tensors(model.judge, inputs, dtype, results, "cuda")
        else:
            assert_right_in_half(model.judge, "cuda", dtype, results)


def held_rows(folder, **options):
    """Every row of the weights that the model's calls are given, dequantised."""
    rows = set()

    def keep(*operands):
        values, scales, zeros, perm = (each and torch.from_dlpack(each) for each in operands)
        inputs = values.shape[-1] * (8 if values.dtype == torch.int32 else 1)
        for i in range(len(values)) if values.dim() == 3 else [...]:
            q, scale, zero, order = (None if each is None else each[i] for each in (values, scales, zeros, perm))
            rows.update(rows_of(ops.weight_only_linear(torch.eye(inputs), q, None, scale, zero, order).T))

    def weight_only_linear(a, b_q_weight, b_bias, b_scales, b_zeros, perm, out):
        keep(b_q_weight, b_scales, b_zeros, perm)
        torch.from_dlpack(out).zero_()

    def scaled_linear(a, b, scale_a, scale_b, bias, out):
        keep(b, scale_b, None, None)
        torch.from_dlpack(out).zero_()

    def quantized_experts(
        hidden_states, w1, w2, topk_weights, topk_ids, activation, use_fp8_w8a8, per_act_token_quant,
        w1_scale, w2_scale, w1_zp, w2_zp, a1_scale, a2_scale, w1_perm, w2_perm, out,
    ):  # fmt: skip
        keep(w1, w1_scale, w1_zp, w1_perm)
        keep(w2, w2_scale, w2_zp, w2_perm)

    spies = (weight_only_linear, scaled_linear, quantized_experts)
    for spy in spies:
        tenon.provider(spy.__name__, name="spy", device="cpu")(spy)
    generate(
        open_llm(folder, ops={spy.__name__: {"implementations": ["spy"]} for spy in spies}, **options),
        random_prompts(1),
        1,
    )
    return rows


def rows_of(matrix):
    return {row.tobytes() for row in (matrix + 0.0).contiguous().numpy()}  # The sum makes -0 and 0 alike.


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_weights_in_memory_are_exactly_the_checkpoints(quantized, scheme):
    model = quantized(scheme)
    assert held_rows(model.folder) == set().union(*map(rows_of, model.weights.values()))


@pytest.mark.parametrize("stacks_experts", [False, True])
def test_fp8_at_load_is_the_dynamic_scheme_of_compressed_tensors(plain, tmp_path, stacks_experts):
    expected = quantize(plain, tmp_path, CompressedTensors(FP8 | {"strategy": "channel"}, BY_TOKEN, torch.float32))
    source = shutil.copytree(plain, tmp_path / "source")
    if stacks_experts:
        edit_tensors(source, stack_experts)
    llm = open_llm(source, dtype="float32", quantization="fp8")
    assert scores(generate(llm, random_prompts(200))[0]).tolist() == fingerprint(expected.folder)


def with_stale_config(plain, folder, **changes):
    shutil.copytree(plain, folder)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=config | changes)
    return folder


def test_fp8_at_load_quantises_plain_weights_under_a_stale_config(plain, tmp_path):
    stale = with_stale_config(plain, tmp_path / "stale", modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate"])
    assert fingerprint(stale, quantization="fp8") == fingerprint(plain, quantization="fp8")
    assert fingerprint(stale, quantization="fp8") != fingerprint(stale) == fingerprint(plain)


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_fp8_at_load_leaves_the_modules_that_a_stale_config_lists(plain, tmp_path, key):
    scheme = CompressedTensors(FP8 | {"strategy": "channel"}, BY_TOKEN, torch.float32)
    expected = quantize(plain, tmp_path, scheme, rf"(?!{Q_PROJ}|.*\.experts\.){PROJECTIONS}")
    stale = with_stale_config(plain, tmp_path / "stale", **{key: [Q_PROJ, "model.layers.0.mlp.experts"]})
    assert fingerprint(stale, quantization="fp8") == fingerprint(expected.folder)


@pytest.mark.parametrize("entry", ["model.layers.0.mlp.experts.2", "model.layers.*.self_attn"])
def test_fp8_at_load_refuses_a_list_that_it_cannot_follow(plain, tmp_path, entry):
    stale = with_stale_config(plain, tmp_path / "stale", modules_to_not_convert=[entry])
    with pytest.raises(ValueError, match=f"quantization is 'fp8'.*modules_to_not_convert.*{re.escape(entry)}"):
        open_llm(stale, quantization="fp8")


def test_fp8_at_load_refuses_a_scale_beside_a_plain_weight(plain, tmp_path):
    stale = with_stale_config(plain, tmp_path / "stale")
    edit_tensors(stale, lambda tensors: tensors.update({f"{Q_PROJ}.weight_scale_inv": torch.ones(2, 2)}))
    with pytest.raises(ValueError, match=f"{Q_PROJ}.weight_scale_inv"):
        open_llm(stale, quantization="fp8")


def test_the_fp8_option_changes_nothing_in_a_partly_quantised_checkpoint(plain, tmp_path):
    folder = quantize(plain, tmp_path, SCHEMES["qwen-fp8"], Q_PROJ).folder
    assert fingerprint(folder, quantization="fp8") == fingerprint(folder)


def test_other_ways_to_store_a_checkpoint_give_the_same_bits(quantized, copy_of):
    by_autogptq = copy_of("gptq")
    (by_autogptq / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "desc_act": False}))
    edit_json(by_autogptq / "config.json", quantization_config=None)
    edit_tensors(by_autogptq, lambda tensors: tensors.update({"model.layers.1.mlp.up_proj.bias": torch.zeros(384)}))
    assert fingerprint(by_autogptq) == fingerprint(quantized("gptq").folder)

    with_a_count_of_zeros = copy_of("w4a16")
    sparsity = {"sparsity_config": {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}}
    edit_json(with_a_count_of_zeros / "config.json", quantization_config=SCHEMES["w4a16"].config | sparsity)
    assert fingerprint(with_a_count_of_zeros) == fingerprint(quantized("w4a16").folder)

    with_short_shapes = copy_of("w8a16")
    edit_tensors(with_short_shapes, lambda all: all.update({name: all[name].int() for name in all if "_shape" in name}))
    assert fingerprint(with_short_shapes) == fingerprint(quantized("w8a16").folder)

    by_autofp8 = copy_of("fp8-static")
    edit_json(by_autofp8 / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    smaller = {f"{Q_PROJ}.input_scale": torch.tensor(1e-4)}  # The keys and the values have the same input.
    edit_tensors(by_autofp8, lambda tensors: tensors.update(smaller))
    assert fingerprint(by_autofp8) == fingerprint(quantized("fp8-static").folder)


def test_the_parts_of_a_projection_may_differ_in_format(plain, tmp_path, device):
    by_target = {"Linear": "w4a16", "re:.*(k|v)_proj$": "w8a16", Q_PROJ: "fp8-weights", "lm_head": "w4a16-zeros"}
    pattern = rf"(?!.*1\.mlp\.up_proj){PROJECTIONS}|lm_head"
    assert_right(quantize(plain, tmp_path, Groups(by_target), pattern), device)


@pytest.mark.parametrize("target", ["re:.*down_proj$", r"re:.*(?<!mtp\.)layers\.\d{1,2}\.self_attn\.\w{1,3}_proj$"])
def test_the_tensors_tell_groups_apart_whatever_their_patterns(plain, tmp_path, target):
    assert_right(quantize(plain, tmp_path, Groups({"re:.*proj$": "w4a16", target: "w8a16"})))


@pytest.mark.parametrize(("target", "wins"), [("re:.*o_proj$", True), ("re:.*self_attn.o_proj$", False)])
def test_of_two_patterns_that_fit_the_tensors_the_librarys_choice_wins(copy_of, target, wins):
    folder = copy_of("fp8-channel")
    all_rounded = fingerprint(folder)

    def with_plain_inputs_for_target(others):
        config = Groups({others: "fp8-channel", target: "fp8-channel"}).config
        config["config_groups"]["group_1"]["input_activations"] = None
        edit_json(folder / "config.json", quantization_config=config)
        return fingerprint(folder)

    matches = match_targets("model.layers.0.self_attn.o_proj", torch.nn.Linear(1, 1), ["re:.*proj$", target])
    assert (matches[0] == target) == wins
    partly_rounded = with_plain_inputs_for_target("Linear")
    assert partly_rounded != all_rounded
    assert with_plain_inputs_for_target("re:.*proj$") == (partly_rounded if wins else all_rounded)


def test_gptq_modules_may_have_their_own_widths_and_orders(plain, tmp_path):
    def pick(module):
        return SCHEMES["gptq-desc-act" if "k_proj" in module else "gptq-8" if "o_proj" in module else "gptq"]

    dynamic = {r"+:.*k_proj": {"group_size": 64}, r".*o_proj": {"bits": 8, "group_size": -1}, r"-:.*v_proj": {}}
    scheme = types.SimpleNamespace(pick=pick, config=SCHEMES["gptq"].config | {"dynamic": dynamic})
    assert_right(quantize(plain, tmp_path, scheme, f"(?!.*v_proj){PROJECTIONS}"))


def test_ranks_keep_groups_whole_and_gather_scattered_ones(plain, quantized, tmp_path):
    def pick(module):
        return SCHEMES["gptq" if "experts" in module else "gptq-desc-act"]

    config = SCHEMES["gptq"].config | {"dynamic": {"(?!.*experts)": {"group_size": 64}}}
    assert_right(quantize(plain, tmp_path, types.SimpleNamespace(pick=pick, config=config)), tensor_parallel_size=2)
    # Four ranks each get half a block of the attention, and the last gets nothing of the MLP.
    model = quantized("qwen-fp8")
    assert_right_with_fp8_inputs(model.folder, model.judge, SCHEMES["qwen-fp8"].inputs, tensor_parallel_size=4)


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("gptq-desc-act", "bfloat16"), ("qwen-fp8", "bfloat16"), ("awq", "half")]
)
def test_bits_depend_on_neither_batch_nor_phase(quantized, scheme, dtype, device):
    llm = open_llm(quantized(scheme).folder, device, dtype=dtype, deterministic=True)
    prompt, *others = random_prompts(50, *range(3, 12))
    (alone,) = generate(llm, prompt, 12)
    assert torch.equal(scores(generate(llm, {"prompt_token_ids": all_tokens(alone)[:-1]}, 1)[0]), scores(alone))
    for company in (others[:2], others):
        assert torch.equal(scores(generate(llm, [*company, prompt], 12)[-1]), scores(alone))


def fp8_llama_config(folder, **sizes):
    """Two layers, since the last one's MLP may see only a prompt's last token."""
    config = json.loads((ROOT / "benchmarks/llama-3.1-8b/config.json").read_text())
    changes = {"num_hidden_layers": 2, "vocab_size": 1000, "quantization_config": SCHEMES["qwen-fp8"].config}
    (folder / "config.json").write_text(json.dumps(config | changes | sizes))
    return folder


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("length", [700, 1100, 4200])
def test_a_long_fp8_prompt_has_the_bits_of_its_short_chunks(tmp_path, device, length):
    def scored(step_tokens):
        options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 8192, "max_num_seqs": 4}
        llm = open_llm(fp8_llama_config(tmp_path), device, max_num_batched_tokens=step_tokens, **options)
        return scores(generate(llm, random_prompts(length), 2)[0])

    assert torch.equal(scored(8192), scored(100))


@pytest.mark.parametrize("scheme", ["w4a16-zeros", "gptq-desc-act", "qwen-fp8", "fp8-static"])
def test_dummy_weights_follow_the_config(quantized, scheme):
    folder = quantized(scheme).folder
    rows = held_rows(folder, load_format="dummy")
    assert len(rows) == sum(map(len, quantized(scheme).weights.values()))
    assert 0.01 < torch.frombuffer(bytearray(b"".join(rows)), dtype=torch.float32).std() < 0.04
    assert scores(generate(open_llm(folder, load_format="dummy"), random_prompts(9))[0]).isfinite().all()


def test_dummy_weights_leave_out_what_the_config_skips(copy_of):
    def count(scheme, **changes):
        folder = copy_of(scheme)
        edit_json(folder / "config.json", quantization_config=SCHEMES[scheme].config | changes)
        return len(held_rows(folder, load_format="dummy"))

    attention, mlp, experts = 2 * (256 + 2 * 128 + 256), 2 * 384 + 256, 4 * (2 * 128 + 256)
    assert count("awq", modules_to_not_convert=["mlp.gate", "self_attn"]) == mlp + experts
    assert count("w4a16", ignore=[Q_PROJ, r"re:.*experts\.\d+"]) == attention + mlp - 256
    assert count("gptq", dynamic={r"-:.*\.1\.mlp": {}}, lm_head=True) == attention + experts + 300


def test_a_step_reads_the_narrow_weights(plain, quantized):
    def step_bytes(folder):
        return open_meter(folder, EngineOptions(device="cpu", dtype="float16")).decode([1]).bytes

    assert step_bytes(quantized("w4a16").folder) < 0.35 * step_bytes(plain)


@pytest.mark.parametrize("scheme", ["gptq-desc-act", "qwen-fp8"])
def test_verify_passes(quantized, scheme, device):
    run_tenon("verify", quantized(scheme).folder, f"--device={device}", "--dtype=bfloat16", "--max-tokens=2")


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_verify_passes_a_long_fp8_prompt(tmp_path, device):
    folder = fp8_llama_config(tmp_path, hidden_size=512, intermediate_size=1024, num_attention_heads=8)
    prompt = " ".join(map(str, random_prompts(250)[0]["prompt_token_ids"]))
    options = [f"--device={device}", "--load-format=dummy", "--max-tokens=1", "--skip-tokenizer-init", "--json"]
    report = run_tenon("verify", folder, f"--prompt={prompt}", *options).stdout
    assert ("fp8_block_mlp" in report) == (torch.cuda.get_device_capability() == (9, 0))


def with_group(scheme, **changes):
    group = SCHEMES[scheme].config["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {key: (group[key] or {}) | to for key, to in changes.items()}}}


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, ["quant_method", "bitsandbytes"]),
        ("awq", {"version": "gemv"}, ["version", "gemv"]),
        ("awq", {"group_size": 64}, ["scales", "has shape"]),
        ("gptq", {"bits": 3}, ["bits 3"]),
        ("gptq", {"checkpoint_format": "marlin"}, ["checkpoint_format", "marlin"]),
        ("qwen-fp8", {"fmt": "e5m2"}, ["fmt", "e5m2"]),
        ("qwen-fp8", {"weight_block_size": [128]}, ["weight_block_size"]),
        ("qwen-fp8", {"activation_scheme": "static"}, ["input_scale", "is missing"]),
        ("w4a16", {"format": "nvfp4-pack-quantized"}, ["format", "nvfp4"]),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparsity_config"]),
        (
            "w4a16",
            {"quant_method": "awq", "format": "gemm"},
            ["weight is missing", "weight_scale is the scale of a quantised form"],
        ),
        ("w4a16", {"transform_config": {"config_groups": {}}}, ["transform_config"]),
        ("w4a16", {"kv_cache_scheme": FP8 | {"type": "int"}}, ['type "int"', "KV cache"]),
        ("w4a16", with_group("w4a16", weights={"num_bits": 2}), ["num_bits 2"]),
        ("w4a16", with_group("w4a16", weights={"group_size": 16}), ["groups of 16", "multiples of 32"]),
        ("w4a16", with_group("w4a16", input_activations={"type": "int"}), ["input_activations"]),
        ("w4a16-zeros", with_group("w4a16-zeros", weights={"symmetric": True}), ["weight_zero_point", "no place"]),
        ("fp8-static", with_group("fp8-static", input_activations=BY_TOKEN), ["input_scale", "quantisation scale"]),
    ],
)
def test_a_scheme_that_is_missing_or_does_not_fit_is_refused_by_name(copy_of, scheme, changes, cause):
    folder = copy_of(scheme)
    edit_json(folder / "config.json", quantization_config=SCHEMES[scheme].config | changes)
    assert_refused(folder, *cause)


@pytest.mark.parametrize(
    ("scheme", "tensor", "change", "cause"),
    [
        ("qwen-fp8", "weight_scale_inv", None, "is missing"),
        ("qwen-fp8", "weight_scale_inv", lambda scales: scales / 0, "not finite"),
        ("qwen-fp8", "weight", lambda weight: weight.bfloat16(), "is BF16"),
        ("qwen-fp8", "weight", lambda weight: torch.full_like(weight, torch.nan), "NaN"),
        ("qwen-fp8", "k_scale", lambda _: torch.ones(1), "quantisation scale"),
        ("fp8-static", "input_scale", lambda scale: -scale, "positive"),
        ("w4a16", "weight_shape", lambda shape: shape - 1, "says"),
        ("awq", "qzeros", None, "is missing"),
        ("gptq", "g_idx", lambda groups: groups * 0, "each of its groups 128"),
        ("gptq-desc-act", "g_idx", lambda groups: groups - 1, "each of its groups 64"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(copy_of, scheme, tensor, change, cause):
    name = f"{Q_PROJ}.{tensor}"
    folder = copy_of(scheme)
    edit_tensors(folder, lambda all: all.update({name: change(all.get(name))}) if change else all.pop(name))
    assert_refused(folder, name, cause)


def test_the_option_and_the_checkpoint_must_agree(plain, quantized, copy_of):
    open_llm(quantized("awq").folder, quantization="awq_marlin")
    with pytest.raises(ValueError, match=r"quantization is 'fp8'.*with awq"):
        open_llm(quantized("awq").folder, quantization="fp8")
    with pytest.raises(ValueError, match=r"quantization is 'gptq'.*only 'fp8'"):
        open_llm(plain, quantization="gptq")
    silent = copy_of("awq")
    edit_json(silent / "config.json", quantization_config=None)
    assert_refused(silent, "qweight", "no quantization_config")
