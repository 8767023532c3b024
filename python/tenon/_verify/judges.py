"""Runs that give a model's activations: Tenon's own, and those of Transformers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon import _native


@dataclass(frozen=True)
class Activations:
    layers: NDArray[np.float32]  # [layers, positions, width]
    logits: NDArray[np.float32]  # [positions, vocabulary]


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    device: str
    dtype: str
    activations: Activations


def run_tenon(options: _native.EngineOptions, prompt: Sequence[int], max_tokens: int) -> Run:
    """The last new token is never fed back, so it has no position."""
    result = _native.record_activations(options, prompt, max_tokens)
    positions = len(prompt) + max_tokens - 1

    def rows(data: bytes) -> NDArray[np.float32]:
        return np.frombuffer(data, np.float32).reshape(positions, -1)

    activations = Activations(np.stack([rows(layer) for layer in result["layers"]]), rows(result["logits"]))
    return Run(result["token_ids"], result["device"], result["dtype"], activations)


def require_transformers() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise ValueError("--against transformers needs them installed: pip install torch transformers")


def run_transformers(folder: Path, device: str, dtype: str, tokens: Sequence[int]) -> Activations:
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    transformers.logging.disable_progress_bar()
    place = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(place)
    outputs: list[NDArray[np.float32]] = []

    def keep(_layer: object, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        outputs.append(hidden[0].float().cpu().numpy())

    for layer in model.model.layers:
        layer.register_forward_hook(keep)
    with torch.no_grad():
        logits = model(torch.tensor([tokens], device=place), use_cache=False).logits[0]
    return Activations(np.stack(outputs), logits.float().cpu().numpy())
