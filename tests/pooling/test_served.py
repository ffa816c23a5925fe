"""Real embedders and a real reranker, behind one gateway beside a chat model."""

import base64
import json
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
import transformers

from halimede import LLM, cli
from tests.pooling.models import vectors
from tests.servers import ROOT, fetch, halimede_serve, tritonserver
from tests.serving.triton.streams import ask

MINILM, E5, RERANKER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
QUERY = "Who discovered Neptune's moon Halimede?"
TEXTS = [
    "Halimede is a moon of Neptune, found by Matthew Holman in 2002.",
    "Bake the loaf for forty minutes.",
    " Ünïcödé 月 \n",
    "",
]
EXAMPLE = ROOT / "examples/retrieval"


@pytest.fixture(scope="module")
def triton():
    with tritonserver(EXAMPLE / "models") as server:
        yield server


@pytest.fixture(scope="module")
def url(triton):
    with halimede_serve(None, "--triton-url", triton.grpc) as gateway:
        yield gateway.url


def post(url, route, **body):
    status, text = fetch(url + route, body)
    return status, json.loads(text)


def test_the_example_answers_from_the_right_passage(url):
    done = subprocess.run(
        [sys.executable, EXAMPLE / "ask.py", "--url", url], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and "2002" in done.stdout.partition("Answer:")[2], done


def test_embeddings_in_both_formats_are_those_of_transformers(url, triton):
    client, model = openai.OpenAI(base_url=url + "/v1", api_key="none"), transformers.AutoModel.from_pretrained(MINILM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    with torch.no_grad():
        wanted = [
            torch.nn.functional.normalize(model(**tokenizer(text, return_tensors="pt"))[0].mean(1))[0] for text in TEXTS
        ]
    usual, floats = (
        client.embeddings.create(model="embedder", input=TEXTS, **more) for more in ({}, {"encoding_format": "float"})
    )
    assert usual.data == floats.data and usual.usage.total_tokens == sum(map(len, tokenizer(TEXTS).input_ids))
    assert np.abs(np.array([each.embedding for each in usual.data]) - np.array(wanted)).max() < 1e-5
    by_ids = post(
        url, "/v1/embeddings", model="embedder", input=tokenizer(TEXTS[1]).input_ids, encoding_format="base64"
    )[1]
    assert np.frombuffer(base64.b64decode(by_ids["data"][0]["embedding"]), "<f4").tolist() == usual.data[1].embedding
    (response,) = ask(
        triton,
        model="embedder",
        embedding_request={"input": TEXTS[0], "pooling_params": {}},
        return_num_input_tokens=True,
    )
    assert json.loads(response["text_output"][0]) == usual.data[0].embedding and response["num_input_tokens"][0] > 10


def test_score_rerank_and_classify_agree(url):
    model, tokenizer = (
        kind.from_pretrained(RERANKER)
        for kind in (transformers.AutoModelForSequenceClassification, transformers.AutoTokenizer)
    )
    with torch.no_grad():
        wanted = [float(model(**tokenizer([QUERY], [text], return_tensors="pt")).logits) for text in TEXTS]
    for route, names in (("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "documents"))):
        scores = [
            each["score"]
            for each in post(url, route, model="reranker", **dict(zip(names, (QUERY, TEXTS), strict=True)))[1]["data"]
        ]
        assert scores == pytest.approx(wanted, abs=1e-3)
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = post(url, route, model="reranker", query=QUERY, documents=TEXTS[::-1], top_n=2)[1]["results"]
        assert (
            results[0] == {"index": 3, "document": {"text": TEXTS[0]}, "relevance_score": scores[0]}
            and len(results) == 2
        )
    (labelled,) = post(url, "/classify", model="reranker", input=QUERY)[1]["data"]
    assert (labelled["label"], labelled["num_classes"], len(labelled["probs"])) == ("LABEL_0", 1, 1)


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/v1/embeddings", {"model": "chat", "input": "a"}, "It can generate, at /v1/chat/completions"),
        (
            "/v1/chat/completions",
            {"model": "embedder", "messages": [{"role": "user", "content": "a"}]},
            "/v1/embeddings",
        ),
        (
            "/v1/embeddings",
            {"model": "embedder", "input": ["a", "b " * 300]},
            "input: This model's maximum context length is 256",
        ),
        ("/v1/embeddings", {"model": "embedder", "input": []}, "input: must be"),
        ("/v1/embeddings", {"model": "embedder", "input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"model": "embedder", "input": ["a"] * 2049}, "2048"),
        ("/rerank", {"model": "reranker", "query": "a", "documents": ["a", "b " * 600]}, "index 1"),
        ("/rerank", {"model": "reranker", "query": "a", "documents": [5]}, "documents: must be"),
        ("/score", {"model": "reranker", "text_1": ["a", "b"], "text_2": ["c"]}, "text_1: must be one text"),
    ],
    ids=range(9),
)
def test_refusals_name_the_cause(url, route, body, cause):
    status, reply = post(url, route, **body)
    assert status == 400 and cause in reply["error"]["message"]


def test_run_batch_takes_these_routes(tmp_path):
    bodies = {"/v1/embeddings": {"input": TEXTS}, "/v1/score": {"text_1": QUERY, "text_2": TEXTS}}
    lines = [
        json.dumps({"custom_id": route, "method": "POST", "url": route, "body": body}) for route, body in bodies.items()
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    assert cli.main(["run-batch", MINILM, "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]) == 0
    embedded, scored = (
        json.loads(line)["response"]["body"]["data"] for line in (tmp_path / "out").read_text().splitlines()
    )
    assert len(embedded[3]["embedding"]) == 384 and scored[0]["score"] > scored[1]["score"] + 0.3


@pytest.mark.long
@pytest.mark.parametrize("name", [MINILM, E5, RERANKER, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"])
def test_with_no_flag_they_give_what_sentence_transformers_does(name):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = [*TEXTS, "a long report, " * 400]
    with LLM(name) as llm:
        if name == RERANKER:
            pairs = [(QUERY, text) for text in texts] + [(texts[-1], texts[-1][:900]), (texts[-1], QUERY)]
            wanted = CrossEncoder(name).predict(pairs)
            found = torch.tensor(
                [each.outputs.score for each in llm.score(*zip(*pairs, strict=True), truncate_prompt_tokens=-1)]
            )
        else:
            wanted, found = (
                SentenceTransformer(name).encode(texts),
                vectors(llm.embed(texts, truncate_prompt_tokens=-1)),
            )
            assert torch.equal(found[1:2], vectors(llm.embed(texts[1])))
    print(name, distance := np.abs(found.numpy() - wanted).max())
    assert distance < 1e-3


@pytest.mark.long
def test_a_folder_that_sentence_transformers_has_just_saved(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [
        modules.Transformer(MINILM, max_seq_length=12),
        modules.Pooling(384, ("mean", "cls")),
        modules.Dense(768, 32),
    ]
    model = SentenceTransformer(modules=parts, prompts={"query": "q: "}, default_prompt_name="query")
    model.save(str(tmp_path))
    with LLM(tmp_path, truncation="cut_end") as llm:
        assert np.abs(vectors(llm.embed(TEXTS)).numpy() - model.encode(TEXTS)).max() < 1e-4
