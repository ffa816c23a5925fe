"""Prompts stay out of logs, whichever way a request fails. tests/packaging looks at the real server's log as well."""

import logging

import pytest
from loguru import logger

from halimede.llm.generation import Generation
from halimede.llm.pipeline import Pipeline
from halimede.serving.gateway import replies, requests

SECRET = "my-secret-prompt"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(requests, "read_completion"), (Pipeline, "jobs"), (Generation, "read"), (replies.CompletionWriter, "content")],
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
