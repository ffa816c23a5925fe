"""Reads what callers give `LLM` and `AsyncLLM` into requests."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from halimede.protocol import schema, validation
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.params import SamplingParams

PromptInput = str | Mapping[str, Any] | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class _PromptOptions(TypedDict, total=False):
    multi_modal_data: Mapping[str, Any]
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


def prompt_batch(prompts: Any) -> list[dict[str, Any]]:
    batch = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return list(map(prompt_fields, [batch] if batch and isinstance(batch[0], int) else batch))


def prompt_fields(prompt: Any) -> dict[str, Any]:
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    text, ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
    if text is None and ids is None:
        raise InvalidRequest("prompt", "needs `prompt` or `prompt_token_ids`")
    media = fields.pop("multi_modal_data", None) or {}
    if not isinstance(media, Mapping) or media.keys() - {"image", "video"}:
        raise InvalidRequest("multi_modal_data", "takes image and video, each one or a list; audio is not supported")
    if "image" in media:
        fields["images"] = media["image"] if isinstance(media["image"], list | tuple) else [media["image"]]
    if "video" in media:
        fields["videos"] = list(media["video"]) if _several_videos(media["video"]) else [media["video"]]
    source = text if ids is None else ids
    return {"prompts": [source.tolist() if hasattr(source, "tolist") else source], **fields}


def _several_videos(given: Any) -> bool:
    """As in vLLM, a list of PIL images or of frames' arrays is one video, and so are frames with their metadata."""
    if not isinstance(given, list | tuple):
        return False
    return not any(isinstance(x, Mapping) or hasattr(x, "getbands") or getattr(x, "ndim", 0) == 3 for x in given)


def generate_request(fields: dict[str, Any], params: SamplingParams | None, stream: bool) -> schema.GenerateRequest:
    own = {
        "sampling": params or SamplingParams(),
        "stream": stream,
        "return_prompt": True,
        "return_weight_versions": True,
    }
    return validation.validate(schema.GenerateRequest, fields | own)
