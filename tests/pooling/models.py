"""Small random encoders and decoders that pool, and what transformers makes of them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, processors

from tests.checkpoints import TINY, write_tokenizer

TEXTS = [
    "a",
    "the quick brown fox " * 9,
    "jumps over <|endoftext|> the lazy dog",
    "pack my box with five dozen jugs " * 4,
]


def make_pooling_model(path, kind="bert", head="AutoModel", modes=None, **settings):
    """Gives transformers' model. With `modes`, the folder has sentence-transformers' older files."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **TINY | {"num_hidden_layers": 3, "max_position_embeddings": 300} | settings
    )
    model = getattr(transformers, head).from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter) * (parameter.dim() == 1)
    model.save_pretrained(path)
    write_tokenizer(path)
    if "bert" in kind:
        tokenizer, second = Tokenizer.from_file(str(path / "tokenizer.json")), int(kind == "bert")
        single, marks = "<|im_start|> $A <|im_end|>", [("<|im_start|>", 1), ("<|im_end|>", 2)]
        pair = f"{single} $B:{second} <|im_end|>:{second}"
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, marks)
        tokenizer.save(str(path / "tokenizer.json"))
    if modes:
        write_modules(path, {"Pooling": {f"pooling_mode_{mode}": True for mode in modes}})
    return model


def write_modules(path, modules):
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules.items(), 1):
        listed.append({"idx": number, "path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (path / f"{number}_{kind}").mkdir(exist_ok=True)
        (path / f"{number}_{kind}/config.json").write_text(json.dumps(config))
    (path / "modules.json").write_text(json.dumps(listed))


def run(model, path, *texts):
    encoded = Tokenizer.from_file(str(path / "tokenizer.json")).encode(*texts)
    types = {"token_type_ids": torch.tensor([encoded.type_ids])} if model.config.model_type == "bert" else {}
    return model(torch.tensor([encoded.ids]), **types)


def vectors(outputs):
    return torch.tensor([output.outputs.embedding for output in outputs])
