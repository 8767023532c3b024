"""A provider in Triton.

tenon conform rms_norm --device cuda --plugin rms_norm_triton.py
"""

import torch
import triton
import triton.language as tl

import tenon


@triton.jit
def rms_norm_kernel(out, out_stride, rows, stride, weight, size, epsilon, block: tl.constexpr):  # noqa: ANN001, ANN201
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    inside = columns < size
    x = tl.load(rows + row * stride + columns, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / size + epsilon)
    tl.store(out + row * out_stride + columns, x * scale * tl.load(weight + columns, mask=inside), mask=inside)


def supports(input: tenon.Tensor, weight: tenon.Tensor | None) -> str | None:
    if len(input.shape) != 2 or weight is None or 0 in input.shape:
        return "takes only a matrix with a weight"
    return None


@tenon.provider("rms_norm", name="example_triton", device="cuda", supports=supports, batch_invariant=True)
def rms_norm(out: tenon.Tensor, input: tenon.Tensor, weight: tenon.Tensor, epsilon: float) -> None:
    result, rows, scales = map(torch.from_dlpack, (out, input, weight))
    count, size = rows.shape
    block = triton.next_power_of_2(size)
    rms_norm_kernel[(count,)](result, result.stride(0), rows, rows.stride(0), scales, size, epsilon, block)
