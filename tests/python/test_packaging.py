"""Installs as a user does, and runs outside the checkout."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import ROOT, generate, open_llm

pytestmark = pytest.mark.packaging


def run(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def expected(checkpoints):
    return generate(open_llm(checkpoints("qwen3")), {"prompt_token_ids": [4, 5, 6]}, 16)[0].outputs[0].token_ids


def install(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", "--quiet", requirement)
    return folder / "venv"


def assert_works(venv, checkpoint, expected):
    flags = ["--device=cpu", "--skip-tokenizer-init", "--prompt=4 5 6", "--max-tokens=16", "--ignore-eos", "--json"]
    answer = run(venv / "bin/tenon", "generate", "--model", checkpoint, *flags, cwd=venv)
    assert json.loads(answer)["token_ids"] == expected
    assert bool(list(venv.rglob("libtenon_cuda.so"))) == bool(shutil.which("nvcc"))
    assert not list(venv.glob("lib/*/site-packages/torch"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    (built,) = folder.glob("tenon_llm-*.whl")
    return built


def test_a_built_wheel_works(wheel, checkpoint, expected, tmp_path):
    assert_works(install(wheel, tmp_path), checkpoint, expected)


def test_an_install_from_git_works(checkpoint, expected, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    assert_works(install(f"git+file://{ROOT}", tmp_path), checkpoint, expected)


def test_find_package_builds_the_cpp_example(wheel, checkpoint, expected, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path / "prefix")
    source = Path(shutil.copytree(ROOT / "examples/generate", tmp_path / "example"))
    run("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix/tenon'}")
    run("cmake", "--build", source / "build")
    assert list(map(int, run(source / "build/generate", checkpoint, "4", "5", "6").split())) == expected
