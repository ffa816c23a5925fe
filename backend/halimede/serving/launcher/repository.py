"""Writes a model's folder in a Triton repository. config/repository.py reads it."""

import re
from pathlib import Path

from halimede.config.engine import EngineConfig
from halimede.serving.triton.instances import ONE_INSTANCE
from halimede.serving.triton.programs import MODEL_PY


def triton_model_name(config: EngineConfig) -> str:
    """The served name where Triton can take it as a folder and in a URL, else its last part made valid."""
    last = (config.served_model_name or config.model).rstrip("/").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", last).lstrip(".")[:200] or "model"


def write_repository(config: EngineConfig, repository: Path) -> Path:
    version = repository / triton_model_name(config) / "1"
    version.mkdir(parents=True, exist_ok=True)
    (version.parent / "config.pbtxt").write_text(f'backend: "python"\n{ONE_INSTANCE}\n')
    (version / "model.py").write_text(MODEL_PY)
    (version / "model.json").write_text(config.model_dump_json(exclude_unset=True, indent=2) + "\n", encoding="utf-8")
    return repository
