"""`tenon conform` and `tenon verify` find planted faults, and raise no false alarm."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import tenon
from checkpoint_edits import edit_tensors
from hybrids import save_hybrid
from quantized_checkpoints import SCHEMES, CompressedTensors, quantize
from support import FAMILIES, edit_json, run_tenon, save_checkpoint
from tenon._cli import _app
from tenon._verify.comparison import compare
from tenon._verify.judges import Activations, Run

PLUGIN = Path(__file__).with_name("planted_faults.py")
DTYPES = ["float32", "bfloat16", "float16"]

# For each fault: its operator, what conform says of it, and the layer and phase in which verify first meets it.
# None stands for inputs that never reach it.
FAULTS = {
    "wrong_pairing": ("rotary_embedding", "query: element", (0, "prefill")),
    "mask_aligned_top_left": ("flash_attn_varlen_func", "out: element", (0, "prefill")),
    "dropped_last_page": ("flash_attn_with_kvcache", ": element", (0, "decode")),
    "heads_grouped_by_remainder": ("flash_attn_with_kvcache", "out: element", (0, "decode")),
    "sums_in_bfloat16": ("linear", "out: element", (0, "prefill")),
    "bias_in_the_weights": ("topk_softmax", "topk_weights: element", None),
    "gate_and_up_swapped": ("fused_experts", "element", (0, "prefill")),
    "ignored_stride": ("rms_norm", "out: element", (0, "prefill")),
    "epsilon_outside_the_root": ("rms_norm", "out: element", None),
    "residual_not_written": ("fused_add_rms_norm", "residual: element", (0, "prefill")),
    "clamped": ("silu_and_mul", None, (1, "prefill")),
    "input_used_as_scratch": ("silu_and_mul", "changed input", (0, "prefill")),
    # It wraps onto a slot that is in use, so on a GPU the two writes also race.
    "negative_slot_wraps": ("reshape_and_cache_flash", "_cache", (0, "prefill")),
    "last_of_equals": ("argmax", "out: element", None),
    "varies_between_runs": ("embedding", "element", (None, "prefill")),
    "fixed_epsilon": ("rms_norm", "out: element", (0, "prefill")),
    "first_16_rows_only": ("silu_and_mul", "out: element", (0, "prefill")),
    "nan_becomes_zero": ("silu_and_mul", "is 0, not", None),
    "positions_of_one_byte": ("rotary_embedding", "query: element", None),
    "clears_its_output_first": ("add", "out: element", None),
    "divides_by_one_less": ("rms_norm", "out: element", (0, "prefill")),
    "adds_and_divides_by_one_less": ("fused_add_rms_norm", "input: element", (0, "prefill")),
    "epsilon_of_a_millionth": ("rms_norm", "out: element", None),
    "truncates": ("linear", None, (0, "prefill")),
    "gate_clamped_at_20": ("silu_and_mul", "out: element", None),
    "one_past_the_end": ("add", "at byte 1 after out", None),
}


@pytest.fixture
def run(capsys, device, tmp_path, monkeypatch):
    """A command in this process, which has PyTorch already. Gives its JSON, after checking its exit code by that."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = _app([*map(str, arguments), "--device", device, "--json"], standalone_mode=False)
        report = json.loads(capsys.readouterr().out)
        assert bool(code) != report["ok"]
        return report

    return run


@pytest.fixture
def planted(tmp_path, monkeypatch):
    def flags(name):
        monkeypatch.setenv("PLANTED_FAULT", name)
        (tmp_path / "ops.json").write_text(json.dumps({FAULTS[name][0]: {"implementations": ["planted"]}}))
        return ["--plugin", PLUGIN, "--ops", tmp_path / "ops.json"]

    return flags


