"""The one schema that every dialect is read into and written from. As JSON it is also Halimede's own Triton dialect.

Requests come from outside, so they are validated models. Responses are made once a token, so they are plain dicts.
A failure is a RequestError. `wire` encodes all three.
"""

import base64
import struct
from typing import Annotated, Any, Literal, TypedDict

from pydantic import ConfigDict, Field, StrictInt, model_validator

from halimede.protocol.errors import InvalidRequest
from halimede.protocol.histogram import Counts
from halimede.protocol.params import SamplingParams, StrictModel

VERSION = 1
INPUT_NAME = "halimede_request"  # STRING [1]
OUTPUT_NAME = "halimede_response"  # STRING [1]
# With this parameter on Triton's request, a long response may come in several responses, each but the last after MORE.
PARTS_PARAMETER, MORE, PART_BYTES = "halimede_parts", b"+", 2 << 20
ADMIN_KEY_VARIABLE, LAUNCHER_KEY_VARIABLE = "HALIMEDE_ADMIN_KEY", "HALIMEDE_LAUNCHER_KEY"
MAX_PROMPTS = 2048
MAX_MESSAGES = 16384  # also of their parts and tool calls together
MAX_TOKEN_IDS = 4_000_000  # of all the prompts of a request
MAX_JSON_BYTES = 64 << 20
GRAMMAR_KEYWORD = "x-lark-grammar"  # in the schema of a tool's only parameter, which is a string
VIDEO_PARTS = ("video_url", "input_video", "video")  # the types of content parts that hold one

TokenIds = Annotated[list[StrictInt], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES, fail_fast=True)]
RequestId = Annotated[str, Field(min_length=16, max_length=128)]  # random, so that no other caller can guess it


class DescribeRequest(StrictModel):
    op: Literal["describe"] = "describe"
    memory: bool = True  # measuring it takes some milliseconds


class CancelRequest(StrictModel):
    """Ends the generate request that has this `call_id`, if it is still open."""

    op: Literal["cancel"] = "cancel"
    call_id: RequestId


class DetokenizeRequest(StrictModel):
    op: Literal["detokenize"] = "detokenize"
    token_ids: TokenIds
    skip_special_tokens: bool = False


class PromptRequest(StrictModel):
    """Either `prompts`, each a text or token ids, or one conversation in `messages`, shaped as OpenAI's."""

    prompts: list[str | TokenIds] | None = Field(default=None, min_length=1, max_length=MAX_PROMPTS)
    images: list[Any] = Field(default_factory=list)  # for a single text prompt: base64 or URLs, or in process objects
    videos: list[Any] = Field(default_factory=list)  # the same, or lists of frames
    messages: Objects | None = Field(default=None, min_length=1)
    tools: Objects | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: bool | None = None
    add_special_tokens: bool | None = None  # unset: true for a text, false for messages, whose template writes them

    @model_validator(mode="after")
    def _one_source(self) -> "PromptRequest":
        if (self.prompts is None) == (self.messages is None):
            raise InvalidRequest("prompts", "give either prompts or messages")
        if self.messages is None:
            for name in (
                "tools",
                "chat_template_kwargs",
                "continue_final_message",
                "reasoning_effort",
                "enable_thinking",
            ):
                if getattr(self, name):
                    raise InvalidRequest(name, "needs messages")
        one_text = self.prompts and len(self.prompts) == 1 and isinstance(self.prompts[0], str)
        for name in ("images", "videos"):
            if getattr(self, name) and not one_text:
                raise InvalidRequest(name, "needs a single text prompt; in messages, use content parts")
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> "PromptRequest":
        if (ids := sum(len(prompt) for prompt in self.prompts or () if isinstance(prompt, list))) > MAX_TOKEN_IDS:
            raise InvalidRequest("prompts", f"has {ids} token ids, and the limit is {MAX_TOKEN_IDS}")
        if (parts := sum(map(len, self._lists("content", "tool_calls")))) > MAX_MESSAGES:
            raise InvalidRequest("messages", f"has {parts} parts and tool calls, and the limit is {MAX_MESSAGES}")
        return self

    @property
    def thinking(self) -> bool | None:
        """Whether the model is to think first. None leaves it to the template."""
        if self.enable_thinking is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.enable_thinking

    @property
    def has_media(self) -> bool:
        return bool(self.images or self.videos) or any(kind != "text" for kind in self._part_types())

    @property
    def has_video(self) -> bool:
        return bool(self.videos) or any(kind in VIDEO_PARTS for kind in self._part_types())

    @property
    def may_compile(self) -> bool:
        """Whether a grammar may have to be built for it."""
        return False

    @property
    def characters(self) -> int:
        """Of its texts, with one for each token id. Of tools, only their descriptions count."""
        contents = [message.get("content") for message in self.messages or ()]
        contents += [part.get("text") for parts in self._lists("content") for part in parts if isinstance(part, dict)]
        contents += [
            each.get("description") for tool in self.tools or () if isinstance(each := tool.get("function"), dict)
        ]
        return sum(map(len, self.prompts or ())) + sum(len(text) for text in contents if isinstance(text, str))

    def _part_types(self) -> list[Any]:
        return [part.get("type") for content in self._lists("content") for part in content if isinstance(part, dict)]

    def _lists(self, *keys: str) -> list[list[Any]]:
        return [message[key] for message in self.messages or () for key in keys if isinstance(message.get(key), list)]


