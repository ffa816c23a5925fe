"""Finds the folder of a model, a tokenizer or an adapter, and fetches from the hub just the files that will be read."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from halimede.config import gguf
from halimede.config.engine import EngineConfig
from halimede.config.snapshot import Snapshot, Unavailable, open_snapshot
from halimede.config.text import read_json, read_text
from halimede.protocol.errors import LoadError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
MODELOPT_CONFIG = "hf_quant_config.json"
TIKTOKEN_FILE = "tiktoken.model"
OLDER_TOKENIZER_FILES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt", TIKTOKEN_FILE),
)
WEIGHT_FILES = {"model.safetensors": "*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
"""Each kind's usual name, and the pattern of its others. With `.index.json`, the name is that of its index."""

_TOKENIZER_FILES = (
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"),
)
_MODEL_FILES = ("generation_config.json", "modules.json", ADAPTER_CONFIG, MODELOPT_CONFIG)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_OWN_CODE_FILES = ("*.py", "*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")  # what a checkpoint's code may open
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import\b", re.MULTILINE)


def find_model(settings: EngineConfig, weights: bool = True) -> Path:
    """The model's folder, or that of a GGUF file's header. A hub model is downloaded, or taken from the hub's cache.

    Without `weights`, only what describes the model is downloaded.
    """
    if folder := _find_gguf(settings, weights):
        return folder
    if settings.mmproj:
        raise LoadError(f"mmproj: is for a GGUF model, and {settings.model} is none")
    if folder := _local(settings.model, "model"):
        return folder
    with open_snapshot(settings.model, settings.revision, settings.download_dir, "model") as snapshot:
        snapshot.fetch("config.json", ADAPTER_CONFIG)
        if snapshot.has("config.json"):
            _fetch_description(snapshot, settings)
        elif not snapshot.has(ADAPTER_CONFIG):
            snapshot.check_known("config.json")
            raise Unavailable(f"it has no config.json; for GGUF, name the type, as in {settings.model}:Q4_K_M")
        if not settings.tokenizer:
            _fetch_tokenizer(snapshot)
        if settings.trust_remote_code:
            _fetch_code(snapshot)
        if snapshot.has(ADAPTER_CONFIG):
            _fetch_adapter(snapshot)
        if weights and settings.load_format != "dummy" and snapshot.has("config.json"):
            _fetch_weights(snapshot, pickles=settings.load_format == "auto")
        return snapshot.folder


def given_tokenizer(config: EngineConfig) -> Path | None:
    """The folder that the setting `tokenizer` names, if it is set."""
    if not config.tokenizer:
        return None
    return find_tokenizer(config.tokenizer, config.trust_remote_code, cache=config.download_dir)


def find_tokenizer(
    name: str, trust_remote_code: bool = False, setting: str = "tokenizer", cache: str | None = None
) -> Path:
    if os.path.isfile(name) and name.endswith(".gguf"):
        return gguf.unpack(Path(name))
    if folder := _local(name, setting):
        return folder
    with open_snapshot(name, None, cache, setting) as snapshot:
        _fetch_tokenizer(snapshot)
        snapshot.fetch("config.json")
        if trust_remote_code:
            _fetch_code(snapshot)
        return snapshot.folder


def find_adapter(name: str, cache: str | None = None) -> Path:
    if folder := _local(name, "the adapter"):
        return folder
    with open_snapshot(name, None, cache, "the adapter") as snapshot:
        snapshot.require(ADAPTER_CONFIG)
        _fetch_adapter(snapshot)
        return snapshot.folder


def split_type(name: str) -> tuple[str, str | None]:
    """`folder:Q4_K_M` and `owner/repo:Q4_K_M` as their two parts."""
    found = None if os.path.exists(os.path.expanduser(name)) else re.fullmatch(r"(.+):([\w.-]+)", name)
    return (found[1], found[2]) if found else (name, None)


