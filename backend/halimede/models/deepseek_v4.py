"""DeepSeek-V4: compressed attention, hyper-connections, and first layers whose experts go by the token's id."""

from collections.abc import Collection
from dataclasses import replace
from typing import ClassVar, cast

import torch
import torch.nn.functional as F

from halimede.config.checkpoint import rope_settings
from halimede.kernels.backend import Body
from halimede.kernels.layers import Attention, Compressor, GroupNorm, Linear, Norm, Rope, StreamGates
from halimede.kernels.linear import Matrix, Rows
from halimede.kernels.ops import Ops
from halimede.models.compressed import CompressedAttention, CompressedIndexer, CompressedKeys
from halimede.models.deepseek import Bottleneck
from halimede.models.deepseek_v4_config import SPARSE, DeepseekV4Config
from halimede.models.layers import Hidden, MoE
from halimede.models.llama import Llama
from halimede.models.moe import MIXTRAL_NAMES, load_moe
from halimede.models.sharding import scaled
from halimede.models.streams import HyperBlock, HyperConnection
from halimede.protocol.errors import LoadError


class DeepseekV4(Llama):
    config_class = DeepseekV4Config
    ships_code = True
    table_aliases: ClassVar[dict[str, str]] = {"embed.weight": "embed_tokens.weight", "head.weight": "lm_head.weight"}
    config: DeepseekV4Config

    def load(self) -> None:
        self.embedding_name = self._either(self.embedding_name, "embed.weight")
        self.head_name = self._either(self.head_name, "head.weight")
        self._ones = self.kernels.constant(torch.ones(self.config.hidden_width))
        super().load()

    def load_ropes(self) -> list[Rope | None]:
        """The second is for layers that compress. Its table begins with spare rows, for those of runs' starts."""
        s, given = self.config, self.rope_settings
        near = {"rope_theta": given["rope_theta"]} | rope_settings({"rope_parameters": given.get("main")})
        own = rope_settings({"rope_parameters": given["compress"]}) if "compress" in given else None
        far = self.make_rope({"attention_factor": 1.0} | given | (own or {"rope_theta": s.compress_rope_theta}))
        self._far_table = F.pad(far.table, (0, 0, s.sliding_window, 0))
        return [self.make_rope(near), replace(far, table=self._far_table[s.sliding_window :])]

    def load_block(self, prefix: str, index: int) -> HyperBlock:
        return HyperBlock(
            self.load_norm(prefix + "attn_norm"),
            self.load_mixer(prefix, index),
            self.load_norm(prefix + "ffn_norm"),
            self.load_mlp(prefix, index),
            self._load_connection(prefix + "hc_attn", writes=True),
            self._load_connection(prefix + "hc_ffn", writes=True),
            rope=int(self.config.layer_types[index] in self.config.compress_rates),
        )

    def load_final_norm(self) -> Norm:
        name = self._either("hc_head_fn", "model.hc_head.hc_fn").removesuffix("_fn")
        self._last_connection = self._load_connection(name, writes=False)
        return super().load_final_norm()

    def embed(self, ops: Ops[Rows]) -> Rows:
        x = streams = super().embed(ops)
        for _ in range(self.config.hc_mult - 1):
            streams = ops.concat(streams, x)
        return streams

    def forward(self, ops: Ops[Rows], x: Rows, wanted: Collection[int] = (), defer: bool = False) -> Body[Rows]:
        angles, outputs = [ops.rotary(rope) if rope else None for rope in self.ropes], list[Rows]()
        for index, block in zip(self.layers, self.blocks, strict=True):
            x = cast(HyperBlock, block)(ops, x, angles[block.rope])
            outputs += [x] * (index in wanted)
        return Body(outputs, lambda own: self.logits(own, Hidden(self._last_connection.read(own, own.pick(x))[0])))

    def load_mixer(self, block: str, index: int) -> CompressedAttention:
        s, prefix, dim, groups = (
            self.config,
            block + "attn.",
            self.config.head_dim,
            self.parallel.share(self.config.o_groups),
        )
        heads, grouped = scaled(groups, s.num_attention_heads // s.o_groups), s.o_groups * s.o_lora_rank
        sinks = self.kernels.constant(self.weights.read(prefix + "attn_sink", (s.num_attention_heads,), heads))
        core = Attention(len(heads), 1, dim, dim**-0.5, s.sliding_window, latent=dim, sinks=sinks)
        queries = [(prefix + "wq_b", s.num_attention_heads * dim, scaled(heads, dim))]
        key_norm = self._either(prefix + "kv_norm.weight", prefix + "norm.weight").removesuffix(".weight")
        first_out = prefix + "wo_a.weight", (grouped, s.num_attention_heads // s.o_groups * dim)
        rows = [scaled(range(group, group + 1), s.o_lora_rank) for group in groups]
        attention = CompressedAttention(
            Bottleneck(self._whole(prefix, ["wq_a"], s.q_lora_rank), self.load_norm(prefix + "q_norm", s.q_lora_rank)),
            self.matrices.load(self.read_column_parallel(queries, False, s.q_lora_rank)),
            GroupNorm(Norm(self.kernels.constant(torch.ones(len(heads) * dim)), s.rms_norm_eps), len(heads), dim),
            Bottleneck(self._whole(prefix, ["wkv"], dim), self.load_norm(key_norm, dim)),
            self.kernels.add_attention(core),
            self.matrices.load_per_head([Linear(self.weights.matrix(*first_out, own)) for own in rows]),
            len(groups),
            self.load_row_parallel(prefix + "wo_b", grouped, scaled(groups, s.o_lora_rank), False),
        )
        if s.layer_types[index] in s.compress_rates:
            attention.distant = self._load_keys(prefix, "compressor", index, 0, dim)
            attention.core.distant = attention.distant.store
        if s.layer_types[index] == SPARSE:
            attention.indexer = CompressedIndexer(
                self._whole(prefix, ["indexer.wq_b"], s.index_n_heads * s.index_head_dim, s.q_lora_rank),
                self._load_keys(prefix, "indexer.compressor", index, s.index_n_heads, s.index_head_dim),
                self._whole(prefix, ["indexer.weights_proj"], s.index_n_heads),
            )
        return attention

    def load_mlp(self, block: str, index: int) -> MoE:
        s, prefix, size = self.config, block + "ffn.", self.config.moe_intermediate_size
        moe, shared = load_moe(self, s, prefix, MIXTRAL_NAMES), prefix + "shared_experts."
        moe.shared = mlp = self.load_projections([shared + "w1", shared + "w3"], shared + "w2", size, biased=False)
        mlp.up.activation, mlp.up.limit = "swiglu_clamped", s.swiglu_limit
        experts = moe.experts
        experts.up.activation, experts.up.limit = "swiglu_clamped", s.swiglu_limit
        experts.sigmoid, experts.root_softplus = True, s.scoring_func == "sqrtsoftplus"
        if s.is_hashed(index):
            experts.by_token = self._load_choices(prefix + "gate.tid2eid")
        else:
            experts.bias = self.kernels.constant(self.weights.read(prefix + "gate.bias", (s.num_experts,)))
        return moe

    def _load_choices(self, name: str) -> torch.Tensor:
        s = self.config
        table = self.weights.read_integers(name, (s.vocab_size, s.num_experts_per_tok))
        if table.min() < 0 or table.max() >= s.num_experts or not table.sort().values.diff().all():
            raise LoadError(f"{self.weights.source}: {name} must give each token different experts of {s.num_experts}")
        return self.kernels.constant(table, torch.int32)

    def _load_keys(self, block: str, part: str, index: int, heads: int, dim: int) -> CompressedKeys:
        """Layers of one kind share a place for their compressed keys, as many as a run leaves slots for."""
        s, kind, prefix = self.config, self.config.layer_types[index], f"{block}{part}."
        stride, width, lanes = s.compress_rates[kind], s.series(kind) * dim, s.lanes(kind)
        inputs = self.kernels.add_attention(Attention(0, 1, 2 * width, 1.0, s.sliding_window, latent=2 * width))
        self.side_caches[f"the inputs of layer {index}'s {part}"] = inputs
        biases = torch.cat(self.weights.read(prefix + "ape", (stride, width)).split(dim, dim=1))

        alike = [layer for layer in s.layers_of(kind) if layer in self.layers]
        lane, runs = alike.index(index) % lanes, max(self.checkpoint.max_model_len // stride, 1)
        name = f"the keys of the {part} of layers {alike[alike.index(index) - lane :][:lanes]}"
        if not lane:
            top_k = min(s.index_topk, runs) if kind == SPARSE else runs
            store = Attention(heads, 1, dim, 1.0, latent=dim, top_k=top_k, stride=stride)
            self.side_caches[name] = self.kernels.add_attention(store)
        return CompressedKeys(
            self._whole(prefix, ["wkv", "wgate"], width),
            Compressor(inputs, stride, self.kernels.constant(biases)),
            self.load_norm(prefix + "norm", dim),
            Rope(self._far_table[s.sliding_window + 1 - stride :], cast(Rope, self.ropes[1]).axes),
            replace(self.side_caches[name], lane=lane),
        )

    def _load_connection(self, name: str, writes: bool) -> HyperConnection:
        s, count = self.config, self.config.hc_mult
        sizes = [count, count, count * count] if writes else [count]
        scales = self.weights.read(name + "_scale", (len(sizes),)).repeat_interleave(torch.tensor(sizes))
        scales, biases = map(self.kernels.constant, (scales, self.weights.read(name + "_base", (sum(sizes),))))
        projection = self.matrices.load(Linear(self.weights.matrix(name + "_fn", (sum(sizes), s.hidden_width))))
        gates = StreamGates(count, scales, biases, s.hc_sinkhorn_iters, s.hc_eps)
        return HyperConnection(Norm(self._ones, s.rms_norm_eps), projection, gates)

    def _whole(self, prefix: str, names: list[str], outputs: int, inputs: int = 0) -> Matrix:
        """Every rank has all of it."""
        parts = [(prefix + name, outputs, range(outputs)) for name in names]
        return self.matrices.load(self.read_column_parallel(parts, False, inputs))

    def _either(self, usual: str, other: str) -> str:
        """transformers saves a few tensors under names other than the published ones."""
        return other if other in self.weights else usual
