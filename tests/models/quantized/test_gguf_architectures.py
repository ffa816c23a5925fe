"""Each architecture, written by llama.cpp's converter, against llama.cpp and against the checkpoint it came from."""

import json

import gguf
import pytest
import torch
import torch.nn.functional as F
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from halimede import LLM
from halimede.config.gguf_architectures import ARCHITECTURES
from halimede.config.gguf_projector import PROJECTORS
from tests.checkpoints import edit_json, load_oracle, make_checkpoint, oracle_logits
from tests.config.test_cards import SAMPLES
from tests.models.families import CASES, GEMMA_4, INDEXED, LATENT, ROPE, YARN, build_case
from tests.models.published.writers import write_published
from tests.models.quantized import llama_cpp
from tests.models.ranks import llm_on_threads, open_ranks
from tests.models.test_loading import edit_tensors
from tests.models.vision.test_models import chunked_logits
from tests.pictures import make_image_checkpoint
from tests.pooling.models import make_pooling_model, vectors
from tests.runner.driver import all_logits, random_tokens

pytestmark = [pytest.mark.long, llama_cpp.needs_source, llama_cpp.needs_server]

PROMPT, ENDS = random_tokens(90, vocab=1000), (3, 45, 90)
PLAIN_YARN = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
LLAMA_4 = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0], "attn_scale": 0.1}
LLAMA_4 |= {"attention_chunk_size": 8192, "floor_scale": 8192}
SIGMOID = {"scoring_func": "sigmoid"}
WHOLE_BOUNDS = {"rope_parameters": YARN | {"truncate": False, "rope_theta": 10765.0}}  # llama.cpp rounds YaRN's
DECODERS = {  # the family, and changes to its case where llama.cpp has a setting built in
    "llama": ("llama", {}),
    "llama mixtral": ("mixtral", {"sliding_window": None}),
    "llama4": ("llama4_text", LLAMA_4),
    "mistral3": ("ministral3", {"rope_parameters": PLAIN_YARN["rope_parameters"] | {"llama_4_scaling_beta": 0.5}}),
    "qwen2": ("qwen2", {"use_sliding_window": False}),
    "qwen3": ("qwen3", {"use_sliding_window": False, "layer_types": None}),
    "qwen3moe": ("qwen3_moe", {"use_sliding_window": False, "mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", {"attention_bias": False, "linear_key_head_dim": 24, "full_attention_interval": 2}),
    "qwen35moe": ("qwen3_5_moe_text", {"linear_key_head_dim": 24, "full_attention_interval": 2}),
    "qwen3next": (
        "qwen3_next",
        {"linear_key_head_dim": 24, "full_attention_interval": 2, "mlp_only_layers": [], "norm_topk_prob": True},
    ),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 24, "layer_types": None, "num_hidden_layers": 6}),
    "gemma4": ("gemma4_text", GEMMA_4),
    "gpt-oss": ("gpt_oss", {"swiglu_limit": 7.0, "intermediate_size": 64} | WHOLE_BOUNDS),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False, "n_inner": 256, "n_ctx": 1024}),
    "phi3": ("phi3", {"sliding_window": None}),
    "deepseek2": ("deepseek_v3", LATENT | PLAIN_YARN | SIGMOID | {"attention_bias": False}),
    "deepseek2 v2": (
        "deepseek_v2",
        {"topk_method": "greedy", "n_group": 1, "topk_group": 1, "q_lora_rank": 48} | PLAIN_YARN,
    ),
    "deepseek2 flash": ("glm4_moe_lite", {"mlp_layer_types": None, **ROPE, **SIGMOID}),
    "deepseek32": ("deepseek_v32", INDEXED | PLAIN_YARN | SIGMOID | {"index_head_dim": 64, "index_topk": 128}),
    "chatglm": (
        "glm",
        {"seq_length": 1024, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rms_norm_eps": 1e-5},
    ),
    "glm4": ("glm4", {}),
    "glm4moe": ("glm4_moe", {"n_group": 1, "topk_group": 1}),
    "glm-dsa": ("glm_moe_dsa", {"index_head_dim": 64, "index_topk": 128, "indexer_types": None, **ROPE}),
    "minicpm": ("minicpm", {}),
    "minimax-m2": ("minimax_m2", SIGMOID),
    "granitehybrid": (
        "granitemoehybrid",
        {"mamba_proj_bias": False, "position_embedding_type": "nope", "vocab_size": 1008},
    ),
    "nemotron_h": ("nemotron_h", {"hybrid_override_pattern": "M-M*-", "mamba_num_heads": 16, "vocab_size": 1008}),
    "nemotron_h_moe": ("nemotron_h", {"hybrid_override_pattern": "MEM*E", "mamba_num_heads": 16, "vocab_size": 1008}),
}
AS_PUBLISHED = {  # where the converter does not read what transformers saves today
    "minicpm": {"architectures": ["MiniCPMForCausalLM"]},
    "granitehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "nemotron_h": {
        "model_type": "as_written",  # or transformers fills in the settings of experts
        "remove": ["num_experts_per_tok", "n_routed_experts", "n_group", "topk_group", "layers_block_type"],
        "hybrid_override_pattern": "M-M*-",
        "num_hidden_layers": 5,
    },
}
NOMIC = {"n_positions": 2048, "causal": False, "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False}
NOMIC |= {"prenorm": False, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_base": 1000}
NOMIC |= {"activation_function": "swiglu", "rotary_emb_scale_base": None}
ENCODERS = {
    "bert": ("bert", {"num_key_value_heads": 4}),
    "nomic-bert": ("nomic_bert", {"num_key_value_heads": 4, **NOMIC}),
    "modern-bert": ("modernbert", {"num_key_value_heads": 4, "local_attention": 16, "layer_norm_eps": 1e-5}),
    "gemma-embedding": (
        "gemma3_text",
        {"use_bidirectional_attention": True, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 24}
        | {"num_hidden_layers": 6},
    ),
}
SEEING = {  # the family, and the text model's architecture
    "gemma3": ("gemma3", "gemma3"),
    "gemma4v": ("gemma4", "gemma4"),
    "idefics3": ("idefics3", "llama"),
    "pixtral": ("mistral3", "mistral3"),
    "qwen2vl_merger": ("qwen2_vl", "qwen2vl"),
    "qwen2.5vl_merger": ("qwen2_5_vl", "qwen2vl"),
    "qwen3vl_merger": ("qwen3_vl", "qwen3vl"),
    "qwen3vl_merger moe": ("qwen3_vl_moe", "qwen3vlmoe"),
}


@pytest.fixture(scope="module")
def convert():
    with llama_cpp.converter() as function:
        yield function


def architecture_of(file):
    return gguf.GGUFReader(file).fields["general.architecture"].contents()


def distance_from_llama_cpp(file, logits):
    """The mean, over the logprobs of its likeliest tokens."""
    errors, logprobs = [], logits.log_softmax(dim=1)
    with llama_cpp.llama_server(file) as post:
        for end in ENDS:
            body = {"prompt": PROMPT[:end], "n_predict": 1, "n_probs": 20, "cache_prompt": False, "temperature": 0}
            reply = post("completion", body | {"logit_bias": [[68, 100]]})  # so that it answers with a whole character
            likeliest = reply["completion_probabilities"][0]["top_logprobs"]
            errors += [abs(logprobs[end - 1, each["id"]] - each["logprob"]) for each in likeliest]
    return sum(errors) / len(errors)


def with_built_in_settings(folder):
    """A header has no room for these, so they must be as the family is published."""
    config, preprocessing = (json.loads((folder / f"{name}config.json").read_text()) for name in ("", "preprocessor_"))
    kind, text = config["model_type"], config.get("text_config", {})
    config["architectures"] = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind]]
    if kind == "gemma3":
        text |= {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6}
        config["mm_tokens_per_image"] = 4
    if kind == "gemma4":
        config["vision_config"]["pooling_kernel_size"] = preprocessing["pooling_kernel_size"] = 3
        config["vision_config"]["position_embedding_size"] = 900
        preprocessing["max_soft_tokens"], text["max_position_embeddings"] = 280, 2048
    if kind == "mistral3":
        del config["vision_config"]["rope_theta"]
    if kind.startswith("qwen2"):
        preprocessing |= {"min_pixels": 56 * 56, "max_pixels": 16384 * 28 * 28}
    if kind == "qwen2_5_vl":
        config["vision_config"] |= {"window_size": 112, "tokens_per_second": 2}
    if kind.startswith("qwen3"):
        text |= {"norm_topk_prob": True, "max_position_embeddings": 8192}
        config["vision_config"]["patch_size"] = preprocessing["patch_size"] = 16
        preprocessing["size"] = {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    if kind == "idefics3":
        text["architectures"] = ["LlamaForCausalLM"]
    for name, values in (("", config), ("preprocessor_", preprocessing)):
        (folder / f"{name}config.json").write_text(json.dumps(values))


def test_every_architecture_has_a_case():
    assert ARCHITECTURES.keys() <= {"deepseek4", *DECODERS, *ENCODERS, *(text for _, text in SEEING.values())}
    assert PROJECTORS.keys() <= SEEING.keys()


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder(name, convert, tmp_path, monkeypatch):
    kind, changes = DECODERS[name]
    monkeypatch.setitem(CASES, kind, CASES[kind] | changes)
    expected = build_case(source := tmp_path / "source", kind)(PROMPT)
    edit_json(source / "config.json", **AS_PUBLISHED.get(name, {}))
    file = convert(
        source, tmp_path / "model.gguf", "--outtype", "f32", *["--no-mtp"] * ("linear_key_head_dim" in changes)
    )
    assert architecture_of(file) == name.split()[0]
    with open_ranks(file, tp=2, dtype="float32") as ranks:
        (found,) = all_logits(ranks, [PROMPT], chunk=37)
    assert (found - expected).abs().max() < 1e-3
    assert distance_from_llama_cpp(file, found) < 0.01


def test_deepseek_v4_from_its_published_layout(convert, tmp_path):
    """The converter takes no other, and rounds its FP8 weights to Q8_0."""
    model, twin = write_published(SAMPLES / "configs" / "deepseek-ai--DeepSeek-V4-Flash", tmp_path)
    expected = oracle_logits(load_oracle(twin), PROMPT)
    with open_ranks(
        file := convert(model, tmp_path / "model.gguf"), kernels="reference", dtype="float32", max_model_len=512
    ) as ranks:
        (found,) = all_logits(ranks, [PROMPT], chunk=37)
    assert (found - expected).abs().mean(dim=1).median() < 0.05 * expected.std()
    assert distance_from_llama_cpp(file, found) < 0.04


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "IQ3_S", "IQ4_XS", "IQ4_NL", "Q4_K_M"])
def test_a_quantized_file_is_as_near_to_llama_cpp_as_two_roundings_of_activations_are(kind, convert, tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "initializer_range": 0.06}
    source = make_checkpoint(tmp_path / "source", **shape)
    file = llama_cpp.quantize(convert(source, tmp_path / "model.gguf", "--outtype", "f16"), kind)
    with open_ranks(file) as ranks:
        assert distance_from_llama_cpp(file, all_logits(ranks, [PROMPT])[0]) < 0.04


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(name, convert, tmp_path):
    kind, settings = ENCODERS[name]
    model = make_pooling_model(source := tmp_path / "source", kind, modes=["mean_tokens"], **settings)
    file = convert(source, tmp_path / "model.gguf", "--outtype", "f32")
    assert architecture_of(file) == name
    with llm_on_threads(file, dtype="float32") as llm:
        (found,) = vectors(llm.embed([PROMPT], add_special_tokens=False))
    assert (found - F.normalize(model(torch.tensor([PROMPT]))[0][0].mean(0), dim=0)).abs().max() < 1e-4
    with llama_cpp.llama_server(file, "--embeddings") as post:
        assert (
            found - torch.tensor(post("v1/embeddings", {"input": PROMPT})["data"][0]["embedding"])
        ).abs().max() < 2e-3


