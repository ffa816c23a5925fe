"""Writes out what a GGUF model's header holds, as the small files of a usual checkpoint.

That folder is kept in the cache, and all other code reads only the folder.
"""

import atexit
import hashlib
import json
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from loguru import logger

from halimede.config.caches import cache_home, fingerprint
from halimede.config.gguf_header import Header
from halimede.config.gguf_projector import with_projector
from halimede.config.gguf_settings import TOKENIZER, small_files
from halimede.protocol.errors import LoadError

INDEX = "gguf.json"  # each tensor's file, type, shape and offset
_SEAL = "sha256"
_PREPROCESSOR = "preprocessor_config.json"
_FILES = ("config.json", "generation_config.json", INDEX, TOKENIZER, "tokenizer_config.json", _PREPROCESSOR)
_KEPT_FOLDERS = 64
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)

Stream = Callable[[str], AbstractContextManager[tuple[int, Iterator[bytes]]]]
"""Gives a remote file's size, and its bytes from the start."""


def choose_file(place: str, names: list[str], tag: str | None) -> str:
    """Of a folder's or a repository's files, the only model, or the only one of a type such as Q4_K_M."""
    models = [name for name in names if "mmproj" not in PurePath(name).name]
    firsts = [name for name in models if not (split := _SPLIT.search(name)) or int(split[1]) == 1]
    named = re.compile(rf"(^|[-._/]){re.escape(tag or '')}\.gguf$", re.IGNORECASE)
    found = [name for name in firsts if tag is None or named.search(_SPLIT.sub(".gguf", name))]
    if len(found) != 1:
        listed = ", ".join(found or firsts) or "none"
        raise LoadError(
            f"model: {place} has {len(found)} GGUF models{f' of type {tag}' if tag else ''}; name one, or its type as "
            f"in NAME:Q4_K_M (there are: {listed})"
        )
    return found[0]


def choose_projector(names: list[str]) -> str | None:
    """Of the same files, the image encoder. Publishers offer it in several types, of which F16 is the usual one."""
    found = [name for name in names if "mmproj" in PurePath(name).name]
    return min(found, key=lambda name: (not re.search(r"(?i)[-._]f16\b", name), name), default=None)


def part_names(name: str) -> list[str]:
    """Those of all the parts of a split model, given any of them."""
    if not (split := _SPLIT.search(name)) or not int(split[2]):
        return [name]
    return [f"{name[: split.start()]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


class Projector(NamedTuple):
    file: Path
    required: bool  # otherwise it was only found beside the model, and is left out if it cannot be used


def unpack(file: Path, projector: Projector | None = None) -> Path:
    """The folder for a GGUF file, or for the split model that it is a part of."""
    files = [Path(name) for name in part_names(str(file.absolute()))]
    others = [projector.file.absolute()] if projector else []
    for part in (*files, *others):
        if not part.is_file():
            raise LoadError(f"{part}: there is no such file")
    folder = _folder(file.stem, repr([(part, fingerprint(part)) for part in (*files, *others)]))
    if _is_sealed(folder) and (not projector or (folder / _PREPROCESSOR).exists()):
        return folder
    header = Header(len(files))
    for part in files:
        header.add_file(part)
    with _naming(str(files[0])):
        contents = _contents(header)
    try:
        contents |= _image_contents(contents, others[0]) if others else {}
    except LoadError as error:
        if projector and projector.required:
            raise
        logger.warning("The model takes no images, since {}", error)
    return _store(contents, folder)


def preview(names: list[str], stream: Stream) -> Path:
    """The same for a model on the hub, of which only the headers are downloaded. Its weights cannot be read."""
    header = Header(len(names))
    for name in names:
        with stream(name) as (size, pieces):
            header.add(name, size, pieces)
    with _naming(names[0]):
        contents = _contents(header)
    return _store(contents, _folder(PurePath(names[0]).stem, json.dumps(contents)))


def _contents(header: Header) -> dict[str, Any]:
    contents = small_files(header.metadata, header.shapes, header.rope)
    size, count = sum(each["size"] for each in header.tensors.values()), sum(map(math.prod, header.shapes.values()))
    if size < 2 * count:
        contents["config.json"]["quantization_config"] = {"quant_method": "gguf", "bits": 8 * size / count}
    return contents | {INDEX: {"architecture": header.metadata["general.architecture"], "tensors": header.tensors}}


def _image_contents(text: dict[str, Any], file: Path) -> dict[str, Any]:
    header = Header(1)
    header.add_file(file)
    with _naming(str(file)):
        config, preprocessing = with_projector(text["config.json"], header, text[TOKENIZER]["tokens"])
    own = {name: each for name, each in header.tensors.items() if not name.startswith(("a.", "mm.a."))}  # of sound
    index = text[INDEX] | {"tensors": text[INDEX]["tensors"] | own}
    return {"config.json": config, _PREPROCESSOR: preprocessing, INDEX: index}


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise LoadError(f"{name}: its header has no {error}") from None
    except (ValueError, TypeError, IndexError, ArithmeticError, AttributeError) as error:
        raise LoadError(f"{name}: {error}") from None


def _folder(stem: str, source: str) -> Path:
    code = b"".join(module.read_bytes() for module in sorted(Path(__file__).parent.glob("gguf*.py")))
    digest = hashlib.sha256(source.encode() + code).hexdigest()
    return cache_home() / "gguf" / f"{stem[:100]}-{digest[:16]}"


def _store(contents: dict[str, Any], folder: Path) -> Path:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        _evict(folder.parent)
        return _write(contents, folder)
    except OSError:  # a cache is never a reason not to start
        scratch = Path(tempfile.mkdtemp(prefix="halimede-gguf-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _write(contents, scratch / folder.name)


def _write(contents: dict[str, Any], folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for name, values in contents.items():  # each appears whole, and a process beside this one writes the same
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
            json.dump(values, draft)
        Path(draft.name).replace(folder / name)
    (folder / _SEAL).write_bytes(_seal(folder))
    return folder


def _evict(parent: Path) -> None:
    """The oldest folders go. Only files that match their folder's seal are known to be ours."""
    folders = [seal.parent for seal in parent.glob(f"*/{_SEAL}") if not seal.parent.is_symlink()]
    for folder in sorted(folders, key=lambda each: -each.stat().st_mtime)[_KEPT_FOLDERS:]:
        if _is_sealed(folder):
            with suppress(OSError):
                for name in (_SEAL, *_FILES):
                    (folder / name).unlink(missing_ok=True)
                folder.rmdir()


def _is_sealed(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _SEAL).read_bytes() == _seal(folder)
    return False


def _seal(folder: Path) -> bytes:
    files = [folder / name for name in sorted(_FILES)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files if file.exists())).digest()
