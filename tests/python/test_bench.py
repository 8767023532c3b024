"""What `tenon bench` reports. How fast anything is, is no matter for a test."""

import json

import pytest

from support import run_tenon


def test_providers_stand_side_by_side_with_their_share_of_a_limit(device, tmp_path):
    source = f"""
import tenon
tenon.provider("rms_norm", name="picky", device="{device}", supports=lambda: "is picky")(lambda *arguments: None)
"""
    (tmp_path / "picky.py").write_text(source)
    flags = ["--device", device, "--plugin", tmp_path / "picky.py", "--json"]
    limits, native, picky = map(json.loads, run_tenon("bench", "ops", "rms_norm", *flags).stdout.splitlines())
    tokens = int(native["case"].split()[0])
    moved = 2 * (2 * tokens + 1) * 4096
    assert (native["op"], native["provider"], native["limit"]) == ("rms_norm", "native", "memory")
    assert native["share_of_limit"] == pytest.approx(moved / native["seconds"] / limits["bytes_per_s"])
    assert (picky["case"], picky["slot"], "is picky" in picky["declined"]) == (native["case"], 24, True)


@pytest.mark.parametrize(
    ("flag", "cause"), [("--case=none", "nothing was timed"), ("--dtype=int8", "int8"), ("rmsnorm", "no operator")]
)
def test_a_bad_option_is_refused(flag, cause):
    done = run_tenon("bench", "ops", "--device=cpu", flag, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)
