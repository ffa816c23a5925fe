"""Whether a checkpoint gives vectors or labels in place of tokens, and how. sentence-transformers' files decide."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from halimede.config.engine import EngineConfig
from halimede.config.gguf_architectures import POOLING_KEY
from halimede.config.text import read_json, read_text, reading
from halimede.protocol.errors import LoadError
from halimede.protocol.validation import validating

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]  # in the order of joining
Squash = Literal["normalize", "sigmoid", "softmax", "none"]

LEARNED_POSITIONS = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet")
_BARE = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model", "Gemma3TextModel")  # decoders saved with no head
_OLDER_MODES = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens", "weightedmean": "weightedmean_tokens"}
_VLLM_MODES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_SQUASHES: dict[str, Squash] = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "classify"]
    modes: tuple[Mode, ...]
    squash: Squash  # the last step, which a request may turn off
    dense: tuple[Path, ...] = ()  # the folders of sentence-transformers' Dense modules
    labels: tuple[str, ...] = ()
    tokens: tuple[int | str, ...] = ()  # a decoder's score is the last one's logit, less the first's if there are two
    length: int | None = None  # the most tokens in a text, unless max_model_len is given
    prefix: str = ""  # before every text
    lower: bool = False
    sizes: tuple[int, ...] | None = None  # to which a vector may be cut; empty for any
    dimensions: int | None = None  # to which it is cut, unless the request says

    @property
    def of_last_token(self) -> bool:
        return self.modes == ("lasttoken",)


class _Overrides(BaseModel):
    """vLLM's pooler_config. It has had several names for the switch."""

    model_config = ConfigDict(extra="forbid")

    pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    seq_pooling_type: Literal["CLS", "MEAN", "LAST"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    softmax: bool | None = None
    activation: bool | None = None
    dimensions: PositiveInt | None = None


class _Keys(BaseModel):
    """Of config.json and sentence-transformers' files, which share no name."""

    architectures: list[str] = []
    id2label: dict[int, str] = {}
    num_labels: int | None = Field(default=None, ge=1, le=1 << 20)
    problem_type: str | None = None
    classifier_pooling: Literal["cls", "mean"] | None = None
    classifier_from_token: list[str] = Field(default=[], max_length=2)
    is_matryoshka: bool = False
    matryoshka_dimensions: list[PositiveInt] = []
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None
    activation_fn: str | None = None
    max_seq_length: PositiveInt | None = None
    model_max_length: float | None = Field(default=None, ge=1)
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    pooling_mode: Mode | list[Mode] | None = None
    include_prompt: bool = True
    true_token_id: int | None = None
    false_token_id: int | None = None


def is_encoder(config: dict[str, Any]) -> bool:
    if config.get("model_type") == "gemma3_text":
        return bool(config.get("use_bidirectional_attention"))
    return config.get("model_type") in (*LEARNED_POSITIONS, "nomic_bert", "modernbert")


def read_pooling(folder: Path, config: dict[str, Any], settings: EngineConfig) -> Pooling | None:
    """None for a model that generates. Raises LoadError."""
    names, encoder = config.get("architectures"), is_encoder(config)
    names = [str(name) for name in names] if isinstance(names, list) else []
    labelled = any(name.endswith("ForSequenceClassification") for name in names)
    bare = any(name in _BARE or (encoder and name.endswith("Model") and "Head" not in name) for name in names)
    asked = settings.runner == "pooling" or settings.convert in ("embed", "classify")
    described = (folder / "modules.json").exists() or POOLING_KEY in config
    if settings.runner == "generate" or not (asked or labelled or bare or described):
        if settings.pooler_config or settings.convert in ("embed", "classify"):
            raise LoadError("pooler_config and convert: are for pooling, and this would generate; give runner pooling")
        return None

    modules, own = _read_modules(folder), _keys(folder / "config.json", config)
    about, text = (_keys(folder / name) for name in ("config_sentence_transformers.json", "sentence_bert_config.json"))
    length = text.max_seq_length or (
        _keys(folder / "tokenizer_config.json").model_max_length if encoder or modules else 0
    )
    found = Pooling(
        "embed", ("cls" if encoder else "lasttoken",), "normalize", length=int(min(length or 0, 1e9)) or None
    )
    found = replace(found, prefix=about.prompts.get(about.default_prompt_name or "") or "", lower=text.do_lower_case)
    if own.is_matryoshka or own.matryoshka_dimensions:
        found = replace(found, sizes=tuple(own.matryoshka_dimensions))
    scoring = next((_keys(path / "config.json") for kind, path in modules if kind == "LogitScore"), None)
    if settings.convert == "classify" or (settings.convert != "embed" and (labelled or scoring)):
        found = _classifier(found, own, about, scoring)
    elif modules:
        found = replace(_from_modules(found, modules), dimensions=about.truncate_dim)
    if POOLING_KEY in config:
        found = _overridden(found, {"pooling_type": config[POOLING_KEY]})
    return _overridden(found, settings.pooler_config or {})


def _read_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's kind and folder."""
    if not (file := folder / "modules.json").exists():
        return []
    with reading(file):
        try:
            listed = [(entry["type"].rpartition(".")[2], Path(entry["path"])) for entry in json.loads(read_text(file))]
        except (TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError("must be a list of objects, each with a type and a path") from None
        for index, (kind, path) in enumerate(listed):
            if kind not in (("Pooling", "Dense", "Normalize", "LogitScore") if index else ("Transformer",)):
                raise ValueError(f"the module {kind!r:.80} is not supported there")
            if path.is_absolute() or ".." in path.parts or (path.parts and not index):
                raise ValueError(f"the path {str(path)!r:.80} is not supported")
    return [(kind, folder / path) for kind, path in listed]


def _from_modules(found: Pooling, modules: list[tuple[str, Path]]) -> Pooling:
    kinds = [kind for kind, _ in modules[1:]]
    dense = tuple(path for kind, path in modules if kind == "Dense")
    if kinds not in (["Pooling", *["Dense"] * len(dense), *last] for last in ([], ["Normalize"])):
        raise LoadError(f"modules.json: needs Pooling, any Dense, and Normalize or not, in that order (got {kinds})")
    values = read_json(file := modules[1][1] / "config.json")
    own = _keys(file, values)
    older = [mode for mode in get_args(Mode) if values.get(f"pooling_mode_{_OLDER_MODES.get(mode, mode)}")]
    modes = [own.pooling_mode] if isinstance(own.pooling_mode, str) else own.pooling_mode or older or ["mean"]
    if found.prefix and not own.include_prompt:
        raise LoadError(f"{file}: include_prompt: false is not supported beside a default prompt")
    return replace(found, modes=tuple(modes), dense=dense, squash="normalize" if kinds[-1] == "Normalize" else "none")


def _classifier(found: Pooling, own: _Keys, about: _Keys, scoring: _Keys | None) -> Pooling:
    tokens: list[Any] = own.classifier_from_token
    if scoring and not tokens:
        tokens = [token for token in (scoring.false_token_id, scoring.true_token_id) if token is not None]
    count = 1 if tokens else own.num_labels or len(own.id2label) or 2
    labels = tuple(own.id2label.get(index, f"LABEL_{index}") for index in range(count))
    squash: Squash = "sigmoid" if count == 1 or own.problem_type == "multi_label_classification" else "softmax"
    named = about.activation_fn or own.sentence_transformers.get("activation_fn")
    if named := named or own.sbert_ce_default_activation_function:
        if (kind := str(named).rpartition(".")[2]) not in _SQUASHES:
            raise LoadError(f"config.json: the activation {named!r:.80} is not one of {', '.join(_SQUASHES)}")
        squash = _SQUASHES[kind]
    elif own.problem_type == "regression":
        squash = "none"
    modes = (own.classifier_pooling,) if own.classifier_pooling else found.modes
    return replace(found, task="classify", modes=modes, squash=squash, labels=labels, tokens=tuple(tokens))


def _overridden(found: Pooling, values: dict[str, Any]) -> Pooling:
    with validating(setting="pooler_config"):
        given = _Overrides.model_validate(values)
    if kind := given.seq_pooling_type or given.pooling_type:
        found = replace(found, modes=(_VLLM_MODES[kind],))
    switches = given.use_activation, given.normalize, given.softmax, given.activation
    if (on := next((switch for switch in switches if switch is not None), None)) is not None:
        found = replace(found, squash=squash_for(found, on))
    return replace(found, dimensions=given.dimensions or found.dimensions)


def squash_for(pooling: Pooling, on: bool | None) -> Squash:
    """The last step, for someone who may have turned it on or off."""
    if on is None or (on and pooling.squash != "none"):
        return pooling.squash
    usual: Squash = "normalize" if pooling.task == "embed" else "sigmoid" if len(pooling.labels) == 1 else "softmax"
    return usual if on else "none"


def _keys(file: Path, values: dict[str, Any] | None = None) -> _Keys:
    values = values or (read_json(file) if file.exists() else {})
    with validating(file):
        return _Keys.model_validate({key: value for key, value in values.items() if value is not None})
