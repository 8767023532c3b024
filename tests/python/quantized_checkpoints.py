"""Quantises small checkpoints. The formats' own libraries pack the weights, and say what they stand for."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, compute_dynamic_scales_and_zp
from compressed_tensors.utils import match_targets
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support import edit_json

FP8 = {"type": "float", "num_bits": 8}
BY_TOKEN = FP8 | {"strategy": "token", "dynamic": True}
BY_GROUP = FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}
FIXED = FP8 | {"strategy": "tensor"}
INPUT_SCALE = 0.03
PROJECTIONS = r"(?!.*(visual|vision)).*layers\..*(_proj|_proj_qkv|_proj_z)"


class CompressedTensors:
    def __init__(self, weights, inputs=None, scale_dtype=torch.bfloat16):
        self.inputs = inputs
        self.scale_dtype = scale_dtype
        self.scheme = ct.QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
        name = "float-quantized" if weights.get("type") == "float" else "pack-quantized"
        self.compressor = BaseCompressor.get_value_from_registry(name)
        config = ct.QuantizationConfig(config_groups={"group_0": self.scheme}, format=name, ignore=["lm_head"])
        self.config = config.model_dump(mode="json") | {"quantization_status": "compressed"}

    def __call__(self, weight):
        """The stored tensors, and the weight that they stand for."""
        args = self.scheme.weights
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        ends = weight.reshape(-1, 1).aminmax(dim=0) if args.strategy == "tensor" else None
        scale, zero = calculate_qparams(*ends or (blocks.amin((1, 3)), blocks.amax((1, 3))), args)
        parts = {"weight": weight, "weight_scale": scale.to(self.scale_dtype), "weight_zero_point": zero}
        stored = self.compressor.compress(parts, self.scheme)
        meant = self.compressor.decompress(stored | {"weight_scale": stored["weight_scale"].float()}, self.scheme)
        return stored | ({"input_scale": torch.tensor([INPUT_SCALE])} if self.inputs == FIXED else {}), meant["weight"]


class QwenFp8:
    inputs = BY_GROUP

    def __init__(self):
        self.quantization_config = transformers.FineGrainedFP8Config()
        self.config = self.quantization_config.to_dict() | {"fmt": "e4m3", "modules_to_not_convert": ["lm_head"]}

    def __call__(self, weight):
        values, scales = Fp8Quantize(self).convert({"module.weight": weight}).values()
        meant = Fp8Dequantize(self)._dequantize_one(values, scales, output_dtype=torch.float32)
        return {"weight": values, "weight_scale_inv": scales}, meant


def random_scales(*shape, bits=4):
    return ((0.5 + torch.rand(shape)) * 0.15 / 2**bits).half()


class Awq:
    """Any bits are valid. compressed-tensors has a reader for them."""

    inputs = None

    def __init__(self, group_size):
        self.config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}

    def __call__(self, weight):
        (outputs, inputs), size = weight.shape, self.config["group_size"]
        values, zeros = (
            torch.randint(-(2**31), 2**31, (rows, outputs // 8)).int() for rows in (inputs, inputs // size)
        )
        scales = random_scales(inputs // size, outputs)
        q, scale, zero = AutoAWQConverter(group_size=size)._convert_gemm_module(values, scales, zeros)
        args = ct.QuantizationArgs(num_bits=4, group_size=size, symmetric=False)
        return {"qweight": values, "qzeros": zeros, "scales": scales}, dequantize(q, scale.float(), zero, args)


class Gptq:
    """GPTQModel is too heavy for the tests, so this follows its layout, with the packer of compressed-tensors."""

    inputs = None

    def __init__(self, bits=4, group_size=128, desc_act=False, checkpoint_format="gptq"):
        self.config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
        self.config |= {"desc_act": desc_act, "checkpoint_format": checkpoint_format}

    def __call__(self, weight):
        (outputs, inputs), bits = weight.shape, self.config["bits"]
        size = self.config["group_size"] % (inputs + 1)
        groups = torch.arange(inputs) // size
        if self.config["desc_act"]:
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        rows = int(groups.max()) + 1
        q, zero = (torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (n, outputs)) for n in (inputs, rows))
        scales = random_scales(rows, outputs, bits=bits)
        ones = sum(1 << shift for shift in range(0, 32, bits)) if self.config["checkpoint_format"] == "gptq" else 0
        stored = {"qweight": pack_to_int32(q.char(), bits, 0), "qzeros": pack_to_int32(zero.char(), bits) - ones}
        return stored | {"scales": scales, "g_idx": groups.int()}, ((q - zero[groups]) * scales[groups].float()).T


WEIGHT_ONLY = {
    "w4a16": CompressedTensors({"num_bits": 4, "group_size": 128}),
    "w4a16-zeros": CompressedTensors({"num_bits": 4, "group_size": 32, "symmetric": False}, None, torch.float16),
    "w8a16": CompressedTensors({"num_bits": 8, "strategy": "channel", "symmetric": False}, None, torch.float32),
    "fp8-weights": CompressedTensors(FP8 | {"strategy": "block", "block_structure": [96, 96]}),
    "awq": Awq(128),
    "gptq": Gptq(),
    "gptq-desc-act": Gptq(group_size=64, desc_act=True),
    "gptq-8": Gptq(bits=8, group_size=-1),
    "gptq-v2": Gptq(group_size=96, checkpoint_format="gptq_v2"),
}
W8A8 = {
    "qwen-fp8": QwenFp8(),
    "fp8-block": CompressedTensors(FP8 | {"strategy": "block", "block_structure": [128, 128]}, BY_GROUP),
    "fp8-channel": CompressedTensors(FP8 | {"strategy": "channel"}, BY_TOKEN),
    "fp8-static": CompressedTensors(FP8 | {"strategy": "tensor"}, FIXED),
}
SCHEMES = WEIGHT_ONLY | W8A8


class Groups:
    """A group of compressed-tensors for each target, from the name of its scheme. The library picks among them."""

    def __init__(self, by_target):
        self.by_target = by_target
        groups = {
            f"group_{index}": SCHEMES[name].config["config_groups"]["group_0"] | {"targets": [target]}
            for index, (target, name) in enumerate(by_target.items())
        }
        self.config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}

    def pick(self, module):
        return SCHEMES[self.by_target[match_targets(module, torch.nn.Linear(1, 1), self.by_target)[0]]]


@dataclass(frozen=True)
class Quantized:
    folder: Path
    judge: Path  # The same model, with what the weights stand for in float32.
    weights: dict[str, torch.Tensor]  # Those weights, by module.


def modules_of(name, tensor):
    """Quantisers give each expert modules of its own."""
    if not (stack := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj", name)):
        return {name.removesuffix(".weight"): tensor} if name.endswith(".weight") else {}
    kinds = ["gate", "up"] if stack[2] == "gate_up" else ["down"]
    pieces = tensor.flatten(0, 1).chunk(len(tensor) * len(kinds))
    return {f"{stack[1]}.{i // len(kinds)}.{kinds[i % len(kinds)]}_proj": piece for i, piece in enumerate(pieces)}


def quantize(source, target, scheme, pattern=PROJECTIONS):
    """`scheme` may also be a function that picks one for a module, with a `config`."""
    torch.manual_seed(0)
    stored, meant, weights = {}, load_file(source / "model.safetensors"), {}
    for name, tensor in meant.items():
        modules = modules_of(name, tensor)
        if not modules or not all(re.fullmatch(pattern, module) for module in modules):
            stored[name] = tensor
            continue
        for module, weight in modules.items():
            parts, weights[module] = (scheme.pick(module) if hasattr(scheme, "pick") else scheme)(weight)
            stored |= {f"{module}.{key}": part.contiguous() for key, part in parts.items()}
        meant[name] = torch.cat([weights[module] for module in modules]).reshape(tensor.shape).contiguous()
    result = Quantized(target / "model", target / "judge", weights)
    for folder, tensors in ((result.folder, stored), (result.judge, meant)):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        save_file(tensors, folder / "model.safetensors")
    edit_json(result.folder / "config.json", quantization_config=json.loads(json.dumps(scheme.config)))
    return result


class QuantizedInputs(torch.overrides.TorchFunctionMode):
    """While this is active, compressed-tensors rounds the input of each of a judge's projections."""

    def __init__(self, judge, inputs):
        super().__init__()
        self.args = ct.QuantizationArgs(**inputs)
        judge.set_experts_implementation("eager")
        named = ((name.removesuffix(".weight"), each) for name, each in judge.named_parameters())
        self.spans = [(w.data_ptr(), w.data_ptr() + w.nbytes) for name, w in named if re.fullmatch(PROJECTIONS, name)]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and any(a <= args[1].data_ptr() < b for a, b in self.spans):
            x = args[0].reshape(1, -1, args[0].shape[-1])
            scale, zero = torch.tensor([INPUT_SCALE]), None
            if self.args.dynamic:
                scale, zero = compute_dynamic_scales_and_zp(x, self.args, module=None)
            args = (fake_quantize(x, scale, zero, self.args).view_as(args[0]).to(x.dtype), *args[1:])
        return function(*args, **kwargs or {})