class TokenizeRequest(PromptRequest):
    op: Literal["tokenize"] = "tokenize"
    return_pieces: bool = False


class KvTransferParams(StrictModel):
    """A router's words to the two servers of a split request. Keys that only other engines read are dropped."""

    model_config = ConfigDict(extra="ignore")

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    transfer_id: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    remote_host: Annotated[str, Field(max_length=256)] | None = None
    remote_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    remote_bootstrap_addr: Annotated[str, Field(max_length=512)] | None = None


class AdapterRequest(StrictModel):
    """Loads a LoRA adapter under this name, or unloads it once its open requests have ended."""

    op: Literal["adapter"] = "adapter"
    lora_name: Annotated[str, Field(min_length=1, max_length=1024)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)] | None = None  # None unloads
    load_inplace: bool = False


Action = Literal[
    "sleep", "wake_up", "is_sleeping", "pause", "resume", "is_paused", "abort_requests", "reset_prefix_cache",
    "get_world_size", "init_weight_transfer_engine", "start_weight_update", "receive_weights", "finish_weight_update",
    "reload_weights", "update_weight_version", "weight_info",
]  # fmt: skip


class ControlRequest(StrictModel):
    """Calls the method of `Rollouts` that has this name."""

    op: Literal["control"] = "control"
    action: Action
    arguments: dict[str, Any] = Field(default_factory=dict)
    key: str | None = Field(default=None, repr=False)


class UpgradeRequest(StrictModel):
    """Only from the launcher. It is answered once an engine with these settings takes the new requests."""

    op: Literal["upgrade"] = "upgrade"
    settings: dict[str, Any]
    key: str | None = Field(default=None, repr=False)