def _local(name: str, setting: str) -> Path | None:
    folder = Path(os.path.expanduser(name))  # Path's methods raise for an unknown user or a long name
    if os.path.isdir(folder):
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(folder):
        raise LoadError(f"{setting}: {name} is not a folder")
    return None


def _find_gguf(settings: EngineConfig, weights: bool) -> Path | None:
    name, tag = split_type(settings.model)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        others = any(any(path.glob(pattern)) for pattern in ("*.safetensors*", "pytorch_model*.bin"))
        if not (tag or ((settings.load_format == "gguf" or not others) and any(path.glob("*.gguf")))):
            return None
        names = [str(file.relative_to(path)) for depth in ("*", "*/*") for file in sorted(path.glob(f"{depth}.gguf"))]
        return gguf.unpack(path / gguf.choose_file(str(path), names, tag), _projector(settings, names, path))
    in_repository = re.fullmatch(r"(\w[^/]*/[^/]+)/(.+\.gguf)", name)
    if os.path.isfile(path) or (name.lower().endswith(".gguf") and not in_repository and not tag):
        return gguf.unpack(path, _projector(settings, [], path.parent))
    if tag and not _local(name, "model"):
        with open_snapshot(name, settings.revision, settings.download_dir, "model") as snapshot:
            try:
                names = snapshot.matching("*.gguf")
            except Unavailable as error:
                raise Unavailable(f"{error}; name the file itself, as in {name}/NAME-{tag}.gguf") from error
            return _fetch_gguf(snapshot, gguf.choose_file(name, names, tag), _projector(settings, names), weights)
    if in_repository and not os.path.exists(name.partition("/")[0]):
        with open_snapshot(in_repository[1], settings.revision, settings.download_dir, "model") as snapshot:
            return _fetch_gguf(snapshot, in_repository[2], _projector(settings, []), weights)
    return gguf.unpack(path) if in_repository else None


def _projector(settings: EngineConfig, names: list[str], folder: Path | None = None) -> gguf.Projector | None:
    """The setting is a path, or the name of a file beside the model. One that is on the hub gets a relative path."""
    name = settings.mmproj or gguf.choose_projector(names)
    if not name or not (settings.image_limit or settings.video_limit):
        return None
    given = Path(os.path.expanduser(name))
    if settings.mmproj and os.path.isfile(given):
        return gguf.Projector(given.absolute(), True)
    return gguf.Projector(folder / given if folder else given, bool(settings.mmproj))


def _fetch_gguf(snapshot: Snapshot, file: str, projector: gguf.Projector | None, weights: bool) -> Path:
    parts, others = gguf.part_names(file), []
    if projector and not projector.file.is_absolute():
        others = [projector.file.as_posix()]
    if not weights and not all(map(snapshot.is_cached, parts)):
        return gguf.preview(parts, snapshot.stream)
    if not weights and not all(map(snapshot.is_cached, others)):
        return gguf.unpack(snapshot.folder / file)
    snapshot.require(*parts, *others)
    return gguf.unpack(snapshot.folder / file, projector and projector._replace(file=snapshot.folder / projector.file))


def _fetch_description(snapshot: Snapshot, settings: EngineConfig) -> None:
    """The small files beside config.json. If one decides the defaults or the pooling, its absence must be sure."""
    config = read_json(snapshot.folder / "config.json")
    sees = "vision_config" in config
    snapshot.fetch(*_MODEL_FILES, *(_PROCESSOR_FILES if sees else ()))
    heads = str(config.get("architectures"))
    pools = settings.runner == "pooling" or settings.convert in ("embed", "classify")
    if snapshot.has("modules.json"):
        _fetch_modules(snapshot)
    elif not pools and re.search("CausalLM|LMHeadModel|ConditionalGeneration", heads):
        snapshot.check_known("generation_config.json")
    elif "SequenceClassification" not in heads:
        snapshot.check_known("modules.json")


