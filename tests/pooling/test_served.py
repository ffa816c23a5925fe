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
import tritonclient.grpc as grpcclient

from halimede import LLM, cli
from halimede.serving.triton import programs
from tests.pooling.models import vectors
from tests.servers import ROOT, fetch, halimede_serve, tritonserver, write_repository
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


def test_rerank_cuts_each_document(url):
    def scores(documents, **more):
        results = post(url, "/v2/rerank", model="reranker", query=QUERY, documents=documents, **more)[1]["results"]
        return [each["relevance_score"] for each in results]

    assert scores(["a moon of neptune " * 500, "bread"], max_tokens_per_doc=4) == scores(["a moon of neptune", "bread"])


def infer(server, model, output, parameters=None, **inputs):
    kinds = dict.fromkeys(inputs, "INT64" if "input_ids" in inputs else "BYTES")
    tensors = [{"name": k, "datatype": kinds[k], "shape": np.shape(v), "data": v} for k, v in inputs.items()]
    status, reply = post(server.http, f"/v2/models/{model}/infer", inputs=tensors, parameters=parameters or {})
    assert status == 200, reply
    (found,) = reply["outputs"]
    assert (found["name"], found["datatype"]) == (output, "FP32")
    return np.array(found["data"], np.float32).reshape(found["shape"])


def test_a_pooling_model_is_an_ordinary_triton_model(url, triton):
    wanted = [each["embedding"] for each in post(url, "/v1/embeddings", model="embedder", input=TEXTS)[1]["data"]]
    assert infer(triton, "embedder", "embedding", text_input=TEXTS).tolist() == wanted
    padded = transformers.AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_token_type_ids=False)
    assert infer(triton, "embedder", "embedding", **padded).tolist() == wanted
    assert infer(triton, "embedder", "embedding", {"truncate_prompt_tokens": -1}, text_input=["a " * 9000]).size == 384
    with pytest.raises(AssertionError, match="text_input: This model's maximum context"):
        infer(triton, "embedder", "embedding", text_input=["a " * 9000])
    scores = [each["score"] for each in post(url, "/score", model="reranker", text_1=QUERY, text_2=TEXTS)[1]["data"]]
    assert infer(triton, "reranker", "scores", text_input=TEXTS, query=[QUERY])[:, 0].tolist() == scores
    with grpcclient.InferenceServerClient(triton.grpc) as client:
        texts = grpcclient.InferInput("text_input", [len(TEXTS)], "BYTES").set_data_from_numpy(np.array(TEXTS, object))
        assert client.infer("embedder", [texts]).as_numpy("embedding").tolist() == wanted


ENSEMBLE = """platform: "ensemble"
max_batch_size: 8
input { name: "TEXT" data_type: TYPE_STRING dims: [1] }
output { name: "VECTOR" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling { step {
  model_name: "batched" model_version: -1
  input_map { key: "text_input" value: "TEXT" }
  output_map { key: "embedding" value: "VECTOR" }
} }
"""


@pytest.mark.long
def test_in_an_ensemble_under_perf_analyzer_and_as_a_decoupled_model(tmp_path):
    write_repository(tmp_path, "batched", 'backend: "python"\nmax_batch_size: 8', model=MINILM)
    write_repository(tmp_path, "older", 'backend: "python"\nmodel_transaction_policy { decoupled: true }', model=MINILM)
    (tmp_path / "whole/1").mkdir(parents=True)
    (tmp_path / "whole/config.pbtxt").write_text(ENSEMBLE)
    (data := tmp_path / "data.json").write_text(
        json.dumps({"data": [{"text_input": {"content": [QUERY], "shape": [1]}}]})
    )
    with tritonserver(tmp_path) as server:
        found = infer(server, "whole", "VECTOR", TEXT=[[text] for text in TEXTS])
        (older,) = ask(server, model="older", embedding_request={"input": TEXTS[1]})
        assert found.shape == (4, 384) and found[1].tolist() == json.loads(older["text_output"][0])
        for protocol, address in (("grpc", server.grpc), ("http", server.http.removeprefix("http://"))):
            flags = [
                "-m",
                "batched",
                "-b",
                "2",
                "-i",
                protocol,
                "-u",
                address,
                "--input-data",
                data,
                "--request-count",
                "20",
            ]
            done = subprocess.run([programs.find("perf_analyzer"), *flags], capture_output=True, text=True, timeout=120)
            assert done.returncode == 0 and "Throughput" in done.stdout, done
