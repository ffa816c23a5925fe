"""How a tensor that a model asks for comes from a GGUF file's, and the changes of llama.cpp's converter undone."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Config = dict[str, Any]


class View(NamedTuple):
    sources: tuple[str, ...]  # stored tensors, one below another
    shape: tuple[int, ...]
    rows: Callable[[Tensor], Tensor] | None = None  # which of their rows each of its own is, counted across a stack
    columns: Tensor | None = None  # likewise
    compute: Callable[..., Tensor] | None = None  # or else it is made from their floats


class Views(dict[str, View]):
    def matching(self, pattern: str) -> Iterator[tuple[re.Match[str], View]]:
        return iter([(found, view) for name, view in self.items() if (found := re.search(pattern, name))])

    def change(self, pattern: str, **fields: Any) -> None:
        for found, view in self.matching(pattern):
            self[found.string] = view._replace(**fields)

    def fuse(self, parts: tuple[str, ...], whole: str, alternate: bool = False) -> None:
        """Tensors whose names differ only so become one. In a stack, each expert has its rows of all of them."""
        for found, first in self.matching(re.escape(parts[0])):
            names = [found.string.replace(parts[0], part) for part in parts]
            if not all(name in self and self[name].shape == first.shape for name in names):
                continue
            sources, name = tuple(self.pop(each).sources[0] for each in names), found.string.replace(parts[0], whole)
            if name.endswith("_bias"):
                shape = first.shape[0], len(parts) * first.shape[1]
                self[name] = View(sources, shape, compute=lambda *each: torch.stack(each, 1 + alternate).flatten(1))
            elif len(first.shape) == 3:
                count, size, inputs = first.shape
                rows = partial(_fused_rows, count, size, len(parts), alternate)
                self[name] = View(sources, (count, len(parts) * size, inputs), rows)
            else:
                self[name] = View(sources, (len(parts) * first.shape[0], *first.shape[1:]))


def _fused_rows(count: int, size: int, parts: int, alternate: bool, rows: Tensor) -> Tensor:
    expert, within = rows // (parts * size), rows % (parts * size)
    part, row = (within % parts, within // parts) if alternate else (within // size, within % size)
    return (part * count + expert) * size + row


def split_qkv(views: Views, config: Config) -> None:
    keys = config["num_key_value_heads"] * config["head_dim"]
    for found, view in views.matching(r"\{qkv\}"):
        del views[found.string]
        first, names = 0, ("query", "key", "value") if ".self." in found.string else "qkv"
        for name, size in zip(names, (view.shape[0] - 2 * keys, keys, keys), strict=True):
            part = View(view.sources, (size, *view.shape[1:]), partial(torch.add, other=first))
            views[found.string.replace("{qkv}", name)], first = part, first + size


def stack_experts(views: Views, config: Config) -> None:
    views.fuse((".experts.gate_proj", ".experts.up_proj"), ".experts.gate_up_proj", config["model_type"] == "gpt_oss")


def unpair(views: Views, config: Config) -> None:
    """Q and K have RoPE's pairs side by side."""
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    for found, view in views.matching(r"\.[qk]_proj\."):
        views[found.string] = view._replace(rows=partial(_paired_rows, dim, view.rows))


def _paired_rows(dim: int, then: Callable[[Tensor], Tensor] | None, rows: Tensor) -> Tensor:
    paired = rows // dim * dim + rows % (dim // 2) * 2 + rows % dim // (dim // 2)
    return then(paired) if then else paired


def centre_norms(views: Views, config: Config) -> None:
    """The family adds 1 to its norms' weights, and the file has done so already."""
    views.change(r"(?<!linear_attn\.)norm(_embedding|_hidden)?\.weight$", compute=lambda weight: weight - 1)


def recurrent_layers(views: Views, config: Config) -> None:
    views.change(r"\.A_log$", compute=lambda rates: (-rates).log())
    for found, view in views.matching(r"(mamba|mixer)\.norm\.weight$"):
        views[found.string] = view._replace(shape=(math.prod(view.shape),))


