"""Answers a question from a few passages: an embedder finds some, a reranker picks one, and a chat model reads it.

    tritonserver --model-repository=examples/retrieval/models --grpc-address=127.0.0.1 \\
        --allow-http=false --allow-metrics=false &
    halimede serve --triton-url 127.0.0.1:8001 &
    python examples/retrieval/ask.py
"""

import argparse

import numpy as np
from openai import OpenAI

PASSAGES = [
    "Triton is the largest moon of Neptune. William Lassell discovered it in 1846.",
    "Halimede is a small moon of Neptune. It was discovered in 2002.",
    "Nereid has one of the most eccentric orbits of any moon. Gerard Kuiper discovered it in 1949.",
    "Sourdough rises slowly, because wild yeast works best in a cool room.",
    "Voyager 2 flew past Neptune in 1989, and is the only craft that has.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="In which year was Halimede discovered?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    client = OpenAI(base_url=f"{args.url}/v1", api_key="none")

    embedded = client.embeddings.create(model="embedder", input=[args.question, *PASSAGES])
    question, *passages = (np.array(each.embedding) for each in embedded.data)
    nearest = [PASSAGES[index] for index in np.argsort(-(passages @ question))[:3]]

    body = {"model": "reranker", "query": args.question, "documents": nearest, "top_n": 1}
    passage = client.post("/rerank", body=body, cast_to=object)["results"][0]["document"]["text"]

    messages = [{"role": "user", "content": f"{passage}\n\n{args.question}"}]
    reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=40)
    print(f"Passage: {passage}\nAnswer: {reply.choices[0].message.content}")


if __name__ == "__main__":
    main()
