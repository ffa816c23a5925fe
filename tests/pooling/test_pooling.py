"""Vectors, odds and scores are those of transformers, and the same bits in any batch."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from halimede import LLM, InvalidRequest, LoadError
from tests.adapters import make_adapter
from tests.checkpoints import edit_json
from tests.models.families import MIXED
from tests.models.ranks import llm_on_threads
from tests.pooling.models import TEXTS, make_pooling_model, run, vectors, write_modules

WAYS = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.amax(0),
    "mean_tokens": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: (weights := torch.arange(1.0, len(states) + 1)) @ states / weights.sum(),
    "lasttoken": lambda states: states[-1],
}
ENCODERS = {
    "mpnet": {"pad_token_id": 1},
    "nomic_bert": {"num_key_value_heads": 4},
    "modernbert": {"num_key_value_heads": 4, "local_attention": 16},
    "gemma3_text": {"use_bidirectional_attention": True, "head_dim": 16, "sliding_window": 20, "layer_types": MIXED},
}
LABELLED = "AutoModelForSequenceClassification"


def pooled(model, path, modes, texts=TEXTS):
    return torch.stack([torch.cat([WAYS[mode](run(model, path, text)[0][0]) for mode in modes]) for text in texts])


@pytest.mark.parametrize(
    ("kind", "modes", "layout"),
    [
        ("bert", ["mean_tokens"], {}),
        ("bert", ["cls_token"], {"tp": 2, "pp": 2}),
        ("bert", list(WAYS), {"kernels": "reference"}),
        ("xlm-roberta", ["mean_tokens"], {"pp": 3}),
        *((kind, ["mean_tokens"], layout) for kind in ENCODERS for layout in ({}, {"tp": 2, "pp": 2})),
        ("qwen3", ["lasttoken"], {}),
        ("qwen3", ["cls_token"], {"tp": 2}),
        ("llama", list(WAYS), {}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_vectors_are_those_of_transformers_in_any_batch(tmp_path, kind, modes, layout):
    model = make_pooling_model(tmp_path, kind, modes=modes, **ENCODERS.get(kind, {}))
    wanted, found = pooled(model, tmp_path, modes), []
    for budget in (23, 512):
        with llm_on_threads(tmp_path, max_num_batched_tokens=budget, **layout) as llm:
            found += [vectors(llm.embed(TEXTS)), torch.cat([vectors(llm.embed(text)) for text in TEXTS])]
    assert all((each - wanted).abs().max() < 1e-3 for each in found)
    assert "kernels" in layout or all(torch.equal(each, found[0]) for each in found)


def test_int8_and_an_adapter_on_an_encoder(tmp_path):
    model = make_pooling_model(base := tmp_path / "base", modes=["mean_tokens"], initializer_range=0.05)
    plain = pooled(model, base, ["mean_tokens"])
    adapted = pooled(
        make_adapter(tmp_path / "a", base, load=lambda _: model, target_modules=["query", "value"], size=0.5),
        base,
        ["mean_tokens"],
    )
    with llm_on_threads(base, quantization="int8", lora_modules={"a": tmp_path / "a"}) as llm:
        for wanted, other, named in ((plain, adapted, {}), (adapted, plain, {"lora_name": "a"})):
            found = vectors(llm.embed(TEXTS, **named))
            assert F.cosine_similarity(found, wanted).min() > 0.999 > F.cosine_similarity(found, other).max()


def test_a_decoder_that_is_converted_pools_its_last_token_in_rank_processes(tmp_path):
    model = make_pooling_model(tmp_path, "qwen3", "AutoModelForCausalLM")
    with LLM(tmp_path, task="embed", pipeline_parallel_size=2, kv_cache_dtype="float32", num_blocks=64) as llm:
        first, again = (vectors(llm.embed(TEXTS)) for _ in range(2))
        assert torch.equal(first, again) and llm.engine.stats().cached_tokens
    assert (first - F.normalize(pooled(model.model, tmp_path, ["lasttoken"]))).abs().max() < 1e-4


def test_dense_layers_a_prompt_and_shorter_vectors(tmp_path):
    model, weight, bias = make_pooling_model(tmp_path), torch.randn(24, 64) / 8, torch.randn(24)
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(tmp_path, {"Pooling": {"pooling_mode": "mean"}, "Dense": dense, "Normalize": {}})
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    about = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(about))
    wanted = (pooled(model, tmp_path, ["mean_tokens"], ["q: " + text for text in TEXTS]) @ weight.T + bias).tanh()
    with llm_on_threads(tmp_path, hf_overrides={"is_matryoshka": True}) as llm:
        for options, expected in (
            ({}, F.normalize(wanted)),
            ({"dimensions": 8}, F.normalize(wanted[:, :8])),
            ({"use_activation": False}, wanted),
        ):
            assert (vectors(llm.embed(TEXTS, **options)) - expected).abs().max() < 1e-4
        scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS)]
        assert scores == pytest.approx(F.cosine_similarity(wanted[:1], wanted).tolist(), abs=1e-4)
        with pytest.raises(InvalidRequest, match="dimensions: 25 is more than the model's 24"):
            llm.embed(TEXTS, dimensions=25)


@pytest.mark.parametrize(
    ("kind", "labels"),
    [("bert", 1), ("bert", 3), ("xlm-roberta", 1), ("qwen2", 1), ("qwen2", 2), ("mpnet", 3), ("modernbert", 1)],
)
def test_classifiers_and_rerankers(tmp_path, kind, labels):
    names = {"id2label": {index: f"kind {index}" for index in range(labels)}}
    model = make_pooling_model(tmp_path, kind, LABELLED, **names, **ENCODERS.get(kind, {}))
    squash = torch.sigmoid if labels == 1 else lambda logits: logits.softmax(0)
    with llm_on_threads(tmp_path) as llm:
        for text, output in zip(TEXTS, llm.classify(TEXTS), strict=True):
            odds = squash(run(model, tmp_path, text).logits[0])
            assert output.outputs.probs == pytest.approx(odds.tolist(), abs=1e-4)
            assert output.outputs.label == f"kind {odds.argmax()}"
        if labels > 1:
            with pytest.raises(InvalidRequest, match=r"cannot score\. It can classify, at /classify"):
                llm.score("a", "b")
            return
        wanted = [float(run(model, tmp_path, *pair).logits) for pair in zip(TEXTS, reversed(TEXTS), strict=True)]
        found = llm.score(TEXTS, TEXTS[::-1], use_activation=False)
        assert [each.outputs.score for each in found] == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "qwen2", "modernbert"])
def test_an_adapter_brings_the_head_that_peft_saved(tmp_path, kind):
    model = make_pooling_model(base := tmp_path / "base", kind, LABELLED, num_labels=3, **ENCODERS.get(kind, {}))

    def odds(model):
        return torch.cat([run(model, base, text).logits.softmax(1) for text in TEXTS])

    plain = odds(model)
    targets = None if "roberta" in kind else "all-linear"  # PEFT would not save what it adds inside RoBERTa's head
    adapted = odds(
        make_adapter(tmp_path / "a", base, load=lambda _: model, task_type="SEQ_CLS", target_modules=targets)
    )
    with llm_on_threads(base, lora_modules={"a": tmp_path / "a"}) as llm:
        for wanted, name in ((adapted, "a"), (plain, None)):
            found = torch.tensor([each.outputs.probs for each in llm.classify(TEXTS, lora_name=name)])
            assert (found - wanted).abs().max() < 1e-4 < (plain - adapted).abs().max()


def test_a_classifiers_adapter_on_a_generator_is_served_as_the_model(tmp_path):
    make_pooling_model(base := tmp_path / "base", "qwen2", "AutoModelForCausalLM")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=5)
    adapted = make_adapter(tmp_path / "a", base, load=lambda _: model, task_type="SEQ_CLS")
    with llm_on_threads(tmp_path / "a") as llm:
        wanted = run(adapted, base, TEXTS[1]).logits[0].softmax(0)
        assert llm.classify(TEXTS[1])[0].outputs.probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.long
def test_the_real_mpnet_gives_transformers_vectors():
    name = "sentence-transformers/all-mpnet-base-v2"
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    with LLM(name, kv_cache_dtype="float32") as llm:
        outputs = llm.embed([*TEXTS, "Neptune has many moons. " * 50])
    wanted = torch.stack([model(torch.tensor([each.prompt_token_ids]))[0][0].mean(0) for each in outputs])
    assert (vectors(outputs) - F.normalize(wanted)).abs().max() < 1e-4


def test_qwen3s_original_reranker_reads_two_logits_after_its_template(tmp_path):
    model = make_pooling_model(tmp_path, "qwen3", "AutoModelForCausalLM")
    overrides = {"architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "ye"]}
    template = "{% for m in messages %}{{ 'Q' if m.role == 'query' else 'D' }}:{{ m.content }}{% endfor %} so:"
    with llm_on_threads(
        tmp_path, hf_overrides=overrides | {"is_original_qwen3_reranker": True}, chat_template=template
    ) as llm:
        no, yes = llm.tokenize("no") + llm.tokenize("ye")
        logits = run(model, tmp_path, f"Q:{TEXTS[0]}D:{TEXTS[1]} so:").logits[0, -1]
        assert llm.score(TEXTS[0], TEXTS[1])[0].outputs.score == pytest.approx(
            float((logits[yes] - logits[no]).sigmoid()), abs=1e-4
        )
        (cut,) = llm.score(TEXTS[0], TEXTS[1], truncate_prompt_tokens=30)
        assert 27 < len(cut.prompt_token_ids) <= 30 and llm.detokenize(cut.prompt_token_ids).endswith(" so:")


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    make_pooling_model(path := tmp_path_factory.mktemp("short"), modes=["mean_tokens"])
    (path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 32, "do_lower_case": True}))
    with llm_on_threads(path) as llm:
        yield llm


def test_a_long_text_is_refused_with_its_index_unless_it_may_be_cut(short):
    with pytest.raises(InvalidRequest, match=r"length is 32 tokens.* has \d+ tokens.*index 1"):
        short.embed(TEXTS)
    whole = short.tokenize(TEXTS[1])
    for options, ids in (
        ({"truncate_prompt_tokens": -1}, whole[:31] + whole[-1:]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "left"}, whole[:1] + whole[-4:]),
    ):
        assert short.embed(TEXTS[1].upper(), **options)[0].prompt_token_ids == ids
    assert len(short.embed("")[0].prompt_token_ids) == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("a"), r"cannot generate\. It can embed, at /v1/embeddings; score, at /score"),
        (lambda llm: llm.classify("a"), "cannot classify"),
        (lambda llm: llm.embed("a", dimensions=8), "is_matryoshka"),
        (lambda llm: llm.embed("a", truncate_prompt_tokens=33), "from 1 to 32"),
        (lambda llm: llm.embed("abc def", truncate_prompt_tokens=2), "leaves no room"),
        (lambda llm: llm.embed("\ud800"), "(?i)unicode"),
        (lambda llm: llm.embed([*llm.tokenize("")[:1], 5000, *llm.tokenize("")[1:]]), "outside the vocabulary"),
        (lambda llm: llm.score(["a", "b"], ["c"] * 3), "one for each"),
    ],
    ids=range(8),
)
def test_bad_requests(short, call, cause):
    with pytest.raises(InvalidRequest, match=cause):
        call(short)


@pytest.mark.parametrize(
    ("spoil", "settings", "cause"),
    [
        (lambda path: write_modules(path, {"LSTM": {}}), {}, "the module 'LSTM' is not supported"),
        (lambda path: write_modules(path, {"Normalize": {}}), {}, "needs Pooling"),
        (lambda path: write_modules(path, {"Pooling": {"pooling_mode": "median"}}), {}, "pooling_mode"),
        (lambda path: (path / "modules.json").write_text("{"), {}, "modules.json"),
        (
            lambda path: edit_json(path / "config.json", position_embedding_type="relative_key"),
            {},
            "position_embedding",
        ),
        (lambda path: edit_json(path / "config.json", architectures=["BertForMaskedLM"]), {}, "--convert embed"),
        (
            lambda path: edit_json(path / "config.json", model_type="electra"),
            {"convert": "embed"},
            "pooling needs a native",
        ),
        (bool, {"max_model_len": 301, "allow_long_max_model_len": True}, "embeddings for 300 positions"),
        (bool, {"convert": "classify"}, "no tensor classifier.weight"),
        (bool, {"pooler_config": {"pooling_type": "STEP"}}, "pooler_config.pooling_type"),
        (bool, {"speculative_tokens": 3}, "this one pools"),
    ],
    ids=range(11),
)
def test_what_would_be_misread_stops_the_start(tmp_path, spoil, settings, cause):
    make_pooling_model(tmp_path)
    spoil(tmp_path)
    with pytest.raises(LoadError, match=cause):
        LLM(tmp_path, num_blocks=32, **settings)


def test_ids_without_the_models_special_tokens_are_taken_only_when_meant(tmp_path):
    make_pooling_model(tmp_path, modes=["mean_tokens"])
    with LLM(tmp_path, kernels="reference") as llm:
        for foreign in ([500, 501], [1, 500], [500, 2]):
            with pytest.raises(InvalidRequest, match="check_embedding_ctx_length=False"):
                llm.embed([foreign])
            assert llm.embed([foreign], add_special_tokens=False)[0].prompt_token_ids == foreign
        ids = llm.tokenize(TEXTS[1])
        for side in ("left", "right"):
            cut = llm.embed([ids, TEXTS[1]], truncate_prompt_tokens=9, truncation_side=side)
            assert cut[0].prompt_token_ids == cut[1].prompt_token_ids
