"""Drawn pictures, tiny random image models, and transformers as the oracle for them."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tests.checkpoints import TINY, edit_json, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VISION = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def drawing(shape, colour, size=(320, 240)):
    """An "ellipse" or a "rectangle" on white."""
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    getattr(ImageDraw.Draw(image), shape)((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_uri(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def conversation(*parts):
    """One message of texts and images, in OpenAI's shape."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_uri(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def write_small_files(path, model_type):
    """All of a tiny image model but its weights. Idefics3's tiles have 32 pixels a side; a token has 8 in both."""
    from tokenizers import Tokenizer

    if model_type == "qwen3_vl":
        tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
        image, rope = "".join(tokens), {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        config = {
            "text_config": TINY | {"head_dim": 16, "rope_theta": 100.0, "rope_scaling": rope},
            "vision_config": _VISION
            | {"depth": 4, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 36}
            | {"deepstack_visual_indexes": [0, 1, 2]},
            "vision_start_token_id": 1000,
            "tie_word_embeddings": True,
        }
        settings = {"size": {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}, "patch_size": 4}
    else:
        tokens, image = ["<fake_token_around_image>", "<image>", "<global-img>"], "<image>"
        vision = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
        config = {"text_config": TINY | {"model_type": "llama"}, "vision_config": vision, "scale_factor": 2}
        settings = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    path = Path(path)
    write_tokenizer(path)
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(path / "tokenizer.json"))
    edit_json(path / "tokenizer_config.json", chat_template=_TEMPLATE.replace("IMAGE", image))
    (path / "preprocessor_config.json").write_text(json.dumps(settings | _COLOURS))
    (path / "config.json").write_text(json.dumps(config | {"model_type": model_type, "image_token_id": 1001}))
    return path


def make_image_checkpoint(path, model_type):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(write_small_files(path, model_type))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + (parameter.data if parameter.dim() == 1 else 0)
    model.save_pretrained(path)
    return Path(path)


def load_image_oracle(model):
    import torch
    import transformers

    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return oracle.eval().requires_grad_(False)


def oracle_inputs(model, *parts, **settings):
    """What transformers makes of `conversation(*parts)`. Its processors for SmolVLM2 and Qwen3-VL need torchvision,
    so only their image processors are used."""
    import transformers

    kind = transformers.AutoConfig.from_pretrained(model).model_type
    tokenizer, images = transformers.AutoTokenizer.from_pretrained(model), [p for p in parts if not isinstance(p, str)]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    if not images:
        return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False))
    if kind != "qwen3_vl":
        cutter = transformers.Idefics3ImageProcessorPil.from_pretrained(model, **settings)
        processor = transformers.Idefics3Processor(cutter, tokenizer, 64 if model == SMOLVLM else 16)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(model, **settings)(images, return_tensors="pt")
    first, *rest = text.split("<|image_pad|>")
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == 1001).int()}
