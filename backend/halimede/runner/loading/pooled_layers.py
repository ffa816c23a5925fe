"""Loads the small layers that turn a pooled hidden state into a vector or into labels' logits."""

from collections.abc import Callable
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F

from halimede.config.pooling import Pooling
from halimede.config.text import read_json
from halimede.models.decoder import Decoder
from halimede.models.layers import Dense, ReadDense
from halimede.models.weights.adapter import AdapterWeights, unwrapped
from halimede.models.weights.safetensors import CheckpointWeights
from halimede.protocol.errors import LoadError

_Activation = Callable[[torch.Tensor], torch.Tensor]
_ACTIVATIONS: dict[str, _Activation | None] = {
    "Identity": None,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}


def load_pooled_layers(decoder: Decoder, pooling: Pooling) -> list[Dense]:
    if pooling.tokens:
        *against, wanted = decoder.head_rows([_token_id(decoder, token) for token in pooling.tokens])
        return [Dense((wanted - sum(against))[None])]
    if pooling.task == "classify":
        return decoder.load_classifier(len(pooling.labels), _classifier_reader(decoder))
    layers, width = [], decoder.config.hidden_size * len(pooling.modes)
    for folder in pooling.dense:
        layers.append(_read_dense(folder, width))
        width = len(layers[-1].weight)
    for name in filter(decoder.weights.__contains__, ("dense_2.weight", "dense_3.weight")):  # a GGUF file's
        layers.append(Dense(decoder.weights.read(name, ((decoder.weights.shape(name) or (0,))[0], width))))
        width = len(layers[-1].weight)
    if pooling.dimensions and pooling.dimensions > width:
        raise LoadError(f"pooler_config.dimensions: {pooling.dimensions} is more than the model's {width}")
    return layers


def _classifier_reader(decoder: Decoder) -> ReadDense:
    """If the model is an adapter, its base need not have the layers that the adapter saved."""
    folder, weights = decoder.checkpoint.adapter, decoder.weights
    saved = AdapterWeights.read(folder).saved if folder else {}

    def tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if (own := saved.get(unwrapped(name))) is None:
            return weights.read(name, shape)
        if own.shape != shape:
            raise LoadError(f"{folder}: {name} has shape {list(own.shape)}, but config.json implies {list(shape)}")
        weights.skip(name)
        return own

    def read(name: str, outputs: int, biased: bool | None, activation: _Activation | None) -> Dense:
        if biased is None:
            biased = name + ".bias" in weights or name + ".bias" in saved
        weight = tensor(name + ".weight", (outputs, decoder.config.hidden_size))
        return Dense(weight, tensor(name + ".bias", (outputs,)) if biased else None, activation, unwrapped(name))

    return read


def _read_dense(folder: Path, inputs: int) -> Dense:
    about, weights = read_json(folder / "config.json"), CheckpointWeights(folder)
    name = str(about.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in _ACTIVATIONS or about.get("use_residual"):
        raise LoadError(f"{folder}: a Dense module has no residual here, and one of {', '.join(_ACTIVATIONS)}")
    outputs = (weights.shape("linear.weight") or (0,))[0]
    bias = weights.read("linear.bias", (outputs,)) if about.get("bias", True) else None
    weight = weights.read("linear.weight", (outputs, inputs))
    weights.refuse_unread(lambda _: True)
    return Dense(weight, bias, _ACTIVATIONS[name])


def _token_id(decoder: Decoder, token: int | str) -> int:
    file = decoder.checkpoint.path / "tokenizer.json"
    found: int | str | None = token
    if isinstance(token, str):
        found = tokenizers.Tokenizer.from_file(str(file)).token_to_id(token) if file.exists() else None
    if not isinstance(found, int) or not 0 <= found < decoder.config.vocab_size:
        raise LoadError(f"classifier_from_token: {token!r:.80} is no token of {file}")
    return found