def _fetch_modules(snapshot: Snapshot) -> None:
    """sentence-transformers' files. config/pooling.py reports whatever is wrong in the list."""
    settings = ["sentence_bert_config.json", "config_sentence_transformers.json"]
    folders = []
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        modules = json.loads(read_text(snapshot.folder / "modules.json"))
        folders = [module["path"] for module in modules if module["path"] and not module["type"].endswith("Normalize")]
    settings += [f"{folder}/config.json" for folder in folders]
    snapshot.fetch(*settings)
    snapshot.check_known(*settings)
    for folder in folders:
        if "Dense" in folder:
            _fetch_first(snapshot, *(f"{folder}/{name}" for name in WEIGHT_FILES))


def _fetch_tokenizer(snapshot: Snapshot) -> None:
    snapshot.fetch(*_TOKENIZER_FILES)
    if not snapshot.has("tokenizer.json"):
        snapshot.fetch(*OLDER_TOKENIZER_FILES, "merges.txt", "added_tokens.json")
    if any(map(snapshot.has, ("tokenizer.json", *OLDER_TOKENIZER_FILES))):
        snapshot.check_known("tokenizer_config.json")
    else:
        snapshot.check_known("tokenizer.json")


def _fetch_adapter(snapshot: Snapshot) -> None:
    _fetch_first(snapshot, *ADAPTER_WEIGHTS)


def _fetch_first(snapshot: Snapshot, *files: str) -> None:
    for file in files:
        snapshot.fetch(file)
        if snapshot.has(file):
            return
    snapshot.check_known(*files)


def _fetch_code(snapshot: Snapshot) -> None:
    """The modules that the settings name, and those that they import. Other files only where they can be listed."""
    waiting, seen = list(_named_modules(snapshot)), set()
    while waiting:
        file = f"{waiting.pop()}.py"
        if file not in seen:
            seen.add(file)
            snapshot.fetch(file)
            waiting += _RELATIVE_IMPORT.findall(read_text(snapshot.folder / file)) if snapshot.has(file) else []
    with suppress(Unavailable):  # if one that it needs is missing, the code says so
        snapshot.fetch(*(file for file in snapshot.matching(*_OWN_CODE_FILES) if "/" not in file))


def _named_modules(snapshot: Snapshot) -> Iterator[str]:
    for file in filter(snapshot.has, ("config.json", "tokenizer_config.json")):
        classes = read_json(snapshot.folder / file).get("auto_map")
        yield from re.findall(r'"(\w+)\.\w+"', json.dumps(classes))  # one from another repository has `--` in it


def _fetch_weights(snapshot: Snapshot, pickles: bool) -> None:
    """The single file, else those that the index names. The repository is listed only if it has neither."""
    kinds = list(WEIGHT_FILES)[: 1 + pickles]
    for single in kinds:
        index = f"{single}.index.json"
        snapshot.fetch(single)
        if snapshot.has(single):
            return
        snapshot.fetch(index)
        if snapshot.has(index):
            return snapshot.require(*sorted(set(read_index(snapshot.folder / index).values())))
    snapshot.check_known(*kinds)
    for single in kinds:
        others = [PurePosixPath(file) for file in snapshot.matching(WEIGHT_FILES[single])]
        others = [file for file in others if len(file.parts) == 1 and not file.name.startswith("consolidated")]
        if names := [file.name for file in others if file.name not in ADAPTER_WEIGHTS]:
            return snapshot.require(*names)


def read_index(file: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    names = read_json(file).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise LoadError(f"{file}: weight_map must map tensor names to file names")
    return names


def absolute_name(name: str) -> str:
    """A hub name, or any other text that is no path, stays as it is."""
    path, (base, tag) = os.path.expanduser(name), split_type(os.path.expanduser(name))
    if tag and os.path.isdir(base):
        return f"{os.path.abspath(base)}:{tag}"
    return os.path.abspath(path) if os.path.exists(path) else name