def split_gates(views: Views, config: Config) -> None:
    """Qwen3-Next has b and a in one matrix, key head by key head."""
    group = config["linear_num_value_heads"] // config["linear_num_key_heads"]
    for found, view in views.matching("in_proj_ba") if config["model_type"] != "qwen3_next" else ():
        del views[found.string]
        for half, letter in enumerate("ba"):
            own = View(view.sources, (view.shape[0] // 2, view.shape[1]), partial(_gate_rows, group, half))
            views[found.string.replace("in_proj_ba", f"in_proj_{letter}")] = own


def _gate_rows(group: int, half: int, rows: Tensor) -> Tensor:
    return (rows // group * 2 + half) * group + rows % group


def regroup_values(views: Views, config: Config) -> None:
    """The file has every key head's first value head, then their second ones, and so on."""
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]

    def order(dim: int, before: int = 0) -> Tensor:
        stored = torch.arange(values * dim).view(-1, keys, dim).transpose(0, 1).flatten()
        return torch.cat([torch.arange(before), before + stored])

    dim, queries_and_keys = config["linear_value_head_dim"], 2 * keys * config["linear_key_head_dim"]
    views.change(r"linear_attn\.(in_proj_qkv|conv1d)\.", rows=order(dim, queries_and_keys).__getitem__)
    views.change(r"linear_attn\.in_proj_z\.", rows=order(dim).__getitem__)
    views.change(r"linear_attn\.(in_proj_[ab]\.|A_log|dt_bias)", rows=order(1).__getitem__)
    views.change(r"linear_attn\.out_proj\.weight", columns=order(dim) if keys < values else None)


def join_expansions(views: Views, config: Config) -> None:
    """The file has each head's projections of the latent apart, and the key's transposed."""
    for found, keys in views.matching(r"k_b_proj\.weight$"):
        values = views.pop(found.string.replace("k_b_proj", "v_b_proj"))
        (heads, rank, key_dim), value_dim = views.pop(found.string).shape, values.shape[1]
        views[found.string.replace("k_b_proj", "kv_b_proj")] = View(
            keys.sources + values.sources,
            (heads * (key_dim + value_dim), rank),
            compute=lambda k, v: torch.cat([k.mT, v], dim=1).flatten(0, 1),
        )


def fuse_shared_mlp(views: Views, config: Config) -> None:
    views.fuse(("shared_mlp.gate_proj", "shared_mlp.up_proj"), "shared_mlp.input_linear")


def image_encoder(views: Views, config: Config) -> None:
    for found, up in views.matching(r"(fc1|up_proj)\.weight$"):  # older files have these two under each other's names
        down = found.string.replace("fc1", "fc2").replace("up_proj", "down_proj")
        if down in views and "merger" not in down and up.shape[0] < up.shape[1]:
            for first, second in ((found.string, down), (found.string[:-6] + "bias", down[:-6] + "bias")):
                views[first], views[second] = views[second], views[first]
    views.fuse(("attn.q.", "attn.k.", "attn.v."), "attn.qkv.")
    for found, later in views.matching(r"patch_embed\.proj\.weight\.1$"):  # a tensor for each frame
        del views[found.string]
        name, (outputs, colours, *patch) = found.string.removesuffix(".1"), later.shape
        sources, shape = views[name].sources + later.sources, (outputs, colours, 2, *patch)
        views[name] = View(sources, shape, compute=lambda *frames: torch.stack(frames, dim=2))
    for found, view in views.matching(r"patch_embedder\.input_proj"):
        shape = view.shape[0], math.prod(view.shape[1:])
        views[found.string] = View(view.sources, shape, compute=lambda weight: weight.permute(0, 2, 3, 1).flatten(1))
    views.change("mm_soft_emb_norm", compute=lambda weight: weight - 1)
