"""Drawn pictures, tiny random image models, and transformers as the oracle for them."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tests.checkpoints import TINY, edit_json, write_tokenizer
from tests.models.families import GEMMA_4

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ {'image': 'IMAGE', 'video': 'VIDEO'}.get(part.type, part.text) }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VISION = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4, "initializer_range": 0.2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
_LLAVA_NAMES = {r"^model\.": "", r"^language_model\.": "language_model.model.", "^lm_head": "language_model.lm_head"}
_OLDER_NAMES = {
    **{kind: {r"^model\.visual": "visual", r"^model\.language_model": "model"} for kind in ("qwen2_vl", "qwen2_5_vl")},
    "mistral3": _LLAVA_NAMES,
    "gemma3": _LLAVA_NAMES | {r"^vision_tower\.": "vision_tower.vision_model."},
}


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


def content_part(part):
    """Of a text, a PIL image, or a part that is one already."""
    if isinstance(part, Image.Image):
        return {"type": "image_url", "image_url": {"url": data_uri(part)}}
    return {"type": "text", "text": part} if isinstance(part, str) else part


def conversation(*parts):
    """One message, in OpenAI's shape."""
    return [{"role": "user", "content": list(map(content_part, parts))}]


def _idefics3(model_type):
    vision = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32}
    config = {"text_config": TINY | {"model_type": "llama"}, "vision_config": vision, "scale_factor": 2}
    settings = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    sampling = {"video_sampling": {"fps": 2, "max_frames": 6, "video_size": {"longest_edge": 32}}}
    tokens = ["<fake_token_around_image>", "<image>", "<global-img>"]
    return (
        tokens,
        "<image>",
        config | {"image_token_id": 1001},
        settings | (sampling if model_type == "smolvlm" else {}),
    )


def _qwen(model_type):
    tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    ids = {"vision_start_token_id": 1000, "image_token_id": 1001, "vision_end_token_id": 1002, "video_token_id": 1003}
    text = TINY | {"vocab_size": 1004, "rope_theta": 100.0}
    vision = _VISION | {"depth": 4, "num_heads": 2, "out_hidden_size": 64}
    settings = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
    if model_type == "qwen2_vl":
        vision = {"depth": 3, "num_heads": 2, "embed_dim": 32, "hidden_size": 64, "mlp_ratio": 2, "patch_size": 4}
    if model_type == "qwen2_5_vl":
        vision |= {"window_size": 24, "fullatt_block_indexes": [1, 3], "tokens_per_second": 3, "in_chans": 3}
    if model_type.startswith("qwen2"):
        config = text | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}, "sliding_window": 1024}
        config |= {"vision_config": vision, "use_sliding_window": False, "tie_word_embeddings": False}
        return tokens, "".join(tokens[:3]), config | ids, settings | {"min_pixels": 16 * 16, "max_pixels": 64 * 64}
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision |= {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1, 2]}
    if model_type.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    if model_type.startswith("qwen3_5"):
        rope |= {"rope_theta": text.pop("rope_theta"), "partial_rotary_factor": 0.5}
        text |= {"head_dim": 32, "rope_parameters": rope, "full_attention_interval": 2}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "shared_expert_intermediate_size": 32}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        vision["deepstack_visual_indexes"] = []
    else:
        text |= {"head_dim": 16, "rope_scaling": rope}
    config = {"text_config": text, "vision_config": vision, "tie_word_embeddings": not model_type.endswith("moe")}
    settings["size"] = {"shortest_edge": 16 * 16, "longest_edge": 64 * 64}
    return tokens, "".join(tokens[:3]), config | ids, settings


def _mistral3(text_type):
    text = TINY | {"model_type": "mistral", "head_dim": 32, "rope_theta": 100.0, "sliding_window": None}
    vision = _VISION | {"model_type": "pixtral", "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 48}
    config = {"text_config": text, "vision_config": vision | {"hidden_act": "silu", "rope_theta": 50.0}}
    if text_type == "ministral3":
        rope = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
        rope |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
        text |= {"model_type": "ministral3", "rope_parameters": rope, "tie_word_embeddings": True}
        config["vision_config"] = vision | {"rope_parameters": {"rope_theta": 70.0}}
        config |= {"multimodal_projector_bias": True, "vision_feature_layer": -2}
    config |= {"model_type": "mistral3", "image_token_index": 1001, "spatial_merge_size": 2}
    return ["[IMG_BREAK]", "[IMG]", "[IMG_END]"], "[IMG]", config, {"size": {"longest_edge": 48}, "patch_size": 4}


def _gemma3(_):
    text = TINY | {"model_type": "gemma3_text", "head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 12}
    text |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    vision = _VISION | {"model_type": "siglip_vision_model", "num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"text_config": text, "vision_config": vision | {"image_size": 32, "vision_use_head": False}}
    config |= {"mm_tokens_per_image": 16, "boi_token_index": 1000, "image_token_index": 1001, "eoi_token_index": 1002}
    settings = {"size": {"height": 32, "width": 32}, "do_pan_and_scan": None, "pan_and_scan_max_num_crops": None}
    return list(_GEMMA_TOKENS.values()), "<start_of_image>", config, settings


def _gemma4(_):
    text = TINY | GEMMA_4 | {"num_hidden_layers": 3, "sliding_window": 12, "use_bidirectional_attention": "vision"}
    vision = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"pooling_kernel_size": 2, "position_embedding_size": 600, "standardize": True}
    config = {"text_config": text, "vision_config": vision, "audio_config": None}
    config |= {"boi_token_id": 1000, "image_token_id": 1001, "eoi_token_id": 1002}
    settings = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    return ["<|image>", "<|image|>", "<image|>"], "<|image|>", config, settings


IMAGE_FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _idefics3),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
    **dict.fromkeys(("mistral3", "ministral3"), _mistral3),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}


