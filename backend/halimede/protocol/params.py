"""How one request picks its tokens and when it ends."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import IntEnum
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from halimede.protocol.errors import InvalidRequest, first_problem

MAX_LOGPROBS = 10_000  # the most that max_logprobs can allow
MAX_LISTED_TOKENS = 1024
MAX_BANNED_TOKENS = 2 * MAX_LISTED_TOKENS  # a request's stop tokens with the model's own
MAX_ALLOWED_TOKENS = 1 << 20
MAX_CHOICES = 128
MAX_GUIDED_CHOICES = 16384
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_KEYS = 256  # of an object of settings

TEXT_FIELDS = frozenset(
    {
        "n",
        "stop",
        "stop_token_sequences",
        "include_stop_str_in_output",
        "skip_special_tokens",
        "spaces_between_special_tokens",
        "thinking_token_budget",
        "detokenize",
        "truncate_prompt_tokens",
        "structured_outputs",
        "allowed_token_ids",
        "use_beam_search",
        "length_penalty",
        "output_kind",
    }
)
"""The settings that `halimede.llm` carries out. The engine does not read them."""

_IDLE_VALUES: dict[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "early_stopping": False,
    "logits_processors": [],
}
"""vLLM's settings that are not implemented, each with the value that asks for nothing."""

_SHAPE_OPTIONS = (
    "disable_additional_properties",
    "disable_any_whitespace",
    "disable_fallback",
    "structural_tag",
    "whitespace_pattern",
)

TokenId = Annotated[int, Field(ge=0)]
StopTokens = Annotated[list[TokenId], Field(min_length=1, max_length=MAX_STOP_LENGTH)]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

_NOT_IN_BEAMS: dict[str, tuple[Any, ...]] = {  # each with the values that ask for nothing
    **dict.fromkeys(("top_p", "typical_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "watermark"), (0,)),
    **dict.fromkeys(("prompt_logprobs", "structured_outputs", "allowed_token_ids", "thinking_token_budget"), (None,)),
    **dict.fromkeys(("stop", "stop_token_sequences", "logit_bias"), (None, [], {})),
    "temperature": (0, 1),
    "top_k": (-1, 0, 1),
}


class RequestOutputKind(IntEnum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class StrictModel(BaseModel):
    """An object from outside, whose unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, values: Any) -> Any:
        return _at_most(MAX_KEYS, values)


class StructuredOutputs(StrictModel):
    """The shape that the output must have. Exactly one field is set."""

    model_config = ConfigDict(populate_by_name=True)

    json_schema: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, max_length=MAX_GUIDED_CHOICES)
    grammar: str | None = Field(default=None, min_length=1)  # GBNF or Lark

    @model_validator(mode="before")
    @classmethod
    def _without_defaults(cls, values: Any) -> Any:
        """Clients send vLLM's other options at their defaults."""
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if key not in _SHAPE_OPTIONS or value not in (None, False)}

    @model_validator(mode="after")
    def _exactly_one(self) -> "StructuredOutputs":
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("set exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(BaseModel):
    """Sampling settings under vLLM's names. A field left unset takes the server's or the checkpoint's default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    temperature: float = Field(default=1.0, ge=0)  # 0 is greedy
    top_k: int = Field(default=0, ge=-1)  # 0 and -1 are off
    top_p: float = Field(default=1.0, ge=0, le=1)  # 0 keeps only the likeliest token
    min_p: float = Field(default=0.0, ge=0, le=1)
    typical_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(default=1.0, gt=0)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    watermark: bool = False
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    allowed_token_ids: list[TokenId] | None = Field(
        default=None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True
    )
    use_beam_search: bool = False  # of width n
    length_penalty: float = Field(default=1.0, ge=-20, le=20)

    max_tokens: int | None = Field(default=None, ge=0)  # 0 only scores the prompt
    min_tokens: int = Field(default=0, ge=0)
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False

    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: list[StopString] = Field(default_factory=list, max_length=MAX_STOPS)
    stop_token_sequences: list[StopTokens] = Field(default_factory=list, max_length=MAX_STOPS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # keeps the last tokens; -1 keeps all that fit
    structured_outputs: StructuredOutputs | None = None
    spaces_between_special_tokens: bool = True
    thinking_token_budget: int | None = Field(default=None, ge=0)
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**_meant(values))
        except ValidationError as error:
            raise InvalidRequest(*first_problem(error)) from None

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value in (None, "") else [value] if isinstance(value, str) else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few_biases(cls, value: Any) -> Any:
        return _at_most(MAX_LISTED_TOKENS, value)

    def clone(self) -> "SamplingParams":
        return self.model_copy(deep=True)

    def check_search(self) -> None:
        """Beam search goes by the model's own logprobs. So a server's defaults do not count, and only these do."""
        if not self.use_beam_search:
            if self.length_penalty != 1:
                raise InvalidRequest("length_penalty", "needs use_beam_search")
            return
        for name, idle in _NOT_IN_BEAMS.items():
            if getattr(self, name) not in idle:
                raise InvalidRequest(name, "cannot be combined with beam search")
        if self.max_tokens == 0:
            raise InvalidRequest("max_tokens", "must be at least 1 in a beam search")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """A copy whose unset fields take their value from `defaults`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return SamplingParams(**{**defaults, **given})


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def sampling(self) -> SamplingParams:
        settings = asdict(self)
        return SamplingParams(n=settings.pop("beam_width"), use_beam_search=True, logprobs=0, **settings)


def _at_most(limit: int, value: Any) -> Any:
    """pydantic would examine every entry of a mapping, and describe each bad one, before it counted them."""
    if isinstance(value, Mapping) and len(value) > limit:
        raise ValueError(f"has {len(value)} entries, and the limit is {limit}")
    return value


def _meant(values: dict[str, Any]) -> dict[str, Any]:
    """The settings that ask for something. None leaves a field unset, but max_tokens=None lifts the default limit."""
    if len(values) > MAX_KEYS:
        raise InvalidRequest("request", f"has {len(values)} fields, and the limit is {MAX_KEYS}")
    meant = {}
    for name, value in values.items():
        field = SamplingParams.model_fields.get(name)
        if field is None:
            if (name in _IDLE_VALUES and value in (None, _IDLE_VALUES[name])) or (name, value) == (
                "no_stop_trim",
                None,
            ):
                continue
        elif value is None and name != "max_tokens":
            continue
        elif isinstance(value, bool) and field.annotation is not bool:
            raise InvalidRequest(name, f"must not be a boolean (got {value})")
        meant[name] = value
    if "guided_decoding" in meant and "structured_outputs" not in meant:  # its name in older vLLM
        meant["structured_outputs"] = meant.pop("guided_decoding")
    if meant.get("thinking_token_budget") == -1:  # vLLM's "no limit"
        del meant["thinking_token_budget"]
    if (untrimmed := meant.pop("no_stop_trim", False)) is not False:  # SGLang's name, which vllm-router sends
        meant["include_stop_str_in_output"] = untrimmed
    return meant
