"""Halimede: an LLM serving engine for the Triton Inference Server.

The names in `__all__` are the public interface. Each is imported when first used, so that clients never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from halimede.config.extras import naming_extras, require_torch
from halimede.version import __version__ as __version__

if TYPE_CHECKING:
    from halimede.llm.adapters import LoRARequest
    from halimede.llm.async_llm import AsyncEngineArgs, AsyncLLM
    from halimede.llm.inputs import TextPrompt, TokensPrompt
    from halimede.llm.llm import LLM
    from halimede.llm.outputs import CompletionOutput, Logprob, PoolingRequestOutput, RequestOutput
    from halimede.llm.rollouts.sender import WeightSender
    from halimede.processing.processor import Processor, Prompt, processor_class, register_processor
    from halimede.protocol.errors import ErrorKind, InvalidRequest, LoadError, RequestError
    from halimede.protocol.params import BeamSearchParams, RequestOutputKind, SamplingParams
    from halimede.serving.handler import EndpointHandler

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "BeamSearchParams",
    "CompletionOutput",
    "EndpointHandler",
    "ErrorKind",
    "InvalidRequest",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "PoolingRequestOutput",
    "Processor",
    "Prompt",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "TextPrompt",
    "TokensPrompt",
    "WeightSender",
    "processor_class",
    "register_processor",
]

_HOMES = {
    "llm.adapters": ["LoRARequest"],
    "llm.async_llm": ["AsyncEngineArgs", "AsyncLLM"],
    "llm.inputs": ["TextPrompt", "TokensPrompt"],
    "llm.rollouts.sender": ["WeightSender"],
    "llm.llm": ["LLM"],
    "llm.outputs": ["CompletionOutput", "Logprob", "PoolingRequestOutput", "RequestOutput"],
    "processing.processor": ["Processor", "Prompt", "processor_class", "register_processor"],
    "protocol.errors": ["ErrorKind", "InvalidRequest", "LoadError", "RequestError"],
    "protocol.params": ["BeamSearchParams", "RequestOutputKind", "SamplingParams"],
    "serving.handler": ["EndpointHandler"],
}


def __getattr__(name: str) -> Any:
    if name in ("LLM", "AsyncLLM", "EndpointHandler", "WeightSender"):
        require_torch()
    for module, names in _HOMES.items():
        if name in names:
            with naming_extras():
                return getattr(import_module(f"halimede.{module}"), name)
    raise AttributeError(f"module 'halimede' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
