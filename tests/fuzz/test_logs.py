"""Prompts stay out of logs, whichever way a request fails. tests/packaging looks at the real server's log as well."""

import logging

import pytest
from loguru import logger

from halimede.llm.stream import RequestStream
from halimede.processing.input_processor import InputProcessor
from halimede.serving.dialects.openai.completions import Completions

SECRET = "my-secret-prompt"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(Completions, "read"), (InputProcessor, "process"), (RequestStream, "read"), (Completions, "content")],
)
def test_an_exception_that_quotes_the_prompt_is_logged_without_it(gateway, monkeypatch, caplog, owner, name, stream):
    def fail(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr(owner, name, fail)
    caplog.set_level(logging.DEBUG)
    handler = logger.add(caplog.handler, format="{message}")
    try:
        response = gateway.post("/v1/completions", json={"prompt": SECRET, "stream": stream})
    finally:
        logger.remove(handler)
    assert response.status_code == 500 or (stream and "[DONE]" not in response.text)
    assert "KeyError" in caplog.text and SECRET not in caplog.text
