"""Random LoRA adapters, written by PEFT, which is also their oracle."""

import warnings

import torch

from tests.checkpoints import load_oracle


def make_adapter(path, base, seed=0, size=0.1, load=load_oracle, **settings):
    """Gives PEFT's model. By default the adapter is for every dense matrix of the layers."""
    import peft

    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
        model = peft.get_peft_model(load(base), config).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if "lora_B" in name or "lora_embedding" in name:
                parameter.normal_(0, size)
            elif "lora_magnitude_vector" in name or "modules_to_save" in name:
                parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
        model.save_pretrained(path)
    return model


def logprob_errors(model, output):
    """Of a request that asked for logprobs and prompt logprobs: each token's distance from the oracle's."""
    (choice,) = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids
    ours = [
        each[token].logprob
        for each, token in zip(output.prompt_logprobs[1:] + choice.logprobs, tokens[1:], strict=True)
    ]
    theirs = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(dim=1)[range(len(ours)), tokens[1:]]
    return (torch.tensor(ours) - theirs).abs()
