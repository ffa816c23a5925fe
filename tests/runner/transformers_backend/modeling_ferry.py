"""A checkpoint's own code, in the old style: its own attention, and a cache of tuples."""

import torch
from torch import nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class FerryConfig(PretrainedConfig):
    model_type = "ferry"

    def __init__(self, vocab_size=1003, hidden_size=32, num_hidden_layers=2, flaw=None, **rest):
        self.vocab_size, self.hidden_size, self.num_hidden_layers = vocab_size, hidden_size, num_hidden_layers
        self.flaw = flaw
        super().__init__(**rest)


class Layer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(size), nn.Linear(size, 3 * size), nn.Linear(size, size)

    def forward(self, x, past):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        if past is not None:
            k, v = torch.cat([past[0], k], dim=1), torch.cat([past[1], v], dim=1)
        seen = torch.arange(k.shape[1], device=x.device)
        back = seen[-q.shape[1] :, None] - seen
        scores = (q @ k.mT / 4 - back / 8).masked_fill(back < 0, -torch.inf)
        return x + self.out(scores.softmax(dim=-1) @ v).tanh(), (k, v)


class FerryForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = FerryConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Layer(config.hidden_size) for _ in range(config.num_hidden_layers))
        self.head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, past_key_values=None, use_cache=False, return_dict=True):
        flaw = self.config.flaw
        if flaw == "broken cache" and use_cache:
            raise AttributeError("the cache class has changed")
        if flaw == "shared cache" and past_key_values:
            past_key_values = self.last
        if flaw == "fails on 1000" and (input_ids == 1000).any():
            raise RuntimeError("no ferry today")
        x, kept = self.table(input_ids), []
        for layer, past in zip(self.layers, past_key_values or [None] * len(self.layers), strict=True):
            x, present = layer(x, past)
            kept.append(present)
        self.last = tuple(kept)
        return CausalLMOutputWithPast(logits=self.head(x), past_key_values=self.last if use_cache else None)
