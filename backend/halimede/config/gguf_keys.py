"""The keys of a GGUF header that begin alike. Any may change the results, so each must be taken or ask for nothing."""

from collections.abc import Mapping
from typing import Any


class Keys:
    def __init__(self, prefix: str, metadata: Mapping[str, Any]) -> None:
        self._prefix, self._taken = prefix, set[str]()
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}

    def __getitem__(self, key: str) -> Any:
        """A float32 goes back to the short decimal that it was made from."""
        self._taken.add(key)
        value = self.values[key]
        return float(f"{value:.7g}") if isinstance(value, float) else value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.values else default

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """Those that are there."""
        return {name: self[key] for key, name in names.items() if key in self.values}

    def by_layer(self, key: str, layers: int) -> list[Any]:
        values = self[key]
        return values[:layers] if isinstance(values, list) else [values] * layers

    def allow(self, key: str, *values: Any) -> None:
        """With no `values`, whatever it holds changes nothing."""
        if not values or self.values.get(key) in values:
            self._taken.add(key)

    def refuse_the_rest(self) -> None:
        for key in sorted(self.values.keys() - self._taken):
            value = self.values[key]
            raise ValueError(f"its header sets {self._prefix}{key:.80} to {value!r:.80}, which Halimede does not apply")