@pytest.mark.parametrize("name", SEEING)
def test_an_mmproj_file_sees_as_its_checkpoint_does(name, convert, tmp_path):
    family, architecture = SEEING[name]
    (folder := tmp_path / "files").mkdir()
    (source := tmp_path / "source").mkdir()
    make_image_checkpoint(source, family, change=with_built_in_settings)
    edit_tensors(source, lambda all: all.update({name: all[name].half().float() for name in all}))  # as some are stored
    file = convert(source, folder / "model.gguf", "--outtype", "f32")
    convert(source, folder / "mmproj-model.gguf", "--outtype", "f32", "--mmproj")
    assert architecture_of(file) == architecture
    for found, expected in zip(chunked_logits(folder, 1000), chunked_logits(source, 1000), strict=True):
        assert (found - expected).abs().max() < 1e-3


def test_a_real_encoder_with_its_word_pieces(convert, tmp_path):
    from huggingface_hub import snapshot_download

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["Héllo, Neptune's moons!", "unbelievably 你好"]
    source = snapshot_download(name, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])
    with LLM(convert(source, tmp_path / "model.gguf", "--outtype", "f32")) as converted, LLM(name) as original:
        assert (vectors(converted.embed(texts)) - vectors(original.embed(texts))).abs().max() < 1e-3
