"""Writes a model's folder in a Triton repository. config/repository.py reads it."""

import re
from pathlib import Path

from halimede.config.engine import EngineConfig
from halimede.protocol.errors import LoadError
from halimede.serving.triton.instances import ONE_INSTANCE
from halimede.serving.triton.programs import MODEL_PY
from halimede.serving.triton.tensorrt_tensors import THIN_MODELS

_THIN_PY = "from halimede.serving.triton.thin import ThinModel as TritonPythonModel\n"


def triton_model_name(config: EngineConfig) -> str:
    """The served name where Triton can take it as a folder and in a URL, else its last part made valid."""
    last = (config.served_model_name or config.model).rstrip("/").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", last).lstrip(".")[:200] or "model"


def write_repository(config: EngineConfig, repository: Path, tensorrt_llm: str | None = None) -> Path:
    """`tensorrt_llm` is a key of THIN_MODELS."""
    name, thin = triton_model_name(config), THIN_MODELS.get(tensorrt_llm or "", {})
    if name in thin:
        raise LoadError(f"--tensorrt-llm: adds a model named {name}, so --served-model-name must be another")
    _write_model(repository / name, MODEL_PY, _parameters(tensorrt_llm="true") if thin else "")
    write_settings(config, repository / name)
    for own, layout in thin.items():
        batching = f"max_batch_size: {int(layout != 'llmapi')}\n"
        _write_model(repository / own, _THIN_PY, batching + _parameters(layout=layout, engine_model=name))
    return repository


def write_settings(config: EngineConfig, model: Path) -> None:
    (model / "1/model.json").write_text(config.model_dump_json(exclude_unset=True, indent=2) + "\n", encoding="utf-8")


def _write_model(folder: Path, program: str, settings: str) -> None:
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(f'backend: "python"\n{ONE_INSTANCE}\n{settings}')
    (folder / "1/model.py").write_text(program)


def _parameters(**values: str) -> str:
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}\n' for key, text in values.items()
    )
