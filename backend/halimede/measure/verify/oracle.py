"""transformers as a reference. It shares no model, tokenizer or sampling code with the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from halimede.config.checkpoint import open_checkpoint
from halimede.config.devices import find_devices
from halimede.config.engine import EngineConfig
from halimede.measure.endpoints.base import Completion, Endpoint, Prompt, Score, finite
from halimede.protocol.errors import ErrorKind, InvalidRequest, LoadError, RequestError


class TransformersEndpoint(Endpoint):
    """Greedy, and one request at a time."""

    batches = False

    def __init__(self, config: EngineConfig) -> None:
        checkpoint = open_checkpoint(config)
        if checkpoint.adapter:
            raise LoadError(f"{checkpoint.adapter}: the reference takes no adapter; merge it into its base first")
        self._name, self._length = config.model, checkpoint.max_model_len
        device = torch.device(find_devices(config.device)[0], config.device_ids[0][0] if config.device_ids else 0)
        trust = config.trust_remote_code
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(checkpoint.path, trust_remote_code=trust)
            network: Any = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint.path, config=checkpoint.for_transformers(trust), dtype=config.dtype, trust_remote_code=trust
            )
            self._network = network.to(device).eval()
        except Exception as error:  # transformers raises many unrelated types
            raise LoadError(f"transformers could not load {config.model}: {error}") from error
        ends = sorted({*checkpoint.eos_token_ids, self._tokenizer.eos_token_id} - {None})
        self._network.generation_config = transformers.GenerationConfig(  # not the checkpoint's, which may sample
            eos_token_id=ends or None, pad_token_id=0, output_logits=True, return_dict_in_generate=True
        )

    @property
    def model(self) -> str:
        return self._name

    @property
    def max_model_len(self) -> int:
        return self._length

    def tokenize(self, text: str, chat: bool = False) -> list[int]:
        if not chat:
            return self._tokenizer.encode(text)
        if not self._tokenizer.chat_template:
            raise InvalidRequest("messages", "the model has no chat template")
        with _as_request_error():
            messages = [{"role": "user", "content": text}]
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    @torch.inference_mode()
    def generate(self, prompt: Prompt, chat: bool = False, **sampling: Any) -> Completion:
        ids = self._tensor(self.tokenize(prompt, chat) if isinstance(prompt, str) else prompt)
        with _as_request_error():
            output = self._network.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=sampling["max_tokens"]
            )
            steps = zip(output.logits, output.sequences[0, ids.shape[1] :].tolist(), strict=True)
            scores = [_score(logits[0], token, sampling.get("logprobs", 0)) for logits, token in steps]
        text = self._tokenizer.decode([score.token for score in scores], skip_special_tokens=True)
        return Completion(text, len(scores), scores)

    @torch.inference_mode()
    def score(self, tokens: list[int], top: int = 0) -> list[Score]:
        with _as_request_error():
            logits = self._network(self._tensor(tokens), use_cache=False).logits[0]
            return [_score(row, token, top) for row, token in zip(logits, tokens[1:], strict=False)]

    def close(self) -> None:
        """The system under test may need the same device's memory."""
        device = self._network.device
        del self._network
        if device.type != "cpu":
            getattr(torch, device.type).empty_cache()

    def _tensor(self, tokens: list[int]) -> torch.Tensor:
        return torch.tensor([tokens], device=self._network.device)


def _score(logits: torch.Tensor, token: int, top: int) -> Score:
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(top)
    return Score(
        token, finite(float(logprobs[token])), dict(zip(ids.tolist(), map(finite, values.tolist()), strict=True))
    )


@contextmanager
def _as_request_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # running out of memory, or whatever a template or a model's own code raises
        raise RequestError(ErrorKind.INTERNAL, f"transformers: {error!r:.300}") from error
