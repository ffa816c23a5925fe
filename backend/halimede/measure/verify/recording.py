"""What one side did with the prompts. A reference's is saved, and compared against later or on another machine."""

import json
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from halimede.config.text import read_text, reading
from halimede.measure.endpoints.base import Score
from halimede.protocol.errors import first_problem

FORMAT = "halimede-verify-recording"
VERSION = 1

Precision = Literal["float32", "float16", "bfloat16", "int8", "int4"]  # from fine to coarse


def coarsest(*names: Any) -> Precision | None:
    return next((name for name in reversed(get_args(Precision)) if name in names), None)


class _Stored(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Plan(_Stored):
    """What both sides are asked."""

    prompts: list[str] = Field(min_length=1)
    api: Literal["completion", "chat"] | None = None  # None until the reference shows whether it has a chat template
    max_tokens: int = Field(ge=1)
    sampling: dict[str, int | float] = Field(default_factory=dict)  # of the sampled replies
    concurrency: int = Field(ge=1)


class System(_Stored):
    source: str  # its flags or URL
    model: str
    precision: Precision | None  # the coarsest of weights and KV cache, where that is known
    machine: str | None = None  # where this command started it


class Reply(_Stored):
    text: str
    scores: list[Score] = Field(min_length=1)

    @property
    def tokens(self) -> list[int]:
        return [score.token for score in self.scores]


class Case(_Stored):
    """One prompt. Whatever failed or was not reached is empty."""

    prompt_tokens: list[int] = Field(default_factory=list)  # by this side's tokenizer
    max_tokens: int = 0
    reply: Reply | None = None  # greedy, with no other request running
    scores: list[Score] = Field(default_factory=list)  # of the reference's prompt and reply, from the second token
    loaded_reply: Reply | None = None  # greedy, among others
    sampled_text: str | None = None
    errors: list[str] = Field(default_factory=list)


class Recording(_Stored):
    format: str = FORMAT
    version: int = VERSION
    created: str
    halimede_version: str
    plan: Plan
    system: System
    cases: list[Case]
    speed: dict[str, float] = Field(default_factory=dict)  # output tokens a second, "alone" and "loaded"
    finished: bool = False

    @model_validator(mode="after")
    def _a_case_for_each_prompt(self) -> "Recording":
        if len(self.cases) != len(self.plan.prompts):
            raise ValueError("cases: there must be one for each prompt")
        return self

    def save(self, path: Path) -> None:
        path.write_text(self.model_dump_json() + "\n", encoding="utf-8")


def load_recording(path: Path) -> Recording:
    with reading(path):
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(values, dict) or values.get("format") != FORMAT:
            raise ValueError("is not a recording; make one with `halimede verify --record FILE`")
        if values.get("version") != VERSION:
            raise ValueError(f"has version {values.get('version')!r:.40}, and this release reads version {VERSION}")
        try:
            recording = Recording.model_validate(values)
        except ValidationError as error:
            raise ValueError(": ".join(filter(None, first_problem(error)))) from None
        for index, case in enumerate(recording.cases):
            expected = (case.prompt_tokens + (case.reply.tokens if case.reply else []))[1:]
            if case.scores and (not case.reply or [score.token for score in case.scores if score.top] != expected):
                raise ValueError(f"cases.{index}.scores: they are not those of its prompt and reply")
    return recording