class QueuedRequest(PromptRequest):
    """One that the engine runs."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63)  # lower goes first
    timeout: float | None = Field(default=None, gt=0)  # seconds
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    call_id: RequestId | None = None
    lora_name: str | None = None
    tenant: Annotated[str, Field(max_length=256)] = ""
    tenant_weight: float = Field(default=1.0, ge=1e-3, le=1e6)
    progress_seconds: float | None = Field(default=None, ge=0.01)  # asks for `progress`, and for a response so often


class GenerateRequest(QueuedRequest):
    """Choice `p * n + i` is sample i of prompt p. If any prompt is refused, all are."""

    op: Literal["generate"] = "generate"
    sampling: SamplingParams = Field(default_factory=SamplingParams)
    stream: bool = False  # without it there is exactly one response
    return_prompt: bool = False
    return_weight_versions: bool = False
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool | None = None  # either value takes it out of the text, and false then drops it
    kv_transfer_params: KvTransferParams | None = None

    @property
    def asks_for_reasoning(self) -> bool:
        asked = self.thinking, self.include_reasoning, self.sampling.thinking_token_budget
        switches = map(self.chat_template_kwargs.get, ("enable_thinking", "thinking", "reasoning_effort"))
        return self.messages is not None and (any(each is not None for each in asked) or any(switches))

    @property
    def may_compile(self) -> bool:
        forced = self.tool_choice not in (None, "auto", "none")
        functions = (tool.get("function") for tool in self.tools or ())
        strict = any(isinstance(function, dict) and function.get("strict") for function in functions)
        return forced or strict or self.sampling.structured_outputs is not None


class RenderRequest(GenerateRequest):
    """Gives the tokens that the generation would run on, and runs nothing."""

    op: Literal["render"] = "render"  # type: ignore[assignment]


class PoolRequest(QueuedRequest):
    """A vector for each prompt, or its labels' odds, or its score beside a query."""

    op: Literal["pool"] = "pool"
    task: Literal["embed", "classify", "score"] = "embed"
    queries: list[str] = Field(default_factory=list, max_length=MAX_PROMPTS)  # to score: one for all, or one for each
    dimensions: Annotated[StrictInt, Field(ge=1)] | None = None
    use_activation: bool | None = None  # whether to normalise, or to give odds; unset follows the model
    truncate_prompt_tokens: Annotated[StrictInt, Field(ge=-1)] | None = None  # -1 keeps all that fit
    truncation_side: Literal["left", "right"] | None = None  # that loses tokens; unset is right
    max_tokens_per_doc: Annotated[StrictInt, Field(ge=1)] | None = None  # to score: each prompt is first cut to this
    add_generation_prompt: bool = False
    return_prompt: bool = False

    @property
    def characters(self) -> int:
        return super().characters + sum(map(len, self.queries))

    @model_validator(mode="after")
    def _pairs(self) -> "PoolRequest":
        texts = self.prompts or []
        if self.task != "score" and self.queries:
            raise InvalidRequest("queries", "are only for scoring")
        if self.task != "score" and self.max_tokens_per_doc:
            raise InvalidRequest("max_tokens_per_doc", "is only for scoring")
        if self.task == "score" and not (texts and all(isinstance(text, str) for text in texts)):
            raise InvalidRequest("prompts", "must be texts")
        if self.task == "score" and len(self.queries) not in (1, len(texts)):
            raise InvalidRequest("queries", f"must be one text, or one for each of the {len(texts)} others")
        return self


AnyRequest = (
    DescribeRequest
    | TokenizeRequest
    | DetokenizeRequest
    | GenerateRequest
    | CancelRequest
    | AdapterRequest
    | PoolRequest
    | ControlRequest
    | UpgradeRequest
)
REQUESTS: dict[str, type[AnyRequest]] = {
    "describe": DescribeRequest,
    "tokenize": TokenizeRequest,
    "detokenize": DetokenizeRequest,
    "generate": GenerateRequest,
    "render": RenderRequest,
    "cancel": CancelRequest,
    "adapter": AdapterRequest,
    "pool": PoolRequest,
    "control": ControlRequest,
    "upgrade": UpgradeRequest,
}


class AdapterUse(TypedDict):
    paths: dict[str, str]  # by name
    slots: int
    running: list[str]  # the names that running requests have
    waiting: list[str]


class Description(TypedDict):
    name: str  # served_model_name, else the model as it was given
    aliases: list[str]
    exact_name: bool  # served_model_name was set, so other names are refused
    model: str
    halimede_version: str
    ready: bool
    max_model_len: int
    vocab_size: int
    eos_token_ids: list[int]
    special_token_ids: list[int]
    chat: bool  # there is a chat template
    defaults: dict[str, Any]  # what unset sampling values fall back to
    settings: dict[str, Any]  # EngineConfig
    config: dict[str, Any]  # the checkpoint's config.json
    stats: dict[str, Any]  # EngineStats
    finished: dict[str, int]  # choices, by stop, length, abort and error
    histograms: dict[str, Counts]  # by vLLM's names
    instance: tuple[int, int]  # its number among Triton's instances of the model, and their count
    tasks: list[str]  # generate, or some of embed, classify and score
    adapters: AdapterUse | None  # None unless requests may choose one
    memory_bytes: int | None  # resident, of the engine's process and its children


