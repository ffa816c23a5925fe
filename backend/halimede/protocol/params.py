"""How one request picks its tokens and when it ends."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from halimede.protocol.errors import InvalidRequest, first_problem

MAX_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024

TokenId = Annotated[int, Field(ge=0)]


class SamplingParams(BaseModel):
    """Sampling settings under vLLM's names. A field left unset takes the server's or the checkpoint's default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)

    temperature: float = Field(default=1.0, ge=0)  # 0 is greedy
    top_k: int = Field(default=0, ge=-1)  # 0 and -1 are off
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    typical_p: float = Field(default=1.0, gt=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    repetition_penalty: float = Field(default=1.0, gt=0)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    watermark: bool = False
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=MAX_LISTED_TOKENS
    )

    max_tokens: int | None = Field(default=None, ge=0)  # 0 only scores the prompt
    min_tokens: int = Field(default=0, ge=0)
    stop_token_ids: list[TokenId] = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False

    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise InvalidRequest(*first_problem(error)) from None

    @field_validator("stop_token_ids", mode="before")
    @classmethod
    def _none_is_empty(cls, value: Any) -> Any:
        return [] if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """A copy whose unset fields take their value from `defaults`."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return SamplingParams(**{**defaults, **given})