def write_small_files(path, family):
    """All of a tiny image model but its weights, laid out as the family's makers published theirs.

    Idefics3's tiles and Gemma's squares have 32 pixels a side, and a token has 8 in all.
    """
    from tokenizers import Tokenizer

    tokens, image, config, settings = IMAGE_FAMILIES[family](family)
    path = Path(path)
    write_tokenizer(path)
    tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(path / "tokenizer.json"))
    video = "<|vision_start|><|video_pad|><|vision_end|>" * family.startswith("qwen")
    named = {"extra_special_tokens": _GEMMA_TOKENS} if family == "gemma3" else {}
    template = _TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    edit_json(path / "tokenizer_config.json", chat_template=template, **named)
    (path / "preprocessor_config.json").write_text(json.dumps(settings | _COLOURS))
    if family.startswith("qwen3"):
        film = {"size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}, "image_mean": [0.5, 0.4, 0.3]}
        (path / "video_preprocessor_config.json").write_text(json.dumps(settings | _COLOURS | film))
    (path / "config.json").write_text(json.dumps({"model_type": family} | config))
    return path


def make_image_checkpoint(path, family, published=True, change=None):
    """With `published`, config.json and the tensors are those of the family's first release, else as saved today.

    `change` may edit the small files first.
    """
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = write_small_files(path, family)
    if change:
        change(path)
    config = transformers.AutoConfig.from_pretrained(path)
    config.tie_word_embeddings &= family != "mistral3"
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data = 0.2 * torch.randn_like(parameter) + (parameter.data if parameter.dim() == 1 else 0)
    for name, buffer in model.named_buffers():
        buffer.data = torch.rand_like(buffer) + 0.5 if re.search("std_|layer_scalar", name) else buffer.data
    if not published:
        model.save_pretrained(path)
        return Path(path)
    tensors = {}
    saved = model.state_dict()
    for name, tensor in [*model.named_parameters(), *(each for each in model.named_buffers() if each[0] in saved)]:
        for pattern, older in _OLDER_NAMES.get(config.model_type, {}).items():
            name = re.sub(pattern, older, name)
        turned = family == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = (tensor.data.mT if turned else tensor.data).contiguous()
    save_file(tensors, Path(path, "model.safetensors"), {"format": "pt"})
    return Path(path)


def load_image_oracle(model):
    import torch
    import transformers

    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    return oracle.eval().requires_grad_(False)


def oracle_inputs(model, *parts, **settings):
    """What transformers makes of `conversation(*parts)`. Most of its processors need torchvision, and of those
    only the image processors are used. tests/processing/images/test_torchvision.py has the whole ones."""
    import transformers

    kind = transformers.AutoConfig.from_pretrained(model).model_type
    tokenizer, images = transformers.AutoTokenizer.from_pretrained(model), [p for p in parts if not isinstance(p, str)]
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    if not images:
        return dict(tokenizer(text, return_tensors="pt", return_token_type_ids=False))
    if kind == "gemma3":
        cutter = transformers.Gemma3ImageProcessorPil.from_pretrained(model)
        processor = transformers.Gemma3Processor(cutter, tokenizer, image_seq_length=16)
        return dict(processor(text=text, images=images, return_tensors="pt", **settings))
    if kind == "gemma4":
        inputs = transformers.Gemma4ImageProcessorPil.from_pretrained(model, **settings)(images, return_tensors="pt")
        spans = [f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs.pop("num_soft_tokens_per_image")]
        ids = _filled(tokenizer, text, "<|image|>", spans)
        return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == 1001).int()}
    if kind == "mistral3":
        cutter = transformers.PixtralImageProcessorPil.from_pretrained(model, patch_size=8, **settings)
        inputs = cutter(images, return_tensors="pt")
        grids = (inputs["image_sizes"] // 8).tolist()
        spans = ["[IMG_BREAK]".join(["[IMG]" * columns] * rows) + "[IMG_END]" for rows, columns in grids]
        return {**inputs, "input_ids": _filled(tokenizer, text, "[IMG]", spans)}
    if not kind.startswith("qwen"):
        cutter = transformers.Idefics3ImageProcessorPil.from_pretrained(model, **settings)
        processor = transformers.Idefics3Processor(cutter, tokenizer, 64 if model == SMOLVLM else 16)
        return dict(processor(text=text, images=images, return_tensors="pt"))
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(model, **settings)(images, return_tensors="pt")
    spans = ["<|image_pad|>" * count for count in (inputs["image_grid_thw"].prod(1) // 4).tolist()]
    ids = _filled(tokenizer, text, "<|image_pad|>", spans)
    return {**inputs, "input_ids": ids, "mm_token_type_ids": (ids == 1001).int()}


def _filled(tokenizer, text, placeholder, spans):
    first, *rest = text.split(placeholder)
    text = first + "".join(span + after for span, after in zip(spans, rest, strict=True))
    return tokenizer(text, return_tensors="pt")["input_ids"]
