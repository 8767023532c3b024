"""Finds the folder or the GGUF file of a model, and downloads it if it is a hub name."""

import glob
import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tenon import _native
from tenon._files import read_optional_json
from tenon._text import tokenizer_files

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w[\w.-]*)?")
_USUAL_GGUF = "Q4_K_M"
_GGUF_PART = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_FILES = [_ADAPTER_CONFIG, "adapter_model.safetensors"]
_SETTINGS = ["config.json", _ADAPTER_CONFIG, "generation_config.json", "quantize_config.json"]
_WEIGHTS_BY_PREFERENCE = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]


def find_model(
    model: str | os.PathLike[str],
    *,
    weights: bool,
    tokenizer: bool,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
    hf_overrides: str = "",
) -> Path:
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ValueError(f"model must be a folder or a hub name, got {model!r}")
    folder = Path(os.path.expanduser(model))
    if os.path.exists(folder):
        if revision is not None:
            logging.getLogger("tenon").warning("revision %r means nothing for %s", revision, folder)
        is_tokenizer = tokenizer and not weights and os.path.lexists(folder / "tokenizer.json")
        return folder if is_tokenizer else _native.locate_gguf(folder) or folder
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or model.endswith(".gguf"):
        raise ValueError(f"the model {'file' if folder.suffix == '.gguf' else 'folder'} {folder} does not exist")
    name, _, tag = model.partition(":")
    token = None if token == "" else token
    download = partial(_download, name, cache_dir=download_dir, token=token)
    folder = download(_SETTINGS + (tokenizer_files.FILE_PATTERNS if tokenizer and not tag else []), revision=revision)
    if tag or name.upper().endswith("GGUF"):
        files = _choose_gguf(name, _list_files(name, folder, token), tag or _USUAL_GGUF)
        return download([glob.escape(file) for file in files], revision=folder.name) / files[0]
    if weights and not (folder / _ADAPTER_CONFIG).exists():
        # Refuses a model that cannot run before its weights are fetched. An adapter's config.json is never used.
        _native.check_config(folder, hf_overrides, 1)
    if weights and (folder / "config.json").exists():
        # A snapshot's folder is named after its commit, so the weights match the config even if the branch moves.
        _download_weights(folder, lambda names: download(_SETTINGS + names, revision=folder.name))
    if is_adapter(folder):
        download(_ADAPTER_FILES, revision=folder.name)
    return folder


def is_adapter(folder: Path) -> bool:
    """With a config.json and its weights too, the folder is a whole model. Some trainers save that config alone."""
    if not os.path.isfile(folder / _ADAPTER_CONFIG):
        return False
    return not (folder / "config.json").exists() or not any(
        os.path.lexists(folder / name) for name in _names_of_weights(folder)
    )


def find_adapter(name: str, *, download_dir: str | os.PathLike[str] | None, token: str | bool | None) -> Path:
    folder = Path(os.path.expanduser(name))
    if os.path.exists(folder):
        return folder
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"the adapter folder {folder} does not exist")
    return _download(name, _ADAPTER_FILES, cache_dir=download_dir, token=token or None)


def _list_files(name: str, snapshot: Path, token: str | bool | None) -> list[str]:
    import huggingface_hub  # noqa: PLC0415

    try:
        return huggingface_hub.HfApi().list_repo_files(name, revision=snapshot.name, token=token)
    except Exception as error:  # As when it is offline.
        if cached := [str(file.relative_to(snapshot)) for file in snapshot.rglob("*.gguf")]:
            return cached
        raise _download_error(name, error) from None


def _choose_gguf(name: str, files: list[str], tag: str) -> list[str]:
    """All the parts of the model whose name has the tag. Of several, the shortest, so Q4_K_M is not UD-Q4_K_M."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.endswith(".gguf") and not re.search(r"mmproj|(^|/)imatrix|imatrix\.gguf$", file):
            models.setdefault(_GGUF_PART.sub("", file), []).append(file)
    has_tag = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}[.-]", re.IGNORECASE)
    if not (fitting := [model for model in models if has_tag.search(model)]):
        held = ", ".join(parts[0] for parts in models.values()) or "none"
        raise ValueError(f"{name} has no GGUF file for {tag}; name one as in {name}:Q8_0. It has {held}")
    return models[min(fitting, key=len)]


def _names_of_weights(folder: Path) -> list[str]:
    named = read_optional_json(folder / "config.json").get("transformers_weights")
    return [named] if isinstance(named, str) else _WEIGHTS_BY_PREFERENCE


def _download_weights(folder: Path, download: Callable[[list[str]], object]) -> None:
    """Fetches the files that the native loader will open, and no others. What is wrong with them is left to it."""
    for name in _names_of_weights(folder):
        download([glob.escape(name)])
        if (folder / name).exists():
            break
    shards = read_optional_json(folder / name).get("weight_map") if name.endswith(".index.json") else None
    if isinstance(shards, dict):
        download(sorted({glob.escape(str(shard)) for shard in shards.values()}))


def _download(name: str, patterns: list[str], **source: Any) -> Path:
    import huggingface_hub  # noqa: PLC0415 - slow to import, and a folder does not need it
    from huggingface_hub.utils.tqdm import tqdm  # noqa: PLC0415

    class LateBar(tqdm):
        """Stays hidden when everything is already in the cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, tqdm_class=LateBar, **source))
    except Exception as error:
        raise _download_error(name, error) from None  # A traceback would print the hub's words as they are.


def _download_error(name: str, error: Exception) -> ValueError:
    # The hub wraps a refusal in an error that blames the connection.
    cause = error.__cause__ if getattr(error.__cause__, "response", None) is not None else error
    reason = " ".join(str(cause).split())
    return ValueError(f"{name} is not a folder, and could not be downloaded from the Hugging Face hub: {reason}")
