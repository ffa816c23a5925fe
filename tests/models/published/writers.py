"""A random checkpoint for a published config, in its layout and format, with a twin that holds the same floats.

transformers names the tensors. Its FP8 quantizer, compressed-tensors and ModelOpt make the codes and the scales.
"""

import fnmatch
import json
import re
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from tests.checkpoints import draw_choices, write_tokenizer
from tests.models.published.shrink import shrink
from tests.models.quantized.producers import mxfp4_experts, rewritten
from tests.models.test_loading import edit_tensors

_KNOWN_AS = {"kimi_k2": "deepseek_v3"}
_NEVER_QUANTIZED = re.compile(
    r"vis(ion|ual)|projector|patch_merge|embed|norm|head\b|\.(gate|router|router\.proj|shared_expert_gate)$|weights_proj|compressor"
)


def auto_class(config):
    if config["architectures"][0] == "BertModel":
        return transformers.AutoModel
    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def write_published(sample, folder):
    """Gives the checkpoint, and its twin."""
    config, source = shrink(json.loads((sample / "config.json").read_text())), folder / "source"
    _write_floats(_plain(config), source)
    settings = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config") or {}
    apart = sample / "hf_quant_config.json"
    if apart.exists():
        settings = json.loads(apart.read_text())["quantization"] | {"quant_method": "modelopt"}
    if settings.get("quant_method") == "mxfp4":
        model, twin = mxfp4_experts(source, folder)
    else:
        stored, floats = _quantized(load_file(source / "model.safetensors"), settings)
        if config["model_type"] == "deepseek_v4":
            stored = _as_deepseek_v4(stored, floats)
        model = rewritten(source, folder / "model", lambda tensors: (tensors.clear(), tensors.update(stored)))
        twin = rewritten(source, folder / "twin", lambda tensors: tensors.update(floats))
    (model / "config.json").write_text(json.dumps(config))
    if apart.exists():
        (model / apart.name).write_text(apart.read_text())
    return model, twin


def _plain(config):
    plain = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    if "text_config" in config:
        plain["text_config"] = _plain(config["text_config"])
    return plain | {key: _KNOWN_AS.get(config[key], config[key]) for key in ["model_type"] if key in config}


def _write_floats(config, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = auto_class(config).from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):
            values.uniform_(-5, 0)
        elif name.endswith("tid2eid"):
            draw_choices(values, config["n_routed_experts"])
        elif name.endswith("k_norm.weight") and config["model_type"] == "gemma4":  # it is attention's only scale
            values.copy_((1 + 0.1 * torch.randn_like(values)) * len(values) ** -0.5)
        elif values.dim() == 1:
            values += 0.1 * torch.randn_like(values)
        elif values.is_floating_point():
            values.normal_(0, 0.06)
    model.save_pretrained(folder)
    if config["model_type"] == "kimi_k25":  # transformers gives its layers the name of the image encoder's
        edit_tensors(folder, lambda t: t.update({k.replace("model.blocks", "model.layers"): t.pop(k) for k in list(t)}))
    write_tokenizer(folder)


def _quantized(tensors, settings):
    """The tensors to store, and the values of those that were quantized."""
    stored, floats = {}, {}
    for name, values in tensors.items():
        if settings and re.search(r"feed_forward\.experts\.(gate_up|down)_proj$", name):
            stored |= _llama4_experts(name, values, settings, floats)
        elif (
            settings
            and values.dim() == 2
            and name.endswith(".weight")
            and (write := _writer(name.removesuffix(".weight"), settings))
        ):
            parts, floats[name] = write(values)
            stored |= {f"{name.removesuffix('.weight')}.{part}": each for part, each in parts.items()}
        else:
            stored[name] = values
        if settings.get("kv_cache_quant_algo") and (key := re.search(r"\.([kv])_proj\.weight$", name)):
            stored[name.replace("weight", f"{key[1]}_scale")] = torch.tensor(0.05)
    return stored, floats


