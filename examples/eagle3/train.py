"""Trains a small EAGLE-3 head with the `speculators` package, serves it, and compares the two's acceptance.

    pip install --no-deps speculators hs-connectors pydantic-settings python-dotenv
    python examples/eagle3/train.py gsm8k.jsonl my-head

The head learns from the model's own greedy answers. The last questions of the file are kept for the test.
"""

import argparse
import copy
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import httpx
import torch
import transformers
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel

from halimede import LLM, SamplingParams

OUTPUT, DRAFT, VOCABULARY, UNSEEN = 128, 3, 2048, 24


def answers(model: str, questions: list[str]) -> list[tuple[list[int], int]]:
    """Each conversation's tokens, and its prompt's length."""
    with LLM(model, max_model_len=1024) as llm:
        chats = [[{"role": "user", "content": question}] for question in questions]
        outputs = llm.chat(chats, SamplingParams(temperature=0, max_tokens=OUTPUT))
    return [([*each.prompt_token_ids, *each.outputs[0].token_ids], len(each.prompt_token_ids)) for each in outputs]


@torch.no_grad()
def sample(target: Any, taps: list[int], tokens: list[int], prompt: int) -> dict[str, torch.Tensor]:
    """The head takes each position's hidden states with the next token."""
    ids, last = torch.tensor([tokens]), []
    hook = target.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    states = target(ids, output_hidden_states=True).hidden_states
    hook.remove()
    return {
        "hidden_states": torch.cat([states[tap] for tap in taps], dim=-1)[:, :-1],
        "input_ids": ids[:, 1:],
        "verifier_last_hidden_states": last[0][:, 1:],
        "loss_mask": torch.arange(1, len(tokens))[None] >= prompt,
        "document_ids": torch.zeros_like(ids[:, 1:]),
    }


def new_head(model: str, conversations: list[tuple[list[int], int]]) -> Any:
    layers = copy.deepcopy(config := transformers.AutoConfig.from_pretrained(model))
    layers.num_hidden_layers, layers.tie_word_embeddings = 1, False
    counts = Counter(range(VOCABULARY)) + Counter(
        2 * [token for tokens, prompt in conversations for token in tokens[prompt:]]
    )
    kept = torch.tensor(sorted(token for token, _ in counts.most_common(VOCABULARY)))
    known = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, kept, True)
    head = Eagle3DraftModel.from_training_args(
        layers, known, kept - torch.arange(VOCABULARY), verifier_name_or_path=model, draft_vocab_size=VOCABULARY,
        ttt_steps=DRAFT, norm_before_residual=True, fc_norm=True, norm_output=True, draft_attn_impl="sdpa",
    )  # fmt: skip
    with torch.no_grad():
        head.norm.weight.copy_(head.verifier_norm.weight)
    return head.float()


def train(head: Any, samples: list[dict[str, torch.Tensor]], epochs: int) -> None:
    optimizer = torch.optim.AdamW([each for each in head.parameters() if each.requires_grad], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=epochs * len(samples), pct_start=0.05)
    for epoch in range(epochs):
        losses = []
        for batch in random.sample(samples, len(samples)):
            with torch.autocast("cpu"):
                _, loss, _ = head(**batch, ttt_steps=2, loss_config=resolve_loss_config("kl_div", "eager"))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        print(f"epoch {epoch + 1}: loss {statistics.mean(losses):.2f}", flush=True)


@torch.no_grad()
def tokens_a_step(head: Any, samples: list[dict[str, torch.Tensor]]) -> float:
    """From the package's own drafts at every position, taken as a server would take them."""
    tokens = steps = 0
    for batch in samples:
        ids, place = batch["input_ids"][0].tolist(), int(batch["loss_mask"][0].int().argmax())
        drafts = head(batch["hidden_states"].float(), batch["input_ids"], batch["document_ids"], ttt_steps=DRAFT)
        guesses = torch.stack([each[0] + head.d2t[each[0]] for each in drafts], dim=1).tolist()
        while place < len(ids) - 1:
            coming = ids[place + 1 : -1][:DRAFT]
            gained = 1 + next((n for n, token in enumerate(coming) if token != guesses[place][n]), len(coming))
            place, tokens, steps = place + gained, tokens + gained, steps + 1
    return tokens / steps


