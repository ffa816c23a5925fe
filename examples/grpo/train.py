"""Trains SmolLM2-135M by GRPO, with Halimede doing the rollouts.

    python examples/grpo/train.py --concurrency 64
    python examples/grpo/train.py --concurrency 5

The task is to answer a small sum with nothing but its result. Both runs print the same digest of their final weights,
since a seeded request gets the same tokens under any load.
"""

import argparse
import hashlib
import random
import re
import statistics

import torch
import transformers

from halimede import LLM, RequestOutput, SamplingParams

QUESTIONS, GROUP, OUTPUT = 8, 8, 10  # in a step; samples of each; tokens of each


def reward(text: str, result: int) -> float:
    """Half for ending on the right number, and up to half for saying little else."""
    numbers = re.findall(r"\d+", text)
    return 0.5 + 0.5 * len(str(result)) / len(text.strip()) if numbers[-1:] == [str(result)] else 0.0


def group_loss(policy: torch.nn.Module, rollout: RequestOutput, rewards: torch.Tensor) -> torch.Tensor:
    """Each sample is pushed by its advantage over the others. It is on-policy, so no ratio needs clipping."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    answers = [torch.tensor(sample.token_ids) for sample in rollout.outputs]
    targets = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100)
    prompts = torch.tensor(rollout.prompt_token_ids).expand(len(answers), -1)
    inputs = torch.cat([prompts, targets[:, :-1].clamp(min=0)], dim=1)
    with torch.autocast("cpu"):
        logits = policy(inputs, logits_to_keep=targets.shape[1]).logits
    surprise = torch.nn.functional.cross_entropy(logits.float().transpose(1, 2), targets, reduction="none")
    return (advantages * surprise.sum(dim=1)).mean() / OUTPUT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--concurrency", type=int, default=64, help="rollouts that run at once")
    args = parser.parse_args()
    policy = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer, rng = torch.optim.AdamW(policy.parameters(), 2e-5, fused=True), random.Random(0)

    with LLM(args.model, max_model_len=128, max_num_seqs=args.concurrency) as llm:
        for step in range(args.steps):
            pairs = [(rng.randint(1, 9), rng.randint(1, 9)) for _ in range(QUESTIONS)]
            prompts = [f"Question: What is {a} + {b}?\nAnswer:" for a, b in pairs]
            params = [SamplingParams(n=GROUP, max_tokens=OUTPUT, stop="\n", seed=rng.getrandbits(32)) for _ in pairs]
            means = []
            for (a, b), rollout in zip(pairs, llm.generate(prompts, params), strict=True):
                rewards = torch.tensor([reward(sample.text, a + b) for sample in rollout.outputs])
                means.append(rewards.mean().item())
                if rewards.std() > 0:
                    group_loss(policy, rollout, rewards).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            llm.update_weights(policy.named_parameters(), weight_version=f"step {step + 1}")
            print(f"step {step + 1}: reward {statistics.mean(means):.3f}", flush=True)

    digest = hashlib.sha256()
    for parameter in policy.parameters():
        digest.update(parameter.detach().numpy())
    print(f"weights {digest.hexdigest()}")


if __name__ == "__main__":
    main()