def _as_deepseek_v4(stored, floats):
    """Its own names, E8M0 scales, and FP4 experts. Nothing here writes those, so their codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name, values in floats.items():
        scale = stored.pop(f"{name}_scale_inv")
        if ".experts." in name:
            blocks = torch.randint(256, (1, len(values), values.shape[1] // 32, 16), dtype=torch.uint8)
            powers = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            floats[name] = convert_moe_packed_tensors(blocks, powers, dtype=torch.float32)[0].T
            stored[name], scale = blocks[0].flatten(1).view(torch.int8), powers[0].view(torch.float8_e8m0fnu)
        else:
            scale = scale.to(torch.float8_e8m0fnu)
            floats[name] = stored[name].float() * torch.kron(scale.float(), torch.ones(128, 128))
        stored[name.removesuffix("weight") + "scale"] = scale
    names = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc": "hc_head", r"attn\.norm": "attn.kv_norm"}
    for old, new in names.items():
        stored = {re.sub(old, new, name): values for name, values in stored.items()}
    return stored


def _llama4_experts(name, values, settings, floats):
    """llm-compressor makes a linear layer of each part of each."""
    module, _, own = name.rpartition(".")
    names, stored, results = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own], {}, []
    for index, expert in enumerate(values):
        written = [_compressed(part.T, settings) for part in expert.chunk(len(names), dim=1)]
        for each, (parts, _) in zip(names, written, strict=True):
            stored |= {f"{module}.{index}.{each}.{part}": tensor for part, tensor in parts.items()}
        results.append(torch.cat([rounded.T for _, rounded in written], dim=1))
    floats[name] = torch.stack(results)
    return stored


def _writer(module, settings):
    if listed := settings.get("quantized_layers"):
        algorithm = listed.get(module, {}).get("quant_algo")
        return algorithm and (lambda values: modelopt(values, algorithm))
    patterns = [
        each for key in ("modules_to_not_convert", "ignore", "exclude_modules") for each in settings.get(key) or ()
    ]
    if _NEVER_QUANTIZED.search(module) or any(_names(each, module) for each in patterns):
        return None
    method = settings["quant_method"]
    if method == "modelopt":
        return lambda values: modelopt(values, settings["quant_algo"])
    return lambda values: (_fp8 if method == "fp8" else _compressed)(values, settings)


def _names(pattern, module):
    return re.match(pattern[3:], module) if pattern.startswith("re:") else fnmatch.fnmatch(module, pattern)


def _fp8(values, settings):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    (rows, columns), block = values.shape, settings["weight_block_size"] or values.shape
    config = transformers.FineGrainedFP8Config(weight_block_size=tuple(block))
    padded = F.pad(values, (0, -columns % block[1], 0, -rows % block[0]))
    written = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"x.weight": [padded]})
    codes, scales = written["x.weight"][:rows, :columns], written["x.weight_scale_inv"]
    rounded = codes.float() * torch.kron(scales, torch.ones(tuple(block)))[:rows, :columns]
    if settings["activation_scheme"] == "static":
        return {"weight": codes, "weight_scale_inv": scales.view(()), "activation_scale": torch.tensor(0.1)}, rounded
    return {"weight": codes, "weight_scale_inv": scales}, rounded


def _compressed(values, settings):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = q.QuantizationScheme(**settings["config_groups"]["group_0"])
    groups = values.unflatten(1, (-1, scheme.weights.group_size or values.shape[1]))
    scale, _ = calculate_qparams(groups.amin(dim=2), groups.amax(dim=2), scheme.weights)
    compressor = BaseCompressor.get_value_from_registry(settings["format"])
    parts = compressor.compress({"weight": values, "weight_scale": scale}, scheme)
    return parts, q.fake_quantize(values, scale, None, scheme.weights)


def modelopt(values, algorithm):
    from modelopt.torch.quantization import qtensor

    if algorithm.endswith("NVFP4"):
        codes, scale, whole = qtensor.NVFP4QTensor.quantize(values, 16)
        parts = {"weight_scale": scale, "weight_scale_2": whole}
        rounded = codes.dequantize(torch.float32, scale=scale, double_scale=whole, block_sizes={-1: 16})
    else:
        codes, scale = getattr(qtensor, f"{algorithm}QTensor").quantize(values)
        parts, rounded = {"weight_scale": scale}, codes.dequantize(torch.float32, scale=scale)
    inputs = {"input_scale": torch.tensor(0.1)} if algorithm in ("FP8", "NVFP4") else {}
    return {"weight": codes._quantized_data} | parts | inputs, rounded
