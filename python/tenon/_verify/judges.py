"""Runs that give a model's activations: Tenon's own, and those of Transformers."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenon import _native
from tenon._files import read_optional_json

_REMEDY = "compare with an ops.json instead"


@dataclass(frozen=True)
class Activations:
    layers: NDArray[np.float32]  # [layers, positions, width]
    logits: NDArray[np.float32]  # [positions, vocabulary]
    experts: list[NDArray[np.int64]]  # For each layer that has them, [positions, chosen], in order of id.


@dataclass(frozen=True)
class Run:
    token_ids: list[int]
    device: str
    dtype: str
    activations: Activations
    expert_layers: list[int]
    providers: list[tuple[str, str, str]]  # Each operator that ran, with a provider's name and its kernel.
    quantizes_activations: bool = False


class NotFiniteError(ValueError):
    """A run has given a NaN or an infinity, so there is nothing to compare."""


def run_tenon(options: _native.EngineOptions, prompt: Sequence[int], max_tokens: int) -> Run:
    """The last new token is never fed back, so it has no position."""
    result = _native.record_activations(options, prompt, max_tokens)
    if not result["are_finite"]:
        raise NotFiniteError(f"the judge's activations are not finite in {result['dtype']}, so it can judge nothing")
    positions = len(prompt) + max_tokens - 1

    def rows(data: bytes) -> NDArray[np.float32]:
        return np.frombuffer(data, np.float32).reshape(positions, -1)

    experts = [np.sort(rows(ids).astype(np.int64)) for ids in result["experts"].values()]
    activations = Activations(np.stack([rows(layer) for layer in result["layers"]]), rows(result["logits"]), experts)
    providers = [(op, provider, kernel) for op, provider, kernel in result["providers"]]
    answer = (result["token_ids"], result["device"], result["dtype"])
    return Run(*answer, activations, list(result["experts"]), providers, result["are_quantized"])


def _quant_method(config: dict[str, Any]) -> str | None:
    quantization = config.get("quantization_config")
    return str(quantization.get("quant_method")).lower() if isinstance(quantization, dict) else None


def require_transformers(folder: Path) -> None:
    """Refuses what is known before Tenon loads the model, which may take minutes."""
    if (method := _quant_method(read_optional_json(folder / "config.json"))) in ("awq", "gptq"):
        raise ValueError(f"Transformers cannot compute {method} weights in float32; {_REMEDY}")
    if not all(importlib.util.find_spec(name) for name in ("torch", "transformers")):
        raise ValueError("--against transformers needs them installed: pip install torch transformers")


def require_comparable(run: Run, *, is_against_transformers: bool) -> None:
    """Refuses a comparison in which a right run would be called faulty."""
    if run.quantizes_activations and is_against_transformers:
        raise ValueError(f"Transformers does not round activations to FP8 as Tenon does; {_REMEDY}")
    if is_against_transformers and any(op.endswith("quantized_experts") for op, _, _ in run.providers):
        raise ValueError(f"Transformers does not read quantised experts exactly; {_REMEDY}")
    if run.quantizes_activations and run.dtype == "float32":
        raise ValueError(
            "this run rounds activations or its KV cache to 8 bits, where two right programs differ by far more than "
            "float32's noise; compare with --dtype bfloat16, or leave out --against"
        )


def _load_in_transformers(folder: Path, dtype: str) -> Any:
    import torch  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    transformers.logging.disable_progress_bar()
    config = read_optional_json(folder / "config.json")
    # A quantization_config lists modules by their names in the whole model.
    needs_whole = _quant_method(config) is not None and "text_config" in config
    auto: Any = transformers.AutoModelForImageTextToText if needs_whole else transformers.AutoModelForCausalLM
    try:
        model, report = auto.from_pretrained(folder, dtype=getattr(torch, dtype), output_loading_info=True)
    except Exception as error:
        raise ValueError(f"Transformers cannot load {folder} ({type(error).__name__}: {error}); {_REMEDY}") from error
    text_modules = (model.get_decoder(), model.get_output_embeddings())
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in text_modules)
    if missing := sorted(name for name in report["missing_keys"] if name.startswith(prefixes)):
        raise ValueError(f"Transformers finds no {missing[0]} in {folder}, and would make it up; {_REMEDY}")
    return model


def run_transformers(folder: Path, device: str, dtype: str, tokens: Sequence[int]) -> Activations:
    import torch  # noqa: PLC0415

    place = "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"
    model = _load_in_transformers(folder, dtype).to(place)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # Older releases choose SDPA, which ignores the cap.
    outputs: list[NDArray[np.float32]] = []

    def keep(_layer: object, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        outputs.append(hidden[0].float().cpu().numpy())

    for layer in model.get_decoder().layers:
        layer.register_forward_hook(keep)
    # In Transformers 5.17, Gemma 4's decoder returns the routers' logits, but the whole model does not.
    routers: list[torch.Tensor] = []
    model.get_decoder().register_forward_hook(lambda _, __, output: routers.extend(output.get("router_logits", ())))
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", 0)
    if getattr(config, "enable_moe_block", False):
        chosen = config.top_k_experts
    options = {"output_router_logits": True} if chosen else {}
    with torch.no_grad():
        result = model(torch.tensor([tokens], device=place), use_cache=False, **options)
    if not result.logits.isfinite().all():
        raise NotFiniteError(f"the logits of Transformers are not finite in {dtype}, so it can judge nothing")
    experts = [np.sort(router.topk(chosen).indices.cpu().numpy()) for router in routers]
    return Activations(np.stack(outputs), result.logits[0].float().cpu().numpy(), experts)
