"""Quantizes matrices into each stored format. A writer gives a module's tensors, and the weights that they mean."""

import json
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from manymodal.weights.roles import role_of


def _rounded(weight, bits, groups, symmetric=False):
    """The codes, scales and zeros, and their weights. `groups` has each input's."""
    members, top = [weight[:, groups == group] for group in range(groups.max() + 1)], 2**bits - 1
    low, high = (torch.stack([end(x, 1) for x in members], 1) for end in (torch.amin, torch.amax))
    low, high = (-low.abs().maximum(high), low.abs().maximum(high)) if symmetric else (low.clamp(max=0), high.relu())
    scales = ((high - low) / top).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top).long()
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def _words(fields, bits, order=None):
    order = order or range(32 // bits)
    return sum(fields[:, column :: len(order)] << place * bits for place, column in enumerate(order))


def _awq(weight, size):
    codes, scales, zeros, meant = _rounded(weight, 4, torch.arange(weight.shape[1]) // size)
    qweight, qzeros = (_words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]).int() for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, meant


def _shuffled_groups(inputs, size):
    """Layers that read the same input are given the same order."""
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)).int() // size


def _gptq(weight, config):
    (outputs, inputs), bits = weight.shape, config["bits"]
    size = inputs if config["group_size"] == -1 else config["group_size"]
    groups = _shuffled_groups(inputs, size) if config["desc_act"] else torch.arange(inputs).int() // size
    codes, scales, zeros, meant = _rounded(weight, bits, groups, config["sym"])
    qzeros = _words(zeros.T - int(config["checkpoint_format"] == "gptq"), bits).int()
    tensors = {"qweight": _words(codes, bits).int().T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}
    return tensors | {"bias": torch.zeros(outputs)}, meant


def _block_fp8(weight, side):
    outputs, inputs = weight.shape
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], side, ceil_mode=True)[0] / 448
    spread = scales.repeat_interleave(side, 0).repeat_interleave(side, 1)[:outputs, :inputs]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


def _by_compressed_tensors(weight, layout, arguments):
    """Its own package writes the tensors, and says what they mean."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))
    if side := (arguments.get("block_structure") or [0])[0]:
        groups = weight.unfold(0, side, side).unfold(1, side, side).flatten(2)
    else:
        groups = weight.view(1, -1) if arguments["strategy"] == "tensor" else weight.unflatten(1, (1, -1))
        groups = weight.unflatten(1, (-1, arguments["group_size"])) if "group_size" in arguments else groups
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress({"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}, scheme)
    return tensors | {"input_scale": torch.ones(1)}, compressor.decompress(tensors, scheme)["weight"].float()


def awq(size):
    return {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}, partial(_awq, size=size)


def gptq(bits, size, *, sym=False, desc_act=False, layout="gptq"):
    config = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": layout}
    return config | {"quant_method": "gptq"}, partial(_gptq, config=config)


def block_fp8(side):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    return config, partial(_block_fp8, side=side)


def compressed(layout, bits, strategy, **arguments):
    arguments = {"num_bits": bits, "type": "int", "strategy": strategy} | arguments
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return config, partial(_by_compressed_tensors, layout=layout, arguments=arguments)


def quantized_copy(source, folder, stored_format, *, spoil=lambda weight: weight):
    """Gives two folders: the checkpoint with its layers quantized, and one with the weights that those mean."""
    config, write = stored_format
    meant = dict(stored := _tensors(source))
    for name, weight in list(stored.items()):
        if weight.ndim == 2 and role_of(name) == "layer":
            meant[name], parts = write(weight.float())[1], write(spoil(stored.pop(name).float()))[0]
            stored = {name.removesuffix("weight") + part: x for part, x in parts.items()} | stored
        elif weight.ndim == 3 and ".experts." in name and config["quant_method"] == "fp8":
            parts, values = zip(*map(write, weight.float()), strict=True)
            meant[name] = torch.stack(values)
            stored |= {name + part.removeprefix("weight"): torch.stack([x[part] for x in parts]) for part in parts[0]}
    return _saved(source, folder, config, stored, meant)


def mxfp4_copy(source, folder, is_scrambled):
    """Likewise, with random experts."""
    meant = dict(stored := _tensors(source))
    for name in [name for name, weight in stored.items() if weight.ndim == 3]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
        meant[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        stored |= {f"{name}_blocks": blocks.roll(int(is_scrambled), 3), f"{name}_scales": scales}
    return _saved(source, folder, {"quant_method": "mxfp4"}, stored, meant)


def _tensors(source):
    return {name: x for shard in source.glob("*.safetensors") for name, x in load_file(shard).items()}


def _saved(source, folder, config, stored, meant):
    quantized, dense = folder / "quantized", folder / "dense"
    for target, tensors in ((quantized, stored), (dense, meant)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*"))
        save_file({name: x.contiguous() for name, x in tensors.items()}, target / "model.safetensors", {"format": "pt"})
    stated = json.loads((source / "config.json").read_text())
    (quantized / "config.json").write_text(json.dumps(stated | {"quantization_config": config}))
    return quantized, dense
