"""Reads MindIE's config.json and the parameters that its Triton sample puts in config.pbtxt."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from halimede.config.engine import EngineConfig
from halimede.config.text import ENCODING_PARAMETER, read_json
from halimede.protocol.errors import LoadError

_FIELDS = {
    "modelWeightPath": "model",
    "modelName": "served_model_name",
    "trustRemoteCode": "trust_remote_code",
    "worldSize": "tensor_parallel_size",
    "modelInstanceNumber": "data_parallel_size",
    "npuDeviceIds": "device_ids",
    "maxSeqLen": "max_model_len",
    "maxInputTokenLen": "max_input_len",
    "maxIterTimes": "max_output_len",
    "cacheBlockSize": "block_size",
    "maxBatchSize": "max_num_seqs",
    "maxPrefillBatchSize": "max_num_prefills",
    "maxPrefillTokens": "max_num_batched_tokens",
    "cpuMemSize": "swap_space",
    "maxPreemptCount": "max_swaps_per_step",
}
_TRUNCATION = (("refuse", 0), ("cut_end", -1), ("cut_start", 1))


def read_mindie(
    path: Path, overrides: Mapping[str, Any], encoding: str | None = None
) -> tuple[EngineConfig, list[str]]:
    """The settings in a MindIE file under `overrides` (by field name), and the file's keys that have no effect."""
    try:
        keys = _Keys(read_json(path, encoding, ENCODING_PARAMETER))
        _refuse_what_is_not_given(keys)
        values = {field: keys.take(key) for key, field in _FIELDS.items() if key in keys} | _converted(keys)
        if "model" not in values:
            raise LoadError("modelWeightPath: is required")
        values.setdefault("max_swaps_per_step", 0)
        if "max_output_len" in values:
            values["max_new_tokens"] = values["max_output_len"]
        config = EngineConfig(**values | dict(overrides))
        if config.block_size > 128:
            raise LoadError(f"cacheBlockSize: must be at most 128 (got {config.block_size})")
    except LoadError as error:
        field, _, cause = str(error).removeprefix(f"{path}: ").partition(": ")
        in_file = {name: key for key, name in _FIELDS.items() if name not in overrides}
        in_file["max_new_tokens"] = "maxIterTimes"
        raise LoadError(f"{path}: {in_file.get(field.split('.')[0], field)}: {cause}".removesuffix(": ")) from None
    return config, keys.unused()


class _Keys:
    """The file's values by their own names, because MindIE's releases nest the same keys in different sections."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._values: dict[str, list[Any]] = {}
        for key, value in self._leaves(document):
            self._values.setdefault(key, []).append(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def take(self, key: str, default: Any = None) -> Any:
        first, *others = self._values.pop(key, [default])
        if any(other != first for other in others):
            raise LoadError(f"{key}: is given more than once, with different values")
        return first

    def unused(self) -> list[str]:
        return list(self._values)

    def _leaves(self, section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in section.items():
            if key in ("ModelConfig", "ModelParam") and isinstance(value, list):
                if len(value) != 1:
                    raise LoadError(f"{key}: must list exactly one model (got {len(value)})")
                value = value[0]
            if isinstance(value, dict):
                yield from self._leaves(value)
            else:
                yield key, value


def _refuse_what_is_not_given(keys: _Keys) -> None:
    if keys.take("httpsEnabled", False) is not False:
        raise LoadError("httpsEnabled: must be false; turn on TLS with Triton's --grpc-use-ssl or in a proxy")
    for mode, off, tls in (
        ("multiNodesInferEnabled", False, "interNodeTLSEnabled"),
        ("inferMode", "standard", "interCommTLSEnabled"),
    ):
        if keys.take(mode, off) != off:
            if keys.take(tls, False) is not False:
                raise LoadError(f"{tls}: traffic between nodes is not encrypted, so this cannot be true with {mode} on")
            raise LoadError(
                f"{mode}: only {str(off).lower()} is supported; `halimede serve --node-rank` spans machines"
            )
    for key in ("prefillPolicyType", "decodePolicyType"):
        if (policy := keys.take(key, 0)) != 0:
            raise LoadError(f"{key}: only 0, first come first served, is supported (got {policy!r:.80})")


def _converted(keys: _Keys) -> dict[str, Any]:
    given = keys.take("truncation", 0)
    number = -int(given) if isinstance(given, bool) else given
    names = [name for name, code in _TRUNCATION if code == number]
    if not names:
        raise LoadError(f"truncation: must be true, false, -1, 0 or 1 (got {given!r:.80})")
    values: dict[str, Any] = {"truncation": names[0]}

    gigabytes = keys.take("npuMemSize", -1)
    if gigabytes != -1:
        if type(gigabytes) not in (int, float) or not 1e-6 < gigabytes < 1e6:
            raise LoadError(f"npuMemSize: must be -1 or a positive number of GB (got {gigabytes!r:.80})")
        values["kv_cache_memory_bytes"] = int(gigabytes * 2**30)
    return values
