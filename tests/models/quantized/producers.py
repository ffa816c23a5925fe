"""Quantized checkpoints from the libraries that write them, each with a twin that holds its weights as floats."""

import gc
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, load_oracle

AUTO_ROUND = {  # the format, and the settings
    "awq": ("auto_awq", {"bits": 4, "sym": False}),
    "gptq": ("auto_gptq", {"bits": 4}),
    "gptq-8": ("auto_gptq", {"bits": 8}),
    "llm-compressor": ("llm_compressor", {"bits": 4}),
}


def auto_round(source, folder, names):
    """Writes folder/NAME and folder/NAME-twin. It runs apart, since the library patches transformers."""
    subprocess.run([sys.executable, "-m", __name__, source, folder, *names], check=True, capture_output=True)


def _auto_round(source, folder, *names):
    from auto_round import AutoRound

    quickly = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "device_map": "cpu"}
    quickly["amp"] = False  # where a CPU has bfloat16 it would use that, and put the float32 originals back in the twin
    gc.freeze()  # it collects after every layer
    for name in names:
        layout, settings = AUTO_ROUND[name]
        for out, form in ((name, layout), (f"{name}-twin", "fake")):
            scratch = Path(folder, "scratch")
            rounder = AutoRound(source, group_size=64, **quickly, **settings)
            rounder.quantize_and_save(str(scratch), format=form)
            shutil.move(next(scratch.rglob("config.json")).parent, Path(folder, out))
            shutil.rmtree(scratch, ignore_errors=True)
        edit_json(Path(folder, f"{name}-twin", "config.json"), remove=["quantization_config"])


def rewritten(source, folder, change, **config):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", **config)
    return folder


def act_order(gptq, twin, folder):
    """The same layers with their inputs shuffled, and zeros as GPTQ's second format has them."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)[:, None]

    def order(count):
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))

    def shuffle_packed(tensors):
        for layer in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
            codes = (tensors[f"{layer}qweight"][:, None] >> shifts & 15).flatten(0, 1)
            moved = codes[order(len(codes))].unflatten(0, (-1, 8))
            tensors[f"{layer}qweight"] = (moved << shifts).sum(dim=1, dtype=torch.int32)
            tensors[f"{layer}g_idx"] = (order(len(codes)) // 64).int()
            tensors[f"{layer}qzeros"] += 0x11111111

    def shuffle_floats(tensors):
        tensors |= {name: each[:, order(each.shape[1])] for name, each in tensors.items() if "_proj.weight" in name}

    settings = json.loads((gptq / "config.json").read_text())["quantization_config"]
    settings |= {"desc_act": True, "checkpoint_format": "gptq_v2"}
    return (
        rewritten(gptq, folder / "model", shuffle_packed, quantization_config=settings),
        rewritten(twin, folder / "twin", shuffle_floats),
    )


def compressed_tensors(source, folder, scheme):
    """One of its preset schemes. The head and one layer are left alone."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, floats = load_oracle(source), {}
    ignored = ["lm_head", "model.layers.1.self_attn.k_proj"]
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=ignored))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            settings, grid = layer.quantization_scheme.weights, (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.view(grid[0], -1, grid[1], layer.in_features // grid[1])
            whole = getattr(layer, "weight_global_scale", None)
            if whole is not None:
                whole.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
            scale, zero = calculate_qparams(blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)), settings, whole)
            layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zero.view_as(layer.weight_zero_point))
            zero = getattr(layer, "weight_zero_point", None)
            floats[f"{name}.weight"] = q.fake_quantize(
                layer.weight, layer.weight_scale, zero, settings, global_scale=whole
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = rewritten(source, folder / "model", lambda tensors: (tensors.clear(), tensors.update(model.state_dict())))
    compressor.update_config(str(stored))
    return stored, rewritten(source, folder / "twin", lambda tensors: tensors.update(floats))


def modelopt(source, folder, recipe):
    """Its whole export, which declares the format in hf_quant_config.json."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    from tests.checkpoints import write_tokenizer

    model = load_oracle(source)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(100)[None]))
    export_hf_checkpoint(model, export_dir=folder / "model")
    edit_json(folder / "model/config.json", remove=["quantization_config"])
    write_tokenizer(folder / "model")
    stored = load_file(folder / "model/model.safetensors")

    def dequantize(tensors):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor

        for name in [name for name in tensors if f"{name}_scale" in stored]:
            codes, scale, whole = (stored.get(name + end) for end in ("", "_scale", "_scale_2"))
            if whole is None:
                tensors[name] = codes.float() * scale
            else:
                packed = NVFP4QTensor(tensors[name].shape, torch.float32, codes)
                tensors[name] = packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: 16})

    return folder / "model", rewritten(source, folder / "twin", dequantize)


def block_fp8(source, folder):
    """As transformers writes it, and as DeepSeek's and Qwen's FP8 checkpoints are."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings, floats = FineGrainedFP8Config(weight_block_size=(64, 64)), {}
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=settings))

    def quantize(tensors):
        for name in [name for name in tensors if re.search(r"_proj(_with_mqa|_qkv|_qkvz|_z)?\.weight", name)]:
            tensors |= quantizer.convert({name: [tensors[name]]})
            floats[name] = tensors[name].float() * torch.kron(tensors[f"{name}_scale_inv"], torch.ones(64, 64))

    stored = rewritten(source, folder / "model", quantize, quantization_config=settings.to_dict())
    return stored, rewritten(source, folder / "twin", lambda tensors: tensors.update(floats))


def mxfp4_experts(source, folder):
    """As gpt-oss is published. transformers writes this only on a GPU, so the codes are random, and it reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    floats, generator = {}, torch.Generator().manual_seed(0)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    stored = rewritten(source, folder / "model", quantize, quantization_config=settings)
    return stored, rewritten(source, folder / "twin", lambda tensors: tensors.update(floats))


def write_gguf(source, folder, kind, most_tensors=0, more=lambda writer: None, last=None):
    """A Llama or a Qwen, through the gguf library's own names, quantizers and writer.

    `more` adds keys to the header, and the tensor named `last` is written last.
    """
    import gguf

    config = json.loads((source / "config.json").read_text())
    architecture, layers = config["model_type"], config["num_hidden_layers"]
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / f"tiny-{kind}.gguf", architecture, split_max_tensors=most_tensors)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])

    vocabulary = json.loads((source / "tokenizer.json").read_text())["model"]
    tokens = sorted(vocabulary["vocab"], key=vocabulary["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    writer.add_eos_token_id(2)
    writer.add_chat_template(json.loads((source / "tokenizer_config.json").read_text())["chat_template"])
    more(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layers)

    def round_trip(tensors):
        for name, values in sorted(tensors.items(), key=lambda each: names.get_name(each[0], [".weight"]) == last):
            stored = gguf.GGMLQuantizationType[kind if values.dim() == 2 else "F32"]
            data = gguf.quants.quantize(values.float().numpy(), stored)
            tensors[name] = torch.from_numpy(gguf.quants.dequantize(data, stored).copy())
            if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
                data = data.reshape(-1, 2, config["head_dim"] // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
            writer.add_tensor(names.get_name(name, [".weight", ".bias"]), np.ascontiguousarray(data), raw_dtype=stored)

    twin = rewritten(source, folder.with_name(f"{folder.name}-{kind}-twin"), round_trip)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob(f"tiny-{kind}*.gguf")), twin


if __name__ == "__main__":
    _auto_round(*sys.argv[1:])
