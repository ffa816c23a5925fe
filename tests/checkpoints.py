"""Tiny random checkpoints, and transformers as the oracle for them."""

import copy
import json
import shutil
from pathlib import Path

TINY = {
    "vocab_size": 1003,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    # At transformers' default of 0.02 attention is nearly flat, and a wrong RoPE base goes unnoticed.
    "initializer_range": 0.2,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def make_checkpoint(path, model_type="llama", dtype="float32", shard_size="1GB", seed=0, **config):
    """Write a random model of this family, with random norms and biases, and a tokenizer."""
    import torch
    import transformers

    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(TINY | config))
    )
    for name, parameter in model.state_dict().items():
        if name.endswith("A_log"):  # as it is drawn, most heads forget all within a token or two
            parameter.uniform_(-5, 0)
        elif name.endswith("tid2eid"):
            draw_choices(parameter, model.config.n_routed_experts)
        elif parameter.dim() == 1 or name.endswith("_bias"):
            parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(path, max_shard_size=shard_size)
    write_tokenizer(Path(path))
    return Path(path)


def trained(model, folder, share=0.2):
    """A copy in which every parameter has moved."""
    import torch
    from safetensors.torch import load_file, save_file

    shutil.copytree(model, folder)
    torch.manual_seed(1)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        moved = {
            name: each * (1 + share * torch.randn_like(each))
            for name, each in tensors.items()
            if each.is_floating_point()
        }
        save_file(tensors | moved, file, {"format": "pt"})
    return folder


def draw_choices(table, experts):
    import torch

    table.copy_(torch.rand(len(table), experts).argsort()[:, : table.shape[1]])


def write_tokenizer(path):
    """A byte-level tokenizer of 1,000 tokens: three special ones, the bytes, and pairs of letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    letters = "Ġabcdefghijklmnopqrstuvwxyz0"
    merges = [(a, b) for a in letters for b in letters[1:]][:741]
    tokens = special + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(path / "tokenizer.json"))
    names = {"bos_token": special[1], "eos_token": special[2], "pad_token": special[0]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **names}
    (path / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(file, remove=(), **changes):
    values = {key: value for key, value in json.loads(file.read_text()).items() if key not in remove}
    file.write_text(json.dumps(values | changes))


def load_oracle(model):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval().requires_grad_(False)


def oracle_logits(oracle, tokens):
    """[len(tokens), vocabulary]"""
    import torch

    return oracle(torch.tensor([list(tokens)])).logits[0]
