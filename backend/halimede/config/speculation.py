"""What to speculate with: vLLM's `speculative_config`, InfiniLM's two flags and our own, read into one form."""

import re
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from halimede.config import heads
from halimede.config.checkpoint import Checkpoint, open_checkpoint
from halimede.config.engine import EngineConfig
from halimede.config.hub import find_model
from halimede.config.quantization import check_quantization, stored_quantization
from halimede.config.text import read_json
from halimede.protocol.errors import LoadError, did_you_mean
from halimede.protocol.validation import validating

MAX_DRAFT_TOKENS = 16
_USUAL_TOKENS = 7  # only a cap: the length adapts
_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_LACKING = re.compile(r"(?<![a-z])(eagle(?![-_.]?3)|medusa|mtp)", re.IGNORECASE)  # in a draft's name


class SpeculativeConfig(BaseModel):
    """vLLM's keys that mean something here."""

    model_config = ConfigDict(extra="allow", strict=True)

    method: str | None = None
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=0)
    draft_tensor_parallel_size: int | None = Field(default=None, ge=1)
    draft_load_config: dict[str, Any] | None = None
    max_model_len: int | None = Field(default=None, ge=2)
    prompt_lookup_min: int | None = Field(default=None, ge=1, le=256)
    prompt_lookup_max: int | None = Field(default=None, ge=1, le=256)
    adaptive_length: bool = True  # ours alone


@dataclass
class Speculation:
    tokens: int = 0  # the most in one draft; 0 turns speculation off
    lookup: tuple[int, int] = (2, 4)  # the shortest and the longest n-gram to look for
    draft: EngineConfig | None = None
    draft_ranks: int | None = None
    mtp: bool = False  # the draft is the model's own multi-token prediction head
    method: str | None = None  # as it was given
    adaptive: bool = True  # else every draft is as long as it may be, whatever that costs
    notes: list[str] = field(default_factory=list)  # to warn of, once


def read_speculation(config: EngineConfig) -> Speculation:
    """It opens no file. Raises LoadError."""
    with validating(setting="speculative_config"):
        given = SpeculativeConfig.model_validate(config.speculative_config or {})
    known = SpeculativeConfig.model_fields
    notes = [
        f"speculative_config: {key!r:.80} has no effect here{did_you_mean(key, known)}"
        for key in given.model_extra or ()
    ]
    named = None if given.model in _NGRAM_METHODS else given.model
    model = _agreed({"speculative_config.model": named, "draft_model": config.draft_model})
    head = _LACKING.search(PurePath(model or "").name)
    method = given.method or ("ngram" if given.model in _NGRAM_METHODS else head[0].lower() if head else None)
    mtp = bool(method and re.fullmatch(r"(\w+_)?mtp", method)) and model in (None, config.model)
    if mtp and config.self_draft:
        raise LoadError("self_draft: the draft is either the model's own copy or its MTP head; give one of them")
    if mtp:
        model = None
    elif method not in (None, "draft_model", *heads.METHODS, *_NGRAM_METHODS):
        return Speculation(notes=[_lacking(method)])
    if config.self_draft and model:
        raise LoadError(f"self_draft: the draft is either the model's own copy or {model}; give one of them")
    if (method == "draft_model" and not (model or config.self_draft)) or (method in heads.METHODS and not model):
        raise LoadError(f"speculative_config.model: the method {method} needs it")
    if method in _NGRAM_METHODS and (model or config.self_draft):
        raise LoadError("speculative_config.method: ngram takes no draft model; leave it out, and both are used")

    counts = {"speculative_config.num_speculative_tokens": given.num_speculative_tokens}
    counts["num_draft_tokens"] = config.num_draft_tokens
    if (tokens := _agreed(counts)) is None:
        tokens = _USUAL_TOKENS if model or config.self_draft or config.speculative_config else 0
    if tokens > MAX_DRAFT_TOKENS:
        notes.append(f"A draft has at most {MAX_DRAFT_TOKENS} tokens here, not {tokens}")
    found = Speculation(min(tokens, MAX_DRAFT_TOKENS), notes=notes, draft_ranks=given.draft_tensor_parallel_size)
    found.mtp, found.method, found.adaptive = mtp and tokens > 0, method, given.adaptive_length

    least, most = given.prompt_lookup_min, given.prompt_lookup_max
    if least or most or method in _NGRAM_METHODS:
        found.lookup = least or most or 5, most or least or 5
    if found.lookup[0] > found.lookup[1]:
        raise LoadError(f"speculative_config.prompt_lookup_min: {least} is above prompt_lookup_max, which is {most}")
    if found.draft_ranks not in (None, 1, config.tensor_parallel_size):
        choices = f"1 or tensor_parallel_size, which is {config.tensor_parallel_size}"
        raise LoadError(f"speculative_config.draft_tensor_parallel_size: must be {choices}")
    if model or config.self_draft:
        found.draft = _draft_config(config, given, model) if tokens else None
    elif idle := given.model_fields_set & {"revision", "quantization", "draft_load_config", "max_model_len"}:
        notes.append(f"speculative_config: with no draft model, there is no use for {', '.join(sorted(idle))}")
    return found


