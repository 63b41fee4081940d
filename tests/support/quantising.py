"""Quantised copies of a checkpoint. Each comes with a float32 copy that holds the very values that it stands for.

compressed-tensors writes its own formats. AWQ's and GPTQ's tools need a GPU, so those are packed here.
"""

import json
import re
import shutil

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

IN_DECODER = r"^(?!.*vis).*layers\.\d+\..*(_proj|\.w[123]|in_proj_qkv|in_proj_z)\.weight$"


def _words(codes, bits):
    """Packs each row's unsigned codes into int32, from the low bits up."""
    shifted = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits) << np.arange(0, 32, bits, np.uint32)
    return torch.from_numpy(np.bitwise_or.reduce(shifted, axis=2).view(np.int32))


def _asymmetric(weight, groups, bits):
    """Unsigned codes [outputs, inputs], scales and zero points [outputs, groups], and the values they make."""
    parts, top = [weight[:, groups == group] for group in groups.unique()], 2**bits - 1
    low, high = (torch.stack([reduce(part, 1) for part in parts], 1) for reduce in (torch.amin, torch.amax))
    scales = ((high - low) / top).half()
    zeros = (-low / scales).round().clamp(1, top)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(group=32):
    def pack(weight):
        codes, scales, zeros, values = _asymmetric(weight, torch.arange(weight.shape[1]) // group, 4)
        codes, zeros = (x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1) for x in (codes, zeros))
        return {"qweight": _words(codes, 4), "qzeros": _words(zeros, 4), "scales": scales.T}, values

    return pack, {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}


def gptq(bits=4, group=32, desc_act=False, layout="gptq"):
    def pack(weight):
        inputs = weight.shape[1]
        groups = (torch.randperm(inputs) if desc_act else torch.arange(inputs)) // (group if group > 0 else inputs)
        codes, scales, zeros, values = _asymmetric(weight, groups, bits)
        stored = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(layout == "gptq"), bits)}
        return stored | {"scales": scales.T, "g_idx": groups.int()}, values

    config = {"bits": bits, "group_size": group, "desc_act": desc_act, "sym": False, "checkpoint_format": layout}
    return pack, {"quant_method": "gptq"} | config


def fp8(block=None):
    def pack(weight):
        rows, columns = block or weight.shape
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
        each = (
            (largest / 448).repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
        )
        codes = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        scales = {"weight_scale_inv": largest / 448} if block else {"weight_scale": largest[0, 0] / 448}
        return {"weight": codes} | scales, codes.float() * each

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    return pack, config | ({"weight_block_size": list(block)} if block else {})


def _save_copy(source, target, weights, **changes):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file({name: x.contiguous() for name, x in weights.items()}, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | changes))
    return target


def packed(source, parent, scheme, modules=IN_DECODER):
    """Returns the quantised copy's folder, and the float32 one's."""
    (pack, config), small, exact = scheme, {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if re.search(modules, name) and weight.ndim == 2:
            stored, exact[name] = pack(weight.float())
            small |= {name.removesuffix("weight") + ending: tensor for ending, tensor in stored.items()}
        else:
            small[name], exact[name] = weight, weight.float()
    assert small.keys() != exact.keys()
    return (
        _save_copy(source, parent / "quantised", small, quantization_config=config),
        _save_copy(source, parent / "exact", exact, dtype="float32"),
    )


def compressed(source, parent, preset, **changes):
    """The same for a vision model, through compressed-tensors. `changes` are to the preset's weights."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*vis.*"])
    exact, small = (transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32") for _ in range(2))
    quantization.apply_quantization_config(small, config)
    for name, module in small.named_modules():
        if hasattr(module, "weight_scale"):
            rows, columns = (*module.weight_scale.shape, 1)[:2]
            tiles = module.weight.data.view(rows, len(module.weight) // rows, columns, -1)
            scale, zero = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
            for ending, value in {
                "weight_scale": scale,
                "weight_zero_point": zero,
                "input_scale": scale[:1, :1],
            }.items():
                if hasattr(module, ending):
                    getattr(module, ending).data.copy_(value.view(getattr(module, ending).shape))
            exact.get_submodule(name).weight.data = quantization.fake_quantize(
                module.weight.data, scale, zero, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(small)
    compressor.compress_model(small)
    for model, name in ((small, "quantised"), (exact, "exact")):
        model.save_pretrained(shutil.copytree(source, parent / name))
    compressor.update_config(parent / "quantised")
    return parent / "quantised", parent / "exact"