@contextmanager
def served(model: str, *flags: str) -> Iterator[httpx.Client]:
    """Through Triton."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "halimede.cli", "serve", model, "--port", str(port), "--max-model-len", "1024"]
    with (
        subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.5)
            yield client
        finally:
            process.terminate()


def ask(client: httpx.Client, prompts: list[list[int]]) -> tuple[float, dict[str, Any]]:
    began = time.perf_counter()
    reply = client.post("/v1/completions", json={"prompt": prompts, "temperature": 0, "max_tokens": OUTPUT})
    return time.perf_counter() - began, reply.raise_for_status().json()


def tokens_of(replies: list[dict[str, Any]]) -> float:
    """In a step. A first token comes from its prompt's."""
    tokens = sum(reply["usage"]["completion_tokens"] - len(reply["choices"]) for reply in replies)
    details = [reply["usage"].get("completion_tokens_details", {}) for reply in replies]
    return tokens / (tokens - sum(each.get("accepted_prediction_tokens", 0) for each in details))


def compare(model: str, head: Path, prompts: list[list[int]]) -> None:
    """In alternating runs. The head's folder names its model, so it can be served by itself."""
    with served(str(head), "--speculative-config", '{"adaptive_length": false}') as fixed:
        whole = [ask(fixed, [prompt])[1] for prompt in prompts]
    print(f"Halimede: {tokens_of(whole):.3f} tokens a step, with drafts of {DRAFT}")
    with served(model) as plain, served(str(head)) as drafting:
        for groups in ([[prompt] for prompt in prompts], [(prompts * 2)[:32]] * 9):
            gains, replies = [], []
            for group in groups:
                (slow, wanted), (fast, found) = ask(plain, group), ask(drafting, group)
                same = [found, whole[prompts.index(group[0])]] if len(group) == 1 else [found]
                if any(each["choices"] != wanted["choices"] for each in same):
                    sys.exit("A text differs from that of plain decoding")
                gains.append(slow / fast)
                replies.append(found)
            speed = f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f}) times the speed"
            print(f"{len(groups[0])} at a time, as it pays: {tokens_of(replies):.3f} tokens a step, and {speed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON lines, each with a question")
    parser.add_argument("head", type=Path, help="the folder to write; one that is there is only tested")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=600, help="questions to train on")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    questions = [json.loads(line)["question"] for line in args.questions.read_text("utf-8-sig").splitlines() if line]
    target = transformers.AutoModel.from_pretrained(args.model, dtype=torch.bfloat16)
    random.seed(0)
    torch.manual_seed(0)
    if not args.head.exists():
        head = new_head(args.model, conversations := answers(args.model, questions[:-UNSEEN][: args.count]))
        train(head, [sample(target, head.target_layer_ids, *each) for each in conversations], args.epochs)
        head.to(torch.bfloat16).save_pretrained(args.head)
    config = Eagle3DraftModel.config_class.from_pretrained(args.head)
    config.transformer_layer_config._attn_implementation = "sdpa"
    head, unseen = (
        Eagle3DraftModel.from_pretrained(args.head, config=config).float(),
        answers(args.model, questions[-UNSEEN:]),
    )
    samples = [sample(target, head.target_layer_ids, *each) for each in unseen]
    print(f"The package: {tokens_a_step(head, samples):.3f} tokens a step, with drafts of {DRAFT}")
    compare(args.model, args.head, [tokens[:prompt] for tokens, prompt in unseen])


if __name__ == "__main__":
    main()