def open_draft(
    config: EngineConfig, target: Checkpoint, speculation: Speculation, weights: bool = True
) -> Checkpoint | None:
    """The draft's checkpoint. One that turns out to need a method that we lack gives None, and a note."""
    if (draft := speculation.draft) is None:
        return None
    if config.self_draft and (stored_quantization(target) or config.quantization == draft.quantization):
        raise LoadError("self_draft: the model is quantized already, so a copy would be no faster; give draft_model")
    try:
        method = heads.head_method(about := read_json(find_model(draft, weights=False) / "config.json"))
        if speculation.method in heads.METHODS and method != speculation.method and method in (None, *heads.METHODS):
            raise LoadError(f"the method is {speculation.method}, but {draft.model} is {method or 'a whole model'}")
        if method in heads.METHODS:
            head = heads.open_head(find_model(draft, weights), about, target)
            check_quantization(draft, head)
            length = min(target.max_model_len, draft.max_model_len or target.max_model_len)
            return replace(head, max_model_len=length, update=None)
        if method:
            speculation.notes.append(_lacking(method))
            return None
        checkpoint = open_checkpoint(draft.model_copy(update={"max_model_len": None}), weights)
        length = target.max_model_len if config.self_draft else min(checkpoint.max_model_len, target.max_model_len)
        check_quantization(draft, checkpoint)
    except LoadError as error:
        raise LoadError(f"the draft model: {error}") from None
    update = target.update if config.self_draft else None
    return replace(checkpoint, max_model_len=min(length, draft.max_model_len or length), update=update)


def with_verifier(config: EngineConfig) -> EngineConfig:
    """A `speculators` folder that is given as the model stands for its verifier, with itself as the draft."""
    file = find_model(config, weights=False) / "config.json"
    about = read_json(file).get("speculators_config") if file.is_file() else None
    if not isinstance(about, dict):
        return config
    try:
        verifier, (proposal, *_) = about["verifier"]["name_or_path"], about["proposal_methods"]
        own = {"model": config.model, "revision": config.revision}
        own |= {} if config.num_draft_tokens is not None else {"num_speculative_tokens": proposal["speculative_tokens"]}
    except (LookupError, TypeError, ValueError):
        verifier = None
    if not (verifier and isinstance(verifier, str)):
        raise LoadError(
            f"{file}: is a draft head that names no verifier; give it in speculative_config, beside its model"
        )
    return config.model_copy(
        update={"model": verifier, "revision": None, "speculative_config": own | (config.speculative_config or {})}
    )


def _draft_config(config: EngineConfig, given: SpeculativeConfig, model: str | None) -> EngineConfig:
    values = config.model_dump(exclude={"speculative_config", "draft_model", "self_draft"})
    if model:
        values |= {"model": model, "revision": given.revision, "tokenizer": None, "trust_remote_code": False}
        values |= {"hf_overrides": None, "mmproj": None}
        values["load_format"] = "dummy" if config.load_format == "dummy" else "auto"
    values |= {"model_impl": "auto", "max_model_len": given.max_model_len}
    values["quantization"] = given.quantization or (None if model else "int4")
    values["load_format"] = (given.draft_load_config or {}).get("load_format", values["load_format"])
    try:
        return EngineConfig(**values)
    except LoadError as error:
        raise LoadError(f"speculative_config: {error}") from None


def _agreed(settings: dict[str, Any]) -> Any:
    """The value of a setting that has several names."""
    given = {name: value for name, value in settings.items() if value is not None}
    if len(set(given.values())) > 1:
        raise LoadError(" contradicts ".join(f"{name}: {value}" for name, value in given.items()))
    return next(iter(given.values()), None)


def _lacking(method: str) -> str:
    what = "An MTP head from another checkpoint" if method.endswith("mtp") else f"The speculation method {method!r:.80}"
    hint = "" if method.endswith("mtp") else did_you_mean(method, ["draft_model", *heads.METHODS, "mtp", "ngram"])
    return (
        f"{what} is not supported, so the model is served without it. The tokens are the same. "
        f"The methods are draft_model, eagle3, dflash, mtp and ngram{hint or '.'}"
    )
