"""TensorRT-LLM's three layouts: `ensemble`, `tensorrt_llm` with token ids, and the newer one of its LLM API."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from halimede.protocol import schema
from halimede.protocol.errors import Aborted, InvalidRequest
from halimede.protocol.params import MAX_CHOICES
from halimede.serving.dialects.triton.options import OptionsDialect
from halimede.serving.triton.tensorrt_tensors import INPUTS, Layout
from halimede.serving.triton.tensors import Tensors, scalar, strings, text

_RENAMED = {
    **{"request_output_len": "max_tokens", "runtime_top_k": "top_k", "runtime_top_p": "top_p", "streaming": "stream"},
    **{"min_length": "min_tokens", "random_seed": "seed", "num_return_sequences": "n", "len_penalty": "length_penalty"},
    "exclude_input_from_output": "exclude_input_in_output",
}
_LACKING = {  # each with the values that ask for nothing
    "best_of": ("a choice among samples", (1,)),
    "return_context_logits": ("logits as an output", (False,)),
    "return_generation_logits": ("logits as an output", (False,)),
    "return_perf_metrics": ("per-request metrics; the server's are on its metrics port", (False,)),
    "stop": ("a stop by request id, which callers may share; cancel the gRPC stream instead", (False,)),
}
_LLMAPI_MAX_TOKENS = 32


class TensorRTDialect(OptionsDialect):
    """Like TensorRT-LLM it is greedy until a sampling setting says otherwise, whatever the checkpoint suggests."""

    def __init__(self, inputs: Tensors, options: dict[str, Any], layout: Layout) -> None:
        self._layout, self._returned = layout, MAX_CHOICES
        source = "input_ids" if layout == "ids" else "text_input"
        self.names = {"prompt": source, "prompts": source}
        if source not in inputs:
            raise InvalidRequest(source, "is required")
        values = self._scalars(inputs)
        for key in _LACKING.keys() & values.keys():
            if values.pop(key) not in _LACKING[key][1]:
                raise InvalidRequest(self.names[key], f"Halimede lacks {_LACKING[key][0]}")
        stream = values.pop("stream", False)
        self._echoes = not values.pop("exclude_input_in_output", False) and not stream
        self._wanted = {key for key in list(values) if key.startswith("return_") and values.pop(key)}
        prompt = self._prompt(inputs, values.pop("input_lengths", None))
        end = values.get("end_id", 0)
        self._pad = values.pop("pad_id", max(end, 0))  # after the shorter ones of several beams
        if layout != "llmapi" and "max_tokens" not in values and "max_tokens" not in options:
            raise InvalidRequest("request_output_len" if layout == "ids" else "max_tokens", "is required")
        sampling = self._sampling(values) | self._beams(values) | self._stops(inputs)
        self.read(sampling | options | values, prompts=[prompt], stream=stream and "use_beam_search" not in sampling)
        self.request.sampling.detokenize = layout != "ids" or bool(self.request.sampling.stop)
        self._prompt_given, self._sums = prompt, np.zeros(self.request.sampling.n)

    def _scalars(self, inputs: Tensors) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name in inputs:
            if name not in INPUTS[self._layout]:
                raise InvalidRequest(name, f"does not go with {self.names['prompt']} in this layout")
            kind, shape = INPUTS[self._layout][name]
            if shape == [1] and kind != "STRING":
                key = _RENAMED.get(plain := name.removeprefix("sampling_param_"), plain)
                if key in values:
                    raise InvalidRequest(name, f"is another name of {self.names[key]}; give one of them")
                values[key], self.names[key] = scalar(inputs, name), name
        return values

    def _prompt(self, inputs: Tensors, length: int | None) -> str | list[int]:
        if self._layout != "ids":
            return text(scalar(inputs, "text_input"), "text_input")
        ids = inputs["input_ids"]
        if ids.shape not in ((1, ids.size), (ids.size,)):
            raise InvalidRequest("input_ids", f"must hold one prompt (got shape {list(ids.shape)})")
        if length is not None and not 0 <= length <= ids.size:
            raise InvalidRequest("input_lengths", f"is {length}, and input_ids has {ids.size}")
        return ids.ravel()[:length].tolist()

    def _sampling(self, values: dict[str, Any]) -> dict[str, Any]:
        """Takes out of `values` what needs converting. A top_p of 0 means none was set."""
        top_k, top_p = values.pop("top_k", 0), values.pop("top_p", 0)
        samples = top_k > 1 or (top_k == 0 and top_p > 0)
        samples |= self._layout == "llmapi" and top_k != 1 and values.get("temperature", 0) > 0
        temperature = values.pop("temperature", 1)
        sampling = {
            "temperature": temperature if samples or temperature < 0 else 0,
            "top_k": top_k,
            "top_p": top_p or 1,
        }
        sampling |= {"min_p": 0, "typical_p": 1, "repetition_penalty": 1, "max_tokens": _LLMAPI_MAX_TOKENS}
        if self._wanted & {"return_log_probs", "return_cumulative_logprob"}:
            sampling["logprobs"] = 0
        if (end := values.pop("end_id", None)) is not None:  # it takes the place of the model's own; -1 is none
            sampling |= {"ignore_eos": True, "stop_token_ids": [end] * (end != -1)}
            self.names["stop_token_ids"] = "end_id"
        return sampling

    def _beams(self, values: dict[str, Any]) -> dict[str, Any]:
        """The length penalty is 0 unless it is given, and does nothing without beams."""
        width, penalty = values.pop("beam_width", 1), values.pop("length_penalty", 0)
        if width == 1:
            return {}
        self._returned, self.names["n"] = values.pop("n", width), "beam_width"
        if width > 1 and not 1 <= self._returned <= width:
            raise InvalidRequest("num_return_sequences", f"must be from 1 to beam_width ({width})")
        return {"use_beam_search": True, "n": width, "length_penalty": penalty}

    def _stops(self, inputs: Tensors) -> dict[str, Any]:
        for name in inputs.keys() & {"bad_words", "bad_words_list"}:
            if _words(inputs[name], name):
                raise InvalidRequest(name, "Halimede lacks banned words")
        for name in inputs.keys() & {"stop_words", "sampling_param_stop", "stop_words_list"}:
            key = "stop_token_sequences" if name == "stop_words_list" else "stop"
            self.names[key] = name
            return {key: _words(inputs[name], name), "include_stop_str_in_output": name == "stop_words"}
        return {}

    def write(self, response: schema.Response) -> Iterator[Tensors]:
        """A response for each sample that gained something, or one with all the beams, as TensorRT-LLM sends them."""
        choices = response["choices"]
        for choice in choices:
            self._sums[choice["index"]] += sum(entry["logprob"] for entry in choice.get("logprobs", ()))
            if choice.get("finish_reason") == "abort" and self._layout != "llmapi":  # these have no word for it
                raise Aborted
        if self.request.sampling.use_beam_search:
            yield self._tensors(choices[: self._returned])
            return
        for choice in choices:
            yield self._llmapi(choice) if self._layout == "llmapi" else self._tensors([choice])

    def _tensors(self, beams: list[schema.ChoiceDelta]) -> Tensors:
        scores = [[entry["logprob"] for entry in beam.get("logprobs", ())] or [0.0] for beam in beams]
        tensors = {
            "cum_log_probs": self._sums[[beam["index"] for beam in beams]].astype(np.float32),
            "output_log_probs": _padded(scores, 0, np.float32),
            "batch_index": np.array([0], np.int32),
            "sequence_index": np.array([beams[0]["index"]], np.int32),
        }
        if isinstance(prompt := self._prompt_given, str):
            tensors["text_output"] = strings([prompt * self._echoes + beam["text"] for beam in beams])
        else:
            ids = [prompt * self._echoes + beam["token_ids"] for beam in beams]
            tensors["output_ids"] = _padded(ids, self._pad, np.int32)
            tensors["sequence_length"] = np.array(list(map(len, ids)), np.int32)
        # The ensemble's own text has no batch axis, and its clients take the first element.
        return {name: each[None] if name != "text_output" else each for name, each in tensors.items()}

    def _llmapi(self, choice: schema.ChoiceDelta) -> Tensors:
        tensors = {"text_output": strings([str(self._prompt_given) * self._echoes + choice["text"]])}
        if "return_finish_reason" in self._wanted:
            tensors["finish_reason"] = strings([choice.get("finish_reason", "None")])
        if "return_stop_reason" in self._wanted:
            tensors["stop_reason"] = strings([str(choice.get("stop_reason"))])
        if "return_cumulative_logprob" in self._wanted:
            tensors["cumulative_logprob"] = self._sums.astype(np.float32)
        return tensors


def _padded(rows: list[list[Any]], pad: int, dtype: type) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([row + [pad] * (width - len(row)) for row in rows], dtype)


def _words(tensor: np.ndarray, name: str) -> list[Any]:
    """Texts, or lists of ids: a first row joins them, and a second has where each ends, padded with -1."""
    if tensor.dtype == object:
        return [text(word, name) for word in tensor.ravel() if word]
    if tensor.shape[:-1] not in ((2,), (1, 2)):
        raise InvalidRequest(name, f"must have shape [1, 2, N] (got {list(tensor.shape)})")
    ids, ends = tensor.reshape(2, -1).tolist()
    ends = [end for end in ends if end > 0]
    if ends != sorted(set(ends)) or max(ends, default=0) > len(ids):
        raise InvalidRequest(name, "its second row must rise, and stay within the first")
    return [ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]
