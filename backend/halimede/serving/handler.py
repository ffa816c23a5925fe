"""A handler for Hugging Face Inference Endpoints."""

import os
from collections.abc import Mapping
from typing import Any

from halimede.config.checkpoint import open_checkpoint
from halimede.config.devices import find_devices
from halimede.config.engine import EngineConfig
from halimede.llm.llm import LLM
from halimede.processing.input_processor import sampling_defaults
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import SamplingParams

_DEFAULTS = {"max_new_tokens": 512, "temperature": 0.7, "top_p": 0.9, "do_sample": True, "return_full_text": True}
_SAME = ("temperature", "top_p", "top_k", "min_p", "typical_p", "repetition_penalty", "frequency_penalty", "seed")
_NAMES = {
    **{name: name for name in (*_SAME, "presence_penalty", "stop", "watermark")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "truncate": "truncate_prompt_tokens",
}
_IDLE = {"num_beams": 1, "num_return_sequences": 1, "no_repeat_ngram_size": 0, "length_penalty": 1, "details": False}
"""Parameters that are not implemented, each with the value that asks for nothing."""

_NO_EFFECT = ("use_cache", "pad_token_id")  # on the text of a single sequence
_LAYOUT = {"tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "device_ids"}


class EndpointHandler:
    """Any number of threads may call it, and their requests share batches.

    `settings` are `LLM`'s. Unless they say otherwise, the model is spread over all visible devices and the code in
    its folder is trusted, since the handler itself comes from there.
    """

    def __init__(self, model_dir: str | os.PathLike[str] = "", **settings: Any) -> None:
        folder = os.fspath(settings.pop("path", model_dir)) or "."  # `path` is its name in Hugging Face's template
        config = EngineConfig(model=folder, **{"trust_remote_code": True} | settings)
        self.llm = LLM(config, **({} if _LAYOUT & settings.keys() else _over_all_devices(config)))
        overrides = config.override_generation_config or {}
        given: dict[str, Any] = {name: overrides[name] for name in ("temperature", "top_p") if name in overrides}
        given |= {name: value for name in _DEFAULTS if (value := getattr(config, name, None)) is not None}
        self._defaults = {"top_k": 50} | sampling_defaults(config, self.llm.engine.checkpoint) | _DEFAULTS | given

    def __call__(self, data: Mapping[str, Any]) -> dict[str, str] | list[dict[str, str]]:
        """`{"generated_text": ...}`, or a list of them for a list of inputs. Raises InvalidRequest, a ValueError."""
        if not isinstance(data, Mapping) or "inputs" not in data:
            raise InvalidRequest("inputs", "is required")
        for name in data.keys() - {"inputs", "parameters", "options"}:  # options are for the hub's own front end
            if data[name] not in (None, False):
                raise InvalidRequest(f"{name!s:.80}", "is not supported")
        inputs, parameters = data["inputs"], {} if data.get("parameters") is None else data["parameters"]
        prompts = [_prompt(each) for each in (inputs if isinstance(inputs, list) and inputs else [inputs])]
        if not isinstance(parameters, Mapping):
            raise InvalidRequest("parameters", "must be an object")

        values = self._defaults | {name: value for name, value in parameters.items() if value is not None}
        sample, full = (_take_flag(values, name) for name in ("do_sample", "return_full_text"))
        settings = _translated(values)
        try:
            params = SamplingParams(**settings)
            if not sample:
                params.temperature = 0
            outputs = self.llm.generate(prompts, params)
        except InvalidRequest as error:  # under the caller's name for the field
            names = {"prompt": "inputs"} | {_NAMES[name]: name for name in values if name in _NAMES}
            raise error.renamed(names) from None
        replies = [
            {"generated_text": (prompt["prompt"] if full else "") + output.outputs[0].text}
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
        return replies if isinstance(inputs, list) else replies[0]

    def close(self) -> None:
        self.llm.close()


def _over_all_devices(config: EngineConfig) -> dict[str, int]:
    devices = find_devices(config.device)[1]
    if devices == 1:
        return {}
    model = open_checkpoint(config, weights=False).text_config
    return {"pipeline_parallel_size": min(devices, model.get("num_hidden_layers") or model.get("n_layer") or devices)}


def _prompt(given: Any) -> dict[str, Any]:
    """A string, or an object as transformers' image-text-to-text pipeline takes it."""
    fields = given if isinstance(given, Mapping) else {"text": given}
    if not isinstance(fields.get("text"), str) or fields.keys() - {"text", "images", "videos"}:
        raise InvalidRequest("inputs", "must be a string, an object of text with images or videos, or a list of those")
    media = {kind: fields[kind + "s"] for kind in ("image", "video") if fields.get(kind + "s") is not None}
    return {"prompt": fields["text"], "multi_modal_data": media}


def _take_flag(values: dict[str, Any], name: str) -> bool:
    value = values.pop(name)
    if not isinstance(value, bool):
        raise InvalidRequest(name, f"must be true or false (got {value!r:.80})")
    return value


def _translated(values: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if name in _NAMES:
            if _NAMES[name] in settings:
                raise InvalidRequest(name, "is given under two names")
            settings[_NAMES[name]] = value
        elif name not in _NO_EFFECT and (name not in _IDLE or value != _IDLE[name]):
            raise InvalidRequest(f"{name!s:.80}", "is not supported")
    return settings