class TokenLogprob(TypedDict, total=False):
    id: int
    text: str
    bytes: list[int]  # only where the token is not whole UTF-8, so that `text` has a replacement character
    logprob: float  # absent from a prompt's first token, like `rank` and `top`
    rank: int
    top: list["TokenLogprob"]  # the most likely tokens at this position, in order


class ToolCallDelta(TypedDict, total=False):
    index: int
    id: str  # in a call's first delta, like `name`
    name: str
    arguments: str  # the next piece of JSON text


class WeightSpan(TypedDict):
    """The tokens from `start` up to `end` of a choice's whole output were drawn under this version of the weights."""

    version: str
    start: int
    end: int


class ChoiceDelta(TypedDict, total=False):
    """What one sample gained since the last response. `index`, `text` and `token_ids` are always there."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]  # with sampling.logprobs: one per token
    reasoning: str
    tool_calls: list[ToolCallDelta]
    finish_reason: str  # in its last delta: stop, length, tool_calls or abort
    weight_versions: list[WeightSpan]  # with return_weight_versions, in its last delta
    stop_reason: str | int  # the stop string or stop token, where one ended it
    prompt_text: str  # with return_prompt, in its first delta
    prompt_token_ids: list[int]  # likewise
    prompt_logprobs: list[TokenLogprob]  # with sampling.prompt_logprobs, in its first delta: one per prompt token


class _OptionalUsage(TypedDict, total=False):
    accepted_tokens: int  # once a draft has been checked
    rejected_tokens: int
    reasoning_tokens: int  # where reasoning is told from text


class Usage(_OptionalUsage):
    """Totals so far. Each prompt counts once, whatever `n` is."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Phases(TypedDict):
    """The seconds that a request has spent in each phase so far."""

    prepare: float  # on its template, tokens, images and grammar
    queue: float
    prompt: float
    decode: float
    preemptions: int


class Response(TypedDict, total=False):
    """`final` is always there. It is true in a request's last response, which is its only one unless it streams."""

    final: bool
    choices: list[ChoiceDelta]  # generate: those that gained something, by index
    usage: Usage  # generate and pool
    progress: Phases  # with progress_seconds: in the first and last responses, and in any that has no `usage`
    waiting: bool  # in one that has no `usage`: the engine has the request. False comes just before an error
    vectors: list[str]  # pool: for each prompt, little-endian float32s in base64; a score is one of them
    labels: list[str]  # pool, to classify
    kv_transfer_params: dict[str, Any]  # generate with do_remote_decode, in the last: what the decoder is to be given
    description: Description  # describe
    token_ids: list[list[int]]  # tokenize, render, and pool with return_prompt: a list per prompt
    pieces: list[list[str]]  # tokenize, with return_pieces
    max_model_len: int  # tokenize
    text: str  # detokenize
    result: Any  # control
    found: bool  # cancel: whether the Triton instance that answered has the request


def by_token_id(score: TokenLogprob) -> dict[int, dict[str, Any]]:
    """One position as vLLM lists it: the token itself, then the most likely ones."""
    return {
        each["id"]: {"logprob": each["logprob"], "rank": each["rank"], "decoded_token": each["text"]}
        for each in (score, *score["top"])
    }


def read_vector(text: str) -> list[float]:
    """One of a response's `vectors`."""
    data = base64.b64decode(text)
    return list(struct.unpack(f"<{len(data) // 4}f", data))


def count_values(response: Response) -> int:
    """About how many values a response holds."""
    count = sum(map(len, response.get("token_ids", ()))) + len(response.get("text", "")) // 64
    count += sum(map(len, response.get("vectors", ()))) // 16
    for choice in response.get("choices", ()):
        count += len(choice["token_ids"]) + len(choice.get("prompt_token_ids", ()))
        for scores in (choice.get("logprobs"), choice.get("prompt_logprobs")):
            count += len(scores) * (1 + len(scores[-1].get("top", ()))) if scores else 0
    return count
