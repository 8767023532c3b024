"""ops.json, `tenon explain` and `tenon ops`."""

import json
import re
import subprocess
import sys

import pytest

from support import assert_right_in_float32, generate, open_judge, open_llm, random_prompts, run_cli, scores
from tenon import _native


def json_of(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "tenon", *map(str, arguments), "--json"]))


@pytest.fixture
def explain(checkpoint, device, tmp_path):
    def explain(selection):
        (tmp_path / "ops.json").write_text(json.dumps(selection))
        return json_of(
            "explain", "--model", checkpoint, "--device", device, "--dtype=bfloat16", "--ops", tmp_path / "ops.json"
        )

    return explain


def slots(calls, op):
    return {call["slot"] for call in calls if call["op"] == op}


def test_ops_lists_every_provider_of_every_operator_and_why_one_is_missing(device, tmp_path):
    (tmp_path / "ops.json").write_text('{"argmax": {"implementations": [31]}}')
    rows = json_of("ops", "--device", device, "--ops", tmp_path / "ops.json")
    own = [row for row in rows if row["slot"] in (0, 31)]
    assert {(row["op"], row["provider"], row["slot"], row["device"], row["available"]) for row in own} == {
        (op, *provider, device, True) for op in _native.OPERATORS for provider in [("native", 0), ("reference", 31)]
    }
    assert {(row["op"], row["slot"]) for row in rows if row["selected"]} == {
        (op, 31 if op == "argmax" else 0) for op in _native.OPERATORS
    }
    assert all(row["available"] != bool(row["reason"]) for row in rows)
    if device == "cpu":
        assert {row["reason"] for row in rows if row["provider"] == "cudnn"} == {"it runs only on cuda"}


def test_the_lowest_allowed_slot_runs_unless_another_is_preferred(explain):
    calls = explain(
        {
            "argmax": {"implementations": [31]},
            "add": {"implementations": ["reference", 0]},
            "index_select": {"implementations": ["native", "reference"], "prefer": "reference"},
            "embedding": {"implementations": "all"},
        }
    )
    assert [slots(calls, op) for op in ("argmax", "add", "index_select", "embedding", "linear")] == [
        {31},
        {0},
        {31},
        {0},
        {0},
    ]
    attention = [
        (call["phase"], op, call["layer"]) for call in calls for op in call["parts"] or [call["op"]] if "attn" in op
    ]
    assert attention == [
        (phase, op, layer)
        for phase, op in [("prefill", "flash_attn_varlen_func"), ("decode", "flash_attn_with_kvcache")]
        for layer in range(3)
    ]


@pytest.mark.parametrize(
    ("flag", "sign"), [("--quantization=fp8", "scaled_linear"), ("--kv-cache-dtype=fp8", "a float8 cache")]
)
def test_explain_shows_the_plans_of_fp8_weights_and_of_an_fp8_cache(checkpoint, flag, sign):
    command = ["explain", checkpoint, "--device=cpu", "--dtype=bfloat16"]
    assert sign in str(json_of(*command, flag))
    assert sign not in str(json_of(*command))


def test_naming_a_part_decomposes_only_the_fused_calls_that_hold_it(explain):
    def fused(calls):
        return {tuple(call["parts"]) for call in calls if call["parts"]}

    by_default = fused(explain({}))
    assert any("silu_and_mul" in parts for parts in by_default)
    calls = explain({"silu_and_mul": {"implementations": [0]}})
    assert fused(calls) == {parts for parts in by_default if "silu_and_mul" not in parts}
    assert sum(call["op"] == "silu_and_mul" for call in calls) == 2 * 3


def test_a_model_on_references_alone_agrees_with_transformers(checkpoint, device):
    selection = {row["op"]: {"implementations": ["reference"]} for row in json_of("ops", "--device=cpu")}
    prompts = random_prompts(18)
    results = generate(open_llm(checkpoint, device, ops=selection, strict=False, max_num_seqs=1), prompts, 3)
    assert_right_in_float32(open_judge(checkpoint), results)
    assert scores(results[0]).tolist() != scores(generate(open_llm(checkpoint, device), prompts, 3)[0]).tolist()


def test_strict_allows_a_chosen_reference_unless_it_copies_to_the_host(checkpoint, device):
    selection = {"argmax": {"implementations": [31]}}
    if device == "cpu":
        assert_right_in_float32(
            open_judge(checkpoint), generate(open_llm(checkpoint, ops=selection), random_prompts(5))
        )
    else:
        with pytest.raises(ValueError, match=r"argmax: no selected provider.*copies to the host"):
            open_llm(checkpoint, device, ops=selection)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid"),
        ("[]", "JSON object"),
        ('{"add": {"implementations": [0]}, "add": {"implementations": [0]}}', 'duplicate key "add"'),
        ('{"add": {"implementations": [0], "implementations": [0]}}', 'duplicate key "implementations"'),
        ('{"rmsnorm": {"implementations": [0]}}', "no operator 'rmsnorm'"),
        ('{" add": {"implementations": [0]}}', "no operator ' add'"),
        ('{"add": [8]}', "add: the selection must be an object"),
        ('{"add": {"implementation": [0], "x": 1}}', "add: unknown keys: implementation, x"),
        ('{"add": {}}', "add: implementations is missing"),
        ('{"add": {"implementations": []}}', "add: implementations must be"),
        ('{"add": {"implementations": "native"}}', "add: implementations must be"),
        *[
            (f'{{"add": {{"implementations": [{slot}]}}}}', f"add: {slot} is no provider")
            for slot in ["true", "8.0", '"8"', "32", "-1"]
        ],
        ('{"add": {"implementations": [0, "native"]}}', "add: implementations lists slot 0 (native) twice"),
        ('{"add": {"implementations": [0], "prefer": 31}}', "add: prefer names slot 31"),
        ('{"add": {"implementations": [0, 5, 17]}}', "add has no provider on cpu in slot 5, 17 (cudnn)"),
    ],
)
def test_a_bad_selection_names_the_file_and_the_cause(checkpoint, tmp_path, content, cause):
    (tmp_path / "ops.json").write_text(content)
    with pytest.raises(ValueError, match=f"ops.json.*{re.escape(cause)}"):
        open_llm(checkpoint, ops=tmp_path / "ops.json")


def test_generate_reads_the_selection(checkpoint, tmp_path):
    assert "ops.json is missing" in run_cli("--model", checkpoint, "--ops", tmp_path / "ops.json").stderr
    (tmp_path / "ops.json").write_bytes(b'\xef\xbb\xbf{\r\n"argmax": {"implementations": [31]}\r\n}\r\n')
    assert run_cli("--model", checkpoint, "--ops", tmp_path / "ops.json", "--max-tokens=2", "--json").returncode == 0
