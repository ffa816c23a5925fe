"""How one request picks its tokens and when it ends."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from halimede.protocol.errors import InvalidRequest, first_problem

MAX_LOGPROBS = 10_000  # the most that max_logprobs can allow
MAX_LISTED_TOKENS = 1024
MAX_BANNED_TOKENS = 2 * MAX_LISTED_TOKENS  # a request's stop tokens with the model's own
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
    }
)
"""The settings that `halimede.llm` carries out. The engine does not read them."""

_IDLE_VALUES: dict[str, Any] = {
    "allowed_token_ids": None,
    "bad_words": [],
    "best_of": 1,
    "early_stopping": False,
    "length_penalty": 1,
    "logits_processors": [],
    "use_beam_search": False,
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

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """A copy whose unset fields take their value from `defaults`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return SamplingParams(**{**defaults, **given})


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