@pytest.fixture
def loud_layer(editable):
    """Layer 1 has activations in the hundreds, as a few layers of real models do."""
    weights = safetensors.torch.load_file(editable / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 256
    weights["model.layers.1.mlp.down_proj.weight"] /= 256
    safetensors.torch.save_file(weights, editable / "model.safetensors")
    return editable


@pytest.mark.parametrize("name", FAULTS)
def test_conform_names_every_fault_that_its_cases_reach(run, planted, device, name):
    op, fault, _ = FAULTS[name]
    if (name, device) == ("one_past_the_end", "cuda"):
        pytest.skip("this fault is planted through a host pointer")
    report = run("conform", op, *planted(name), "--provider=planted", "--dtype=bfloat16")
    assert [(each["op"], each["provider"]) for each in report["failures"]] == ([(op, "planted")] if fault else [])
    assert fault is None or fault in report["failures"][0]["fault"]


def test_a_failing_case_prints_its_arguments(planted, capsys):
    flags = [
        "rms_norm",
        *map(str, planted("fixed_epsilon")),
        "--provider=planted",
        "--dtype=float32",
        "--device=cpu",
        "--case=*padded",
    ]
    assert _app(["conform", *flags], standalone_mode=False) == 1
    printed = capsys.readouterr().out
    assert re.search(r"smallest case: rms_norm .*\n    out = float32 \[.*\n    input = float32 \[", printed)
    assert re.search(r"\n    epsilon = [-.e0-9]+\n  fault: ", printed)


@pytest.mark.parametrize("name", [name for name in FAULTS if name != "one_past_the_end"])
def test_verify_names_every_fault_that_the_model_reaches(run, planted, loud_layer, checkpoints, name):
    op, _, place = FAULTS[name]
    model = checkpoints("qwen3_moe") if op in ("topk_softmax", "fused_experts") else loud_layer
    report = run("verify", "--model", model, "--dtype=bfloat16", *planted(name))
    assert "planted" in [row["provider"] for row in report["checked"]]
    if place is None:
        assert report["first_bad"] is None
    else:
        first = report["first_bad"]
        assert (first["op"], first["provider"], (first["layer"], first["phase"])) == (op, "planted", place)
        assert first["error"] is None or first["error"] > first["allowed_error"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_false_alarm_on_the_native_providers(run, checkpoints, family, dtype):
    report = run("verify", "--model", checkpoints(family), "--dtype", dtype, "--strict")
    assert report["ok"], report
    checked = {row["op"] for row in report["checked"]}
    assert {"flash_attn_varlen_func", "argmax"} < checked
    assert checked & {"flash_attn_with_kvcache", "rope_cache_attention"}
    report = run(
        "verify", "--model", checkpoints(family), "--dtype", dtype, "--against=transformers", "--max-tokens=24"
    )
    assert report["ok"], report
    assert [stage["layer"] for stage in report["stages"]] == [0, 1, 2, None]


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_no_false_alarm_on_a_screened_head(run, tmp_path):
    model = save_checkpoint(tmp_path / "model", "llama", vocab_size=9001)
    report = run("verify", "--model", model, "--dtype=bfloat16", "--strict")
    assert report["ok"], report
    assert "linear_pick" in {row["op"] for row in report["checked"]}
    report = run("verify", "--model", model, "--dtype=bfloat16", "--against=transformers")
    assert report["ok"], report


@pytest.mark.parametrize("dtype", DTYPES)
def test_no_false_alarm_on_aten(run, loud_layer, tmp_path, dtype):
    library = json.loads((Path(tenon._native.__file__).parent / "lib/tenon_manifest.json").read_text())["linked"][
        "aten"
    ]
    (tmp_path / "aten.json").write_text(json.dumps({op: {"implementations": [8]} for op in library}))
    report = run("verify", "--model", loud_layer, "--dtype", dtype, "--ops=aten.json")
    assert report["ok"], report
    assert sum(row["provider"] == "aten" for row in report["checked"]) >= 9
    assert run("verify", "--model", loud_layer, "--dtype", dtype, "--against=aten.json", "--max-tokens=8")["ok"]


@pytest.fixture
def other_roundings(tmp_path):
    operators = ["rms_norm", "fused_add_rms_norm", "silu_and_mul", "linear"]
    operators += ["flash_attn_varlen_func", "flash_attn_with_kvcache"]
    (tmp_path / "other.json").write_text(json.dumps({op: {"implementations": ["other"]} for op in operators}))
    return ["--plugin", PLUGIN.with_name("other_roundings.py"), "--ops=other.json"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("prompt", [[], ["--prompt", "a" * 150]], ids=["varied", "repeated"])
def test_no_false_alarm_on_other_roundings(run, other_roundings, loud_layer, dtype, prompt):
    flags = ["verify", "--model", loud_layer, "--dtype", dtype, *prompt, *other_roundings]
    report = run(*flags)
    assert report["ok"], report
    assert sum(row["provider"] == "other" for row in report["checked"]) == 6
    assert run(*flags, "--against=transformers", "--max-tokens=8")["ok"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("divides_by_one_less", "bias"), ("epsilon_of_a_millionth", "bias"), ("gate_clamped_at_20", "element")],
)
def test_the_default_command_finds_subtle_faults_in_a_real_model(run, planted, real_model, name, kind):
    report = run("verify", "--model", real_model, *planted(name))
    assert (report["dtype"], report["first_bad"]["provider"], report["first_bad"]["kind"]) == (
        "bfloat16",
        "planted",
        kind,
    )


def test_a_comparison_finds_a_fault_that_one_token_shows(run, planted, real_model, tmp_path):
    flags = ["--against=transformers", "--max-tokens=1", "--report=report.html", *planted("gate_clamped_at_20")]
    report = run("verify", "--model", real_model, *flags)
    assert next(stage["outliers"] for stage in report["stages"] if stage["fault"]) == [0]
    assert {"op": "silu_and_mul", "provider": "planted", "kernel": "python"} in report["providers"]
    page = (tmp_path / "report.html").read_text()
    assert "at token 0" in page
    assert "<td>silu_and_mul<td>planted" in page


def test_only_other_experts_excuse_an_outlier():
    random = np.random.default_rng(0)
    layers, logits = random.normal(size=(3, 40, 64)), random.normal(size=(40, 64))
    experts = np.tile([0, 1], (40, 1))
    truth = Activations(layers, logits, [experts])
    rounded = Activations(layers * 1.001, logits * 1.001, [experts])

    def outliers(*, wrong, rerouted):
        ours = Activations(layers.copy(), logits, [experts.copy()])
        ours.layers[wrong] *= 1.1
        ours.experts[0][rerouted, 1] = 2
        run = Run([int(logits[-1].argmax())], "cpu", "bfloat16", ours, expert_layers=[1], providers=[])
        return [stage.outliers for stage in compare(run, truth, rounded).stages]

    assert outliers(wrong=(1, 7), rerouted=7) == [[], [], [], []]
    assert outliers(wrong=(1, 7), rerouted=6) == [[], [7], [], []]
    assert outliers(wrong=(0, 7), rerouted=7) == [[7], [], [], []]


@pytest.mark.parametrize("judge", [[], ["--against=transformers"]], ids=["calls", "against"])
@pytest.mark.parametrize(
    ("weight", "factor", "dtype", "layer", "cause"),
    [
        ("model.layers.1.self_attn.o_proj", torch.nan, "bfloat16", 1, "In weight, element [3, 0] is"),
        ("model.layers.2.mlp.down_proj", 1e5, "float16", 2, "float16 has overflowed; use --dtype bfloat16"),
    ],
)
def test_the_first_call_that_is_not_finite_is_named(run, editable, judge, weight, factor, dtype, layer, cause):
    weights = safetensors.torch.load_file(editable / "model.safetensors")
    weights[f"{weight}.weight"][3] *= factor
    safetensors.torch.save_file(weights, editable / "model.safetensors")
    first = run("verify", "--model", editable, "--dtype", dtype, *judge)["first_bad"]
    assert (first["kind"], first["op"], first["layer"], first["step"]) == ("not_finite", "linear", layer, 0)
    assert cause in first["fault"]


@pytest.mark.parametrize(
    ("family", "scheme", "flags", "cause"),
    [
        ("llama", "fp8-channel", ["--against=transformers", "--dtype=bfloat16"], "does not round activations"),
        ("llama", None, ["--against=transformers", "--quantization=fp8"], "does not round activations"),
        ("qwen3_moe", "w8a16", ["--against=transformers"], "quantised experts"),
        ("llama", "gptq-8", ["--against=transformers"], "cannot compute gptq weights in float32"),
        ("llama", "fp8-channel", ["--against=native.json", "--dtype=float32"], "compare with --dtype bfloat16"),
        ("llama", None, ["--against=native.json", "--dtype=float32", "--kv-cache-dtype=fp8"], "--dtype bfloat16"),
    ],
)
def test_a_judge_that_would_raise_a_false_alarm_is_refused(run, checkpoints, tmp_path, family, scheme, flags, cause):
    model = quantize(checkpoints(family), tmp_path, SCHEMES[scheme]).folder if scheme else checkpoints(family)
    (tmp_path / "native.json").write_text("{}")
    with pytest.raises(ValueError, match=cause):
        run("verify", "--model", model, "--max-tokens=2", *flags)


def test_transformers_judges_nothing_that_it_cannot_load_whole(run, editable):
    edit_tensors(editable, lambda all: all.update({"module.model.norm.weight": all.pop("model.norm.weight")}))
    with pytest.raises(ValueError, match=r"Transformers finds no model\.norm\.weight"):
        run("verify", "--model", editable, "--against=transformers", "--max-tokens=2")
    edit_json(editable / "config.json", pad_token_id=10**6)
    with pytest.raises(ValueError, match="Transformers cannot load"):
        run("verify", "--model", editable, "--against=transformers", "--max-tokens=2")


def test_transformers_judges_the_quantised_text_model_of_a_multimodal_checkpoint(run, tmp_path):
    plain = save_hybrid(tmp_path / "plain", "qwen3_5")
    scheme = CompressedTensors({"num_bits": 4, "strategy": "channel"})
    scheme.config["ignore"] = ["lm_head", r"re:model\.visual", r"re:model\.language_model.*in_proj_[ab]$"]
    model = quantize(plain, tmp_path, scheme).folder
    assert run("verify", "--model", model, "--against=transformers", "--max-tokens=2")["ok"]


def test_a_saved_call_never_overwrites_a_file(run, planted, checkpoint, tmp_path):
    (tmp_path / "wrong_call.safetensors").write_text("an earlier finding")
    flags = ["verify", "--model", checkpoint, *planted("wrong_pairing")]
    saved = [run(*flags, *more)["first_bad"]["saved"] for more in ([], ["--save=wrong_call.safetensors"])]
    assert saved == ["wrong_call-2.safetensors", "wrong_call-3.safetensors"]
    assert (tmp_path / "wrong_call.safetensors").read_text() == "an earlier finding"
    assert all("expected" in safetensors.torch.load_file(name) for name in saved)


def test_a_selected_provider_that_never_ran_gets_a_warning(run, checkpoint, device, tmp_path, caplog):
    tenon.provider("argmax", name="shy", device=device, supports=lambda: "is shy")(lambda *arguments: None)
    (tmp_path / "ops.json").write_text('{"argmax": {"implementations": [0, "shy"], "prefer": "shy"}}')
    assert run("verify", "--model", checkpoint, "--ops=ops.json", "--max-tokens=1")["ok"]
    assert "argmax on shy is selected, but never ran" in caplog.text


def test_the_reference_is_reported_under_each_operator_that_it_ran(run, checkpoint, tmp_path, caplog):
    (tmp_path / "ops.json").write_text(json.dumps({op: {"implementations": [31]} for op in ("linear", "rms_norm")}))
    report = run("verify", "--model", checkpoint, "--ops=ops.json", "--max-tokens=1")
    assert [row["op"] for row in report["checked"] if row["provider"] == "reference"] == ["linear", "rms_norm"]
    assert "never ran" not in caplog.text


def test_a_saved_call_replays_its_fault(run, planted, checkpoint, device):
    first = run("verify", "--model", checkpoint, "--dtype=bfloat16", *planted("ignored_stride"))["first_bad"]
    with safetensors.safe_open(first["saved"], "pt", device) as file:
        saved = {key: value if key == "op" else json.loads(value) for key, value in file.metadata().items()}
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    for provider, outcome in [("planted", "got"), ("reference", "expected")]:
        arguments = {
            name: tensors[name].new_empty_strided(tensors[name].shape, strides).copy_(tensors[name])
            for name, strides in saved["strides"].items()
        }
        getattr(tenon.ops, saved["op"])(**arguments, **saved["arguments"], provider=provider)
        assert torch.equal(arguments["out"][0], tensors[outcome][0])
        assert torch.equal(arguments["out"], tensors["expected"]) == (provider == "reference")


@pytest.mark.parametrize("judge", ["transformers", "native.json"])
def test_a_comparison_finds_the_layer_of_a_fault_and_says_that_it_is_no_tie(run, planted, loud_layer, tmp_path, judge):
    (tmp_path / "native.json").write_text("{}")
    flags = ["--model", loud_layer, "--dtype=bfloat16", "--against", judge, "--prompt", "<script>1 & 2</script> " * 2]
    report = run("verify", *flags, *planted("clamped"), "--max-tokens=16", "--report=report.html")
    assert report["first_bad"]["layer"] == 1
    assert any(parting["fault"] and parting["margin"] > 2 * parting["noise"] for parting in report["partings"])
    page = (tmp_path / "report.html").read_text()
    assert "first passes rounding in layer 1" in page
    assert not re.search(r"<script|src=|href=|url\(", page)
    assert page.count('<td class="s') == 4 * (1 + 46 + 15)


def test_a_near_tie_is_called_one(run, editable):
    # Each odd token becomes the twin of the even one before it, but for less than bfloat16 keeps.
    weights = safetensors.torch.load_file(editable / "model.safetensors")
    table = weights["model.embed_tokens.weight"].float()
    table[1::2] = table[::2] * (1 + 2**-12)
    safetensors.torch.save_file(weights | {"model.embed_tokens.weight": table}, editable / "model.safetensors")
    report = run("verify", "--model", editable, "--dtype=bfloat16", "--against=transformers", "--max-tokens=8")
    assert report["ok"]
    assert [each["judge_token_id"] - each["token_id"] for each in report["partings"]].count(1) >= 6


def test_the_command_prints_the_wrong_call_and_exits_with_1(planted, checkpoint, tmp_path):
    flags = ["--model", checkpoint, "--device=cpu", "--save", tmp_path / "call.safetensors"]
    done = run_tenon("verify", *flags, *planted("dropped_last_page"), check=False)
    assert done.returncode == 1
    assert re.search(
        r"WRONG flash_attn_with_kvcache on planted.*\n.*layer 0, step 2 \(decode\)\n.*is allowed", done.stdout
    )
    assert (tmp_path / "call.safetensors").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--report=r.html"], "--report goes with --against"),
        (["--against=transformer"], "transformer is no file"),
        (["--save=no/such/folder/f"], "cannot be written"),
        (["--against=transformers", "--prompt=a", "--max-tokens=2"], "more than 16 tokens"),
        (["--max-tokens=5000"], "at most 2048 tokens"),
        (["--skip-tokenizer-init", "--prompt="], "the prompt is empty"),
        (["--skip-tokenizer-init", "--prompt=1 999"], "outside the vocabulary"),
    ],
)
def test_a_bad_option_is_refused(run, checkpoint, flags, cause):
    with pytest.raises(ValueError, match=cause):
        run("verify", "--model", checkpoint, *flags)
