"""Tells rounding from a fault.

The truth is the judge in float32. The noise is how far the judge itself moves from that in the dtype under test.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tenon._verify.judges import Activations

# Two right programs in float32 differ by about this, relative to a layer's output, and by this in a logit.
_LEAST_NOISE = 1e-5
_LEAST_LOGIT_NOISE = 5e-4
# A stage is at fault if this share of its positions, in prefill or in decode, pass the noise by this factor. Single
# positions do so in any program, where a router's near tie falls the other way.
_SHARE_OF_POSITIONS = 0.25
FAULT_FACTOR = 4
LEAST_POSITIONS = 16


@dataclass(frozen=True)
class Stage:
    """A layer's output, or the logits."""

    layer: int | None
    errors: list[float]  # At each position, relative to the size of the truth.
    error: float
    noise: float

    @property
    def is_fault(self) -> bool:
        return not self.error <= FAULT_FACTOR * self.noise


@dataclass(frozen=True)
class Parting:
    """A new token for which the judge, given the same tokens before it, would have picked another."""

    index: int  # In the answer, from 0.
    token_id: int
    judge_token_id: int
    margin: float  # Between the judge's logits of the two.
    noise: float  # The most that rounding moves any logit there.

    @property
    def is_fault(self) -> bool:
        return not self.margin <= 2 * self.noise


@dataclass(frozen=True)
class Comparison:
    stages: list[Stage]
    partings: list[Parting]

    @property
    def first_faulty_stage(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.is_fault), None)

    @property
    def ok(self) -> bool:
        return self.first_faulty_stage is None and not any(parting.is_fault for parting in self.partings)


def compare(ours: Activations, truth: Activations, rounded: Activations, answer: list[int]) -> Comparison:
    prompt_length = len(ours.logits) - len(answer) + 1
    with np.errstate(all="ignore"):
        stages = [
            _stage(layer, *outputs, prompt_length)
            for layer, outputs in enumerate(zip(ours.layers, truth.layers, rounded.layers, strict=True))
        ]
        our_logits, true_logits, rounded_logits = (_centred(run.logits) for run in (ours, truth, rounded))
        stages.append(_stage(None, our_logits, true_logits, rounded_logits, prompt_length))
    partings = []
    for index, token in enumerate(answer):
        row = true_logits[prompt_length - 1 + index]
        if (theirs := int(row.argmax())) != token:
            noise = max(float(np.abs(rounded_logits[prompt_length - 1 + index] - row).max()), _LEAST_LOGIT_NOISE)
            partings.append(Parting(index, token, theirs, float(row[theirs] - row[token]), noise))
    return Comparison(stages, partings)


def _centred(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """A shift of a whole row changes no probability."""
    centred: NDArray[np.float32] = logits - logits.mean(-1, keepdims=True)
    return centred


def _stage(
    layer: int | None,
    ours: NDArray[np.float32],
    truth: NDArray[np.float32],
    rounded: NDArray[np.float32],
    prompt_length: int,
) -> Stage:
    size = np.maximum(np.linalg.norm(truth, axis=-1), np.finfo(np.float32).tiny)
    errors, noises = (np.linalg.norm(run - truth, axis=-1) / size for run in (ours, rounded))
    errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)

    def level(values: NDArray[np.float32]) -> float:
        return float(np.quantile(values, 1 - _SHARE_OF_POSITIONS, method="lower"))

    phases = [errors, *(phase for phase in np.split(errors, [prompt_length]) if len(phase) >= LEAST_POSITIONS)]
    return Stage(layer, errors.tolist(), max(map(level, phases)), max(level(noises), _LEAST_NOISE))
