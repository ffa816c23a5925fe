"""What can be measured: a Triton server, an OpenAI-compatible server, or an engine in this process."""

from halimede.measure.endpoints.base import Endpoint
from halimede.measure.endpoints.openai import OpenAIEndpoint, is_http
from halimede.measure.endpoints.triton import TritonEndpoint


def connect(url: str, model: str | None, api_key: str | None, timeout: float) -> Endpoint:
    """`url` is an http(s) URL of an OpenAI-compatible server, or Triton's gRPC host:port."""
    return OpenAIEndpoint(url, model, api_key, timeout) if is_http(url) else TritonEndpoint(url, model, timeout)
