"""A GGUF model's tensors, under the names and in the order of rows that transformers' checkpoints have."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from loguru import logger

from halimede.config.checkpoint import Checkpoint
from halimede.config.gguf import INDEX
from halimede.config.text import read_json
from halimede.kernels.weights.formats import Part, Quantized
from halimede.models.weights.base import Reader, Weights, around
from halimede.models.weights.files import FLOATS, Stored, slices
from halimede.models.weights.gguf_blocks import TYPES
from halimede.protocol.errors import LoadError

_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_GPT2_NAMES = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": "lm_head"}
_GPT2_NAMES |= {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
_GPT2_NAMES |= {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
_GLM_NAMES = _NAMES | {"ffn_up": "mlp.gate_up_proj"}
_OWN_NAMES = {"gpt2": _GPT2_NAMES, "glm4": _GLM_NAMES, "chatglm": _GLM_NAMES}
_PAIRED = ("llama", "minicpm")  # their Q and K have RoPE's pairs side by side


class _Rows(NamedTuple):
    """Some rows of a stored tensor. A vector's values count as rows here."""

    name: str
    first: int
    shape: tuple[int, ...]


class GgufWeights(Weights):
    def __init__(self, checkpoint: Checkpoint) -> None:
        index = read_json(checkpoint.path / INDEX)
        self._architecture, self._tensors, self._config = index["architecture"], index["tensors"], checkpoint.config
        self._rows = {name: rows for stored in self._tensors for name, rows in self._translate(stored)}
        own = {name: self._tensors[rows.name] for name, rows in self._rows.items()}
        stored = {name: Stored(own[name]["file"], rows.shape, own[name]["type"]) for name, rows in self._rows.items()}
        super().__init__(min(each.file for each in stored.values()), stored)

        kinds = {tensor["type"] for tensor in self._tensors.values()}
        self.dtype = torch.float32 if kinds == {"F32"} else torch.bfloat16 if "BF16" in kinds else torch.float16
        if others := sorted(kinds - TYPES.keys() - FLOATS.keys()):
            logger.warning("{} has tensors of type {}, which are widened to 16 bits", self.source, ", ".join(others))

    def read(self, name: str, shape: tuple[int, ...], *parts: range) -> torch.Tensor:
        self.expect(name, shape)
        rows, stored = self._rows[name], self._tensors[self._rows[name].name]["shape"]
        whole = self._load(rows.name, range(math.prod(stored[:-1])), range(stored[-1]))
        values = (whole.dequantize() if isinstance(whole, Quantized) else whole).view(-1, *shape[1:])
        return self._unpaired(name, values[rows.first : rows.first + shape[0]])[slices(parts)]

    def reader(self, name: str, shape: tuple[int, ...], expert: int | None, transposed: bool) -> tuple[Reader, int]:
        kind, (stored, first, _) = self.expect(name, shape).dtype, self._rows[name]

        def read(rows: range, columns: range) -> Part:
            return self._unpaired(name, self._load(stored, range(first + rows.start, first + rows.stop), columns))

        return read, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[str(kind)]][0]

    def _translate(self, stored: str) -> Iterator[tuple[str, _Rows]]:
        layer, part, kind = re.fullmatch(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", stored, re.DOTALL).groups()  # type: ignore[union-attr]
        prefix = "" if layer is None else f"h.{layer}." if self._architecture == "gpt2" else f"model.layers.{layer}."
        names, shape = _OWN_NAMES.get(self._architecture, _NAMES), tuple(self._tensors[stored]["shape"])
        if (experts := re.fullmatch(r"ffn_(gate|up|down)_exps", part)) and len(shape) == 3 and shape[0] <= 1 << 16:
            for expert in range(shape[0]):
                yield (
                    f"{prefix}mlp.experts.{expert}.{experts[1]}_proj{kind}",
                    _Rows(stored, expert * shape[1], shape[1:]),
                )
        elif part == "attn_qkv" and part not in names:
            keys = self._config["num_key_value_heads"] * self._config["head_dim"]
            first, sizes = 0, {"q": shape[0] - 2 * keys, "k": keys, "v": keys}
            for letter, size in sizes.items():
                yield f"{prefix}self_attn.{letter}_proj{kind}", _Rows(stored, first, (size, *shape[1:]))
                first += size
        else:
            yield prefix + names.get(part, part) + kind, _Rows(stored, 0, shape)

    def _unpaired(self, name: str, values: Any) -> Any:
        """`values` are whole heads."""
        if self._architecture not in _PAIRED or not re.search(r"\.[qk]_proj\.", name):
            return values
        return values[torch.arange(len(values)).view(-1, self._config["head_dim"] // 2, 2).transpose(1, 2).flatten()]

    def _load(self, name: str, rows: range, columns: range) -> Part:
        """It is read and not mapped, so that the file takes up none of this process's memory."""
        tensor = self._tensors[name]
        kind = gguf.GGMLQuantizationType[tensor["type"]]
        count, size = gguf.GGML_QUANT_SIZES[kind]
        blocks, wanted = tensor["shape"][-1] // count, around(columns, count)
        try:
            start = tensor["offset"] + rows.start * blocks * size
            data = np.fromfile(tensor["file"], np.uint8, len(rows) * blocks * size, offset=start)
            cut = torch.from_numpy(data.reshape(len(rows), blocks, size)[:, wanted.start : wanted.stop])
            first, last = columns.start % count, columns.start % count + len(columns)
            if kind.name in FLOATS:
                return cut.flatten(1).contiguous().view(FLOATS[kind.name])
            if kind.name in TYPES:
                return TYPES[kind.name](cut).columns(first, last)
            return torch.from_numpy(gguf.quants.dequantize(cut.flatten(1).contiguous().numpy(), kind)[:, first:last])
        except (OSError, ValueError, NotImplementedError) as error:
            raise LoadError(f"{tensor['file']}: {name}, of type {kind.name}, cannot be read: {error}") from None
