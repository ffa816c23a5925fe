"""A chat message of texts, images and videos, from a command line to the server."""

import argparse
import base64
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from halimede.protocol import schema, validation
from halimede.serving.client import Client


def content_part(argument: str) -> dict[str, Any]:
    """An argument type: `text:WORDS`, or `image_url:` or `video_url:` and a file, which is sent, or a URL."""
    kind, colon, value = argument.partition(":")
    if kind == "text" and colon:
        return {"type": "text", "text": value}
    if kind not in ("image_url", "video_url") or not value:
        raise argparse.ArgumentTypeError(f"expected text:WORDS, image_url:SOURCE or video_url:SOURCE: {argument!r:.80}")
    if not value.lower().startswith(("http://", "https://", "file://", "data:")):
        try:
            data = base64.b64encode(Path(value).expanduser().read_bytes()).decode()
        except OSError as error:
            raise argparse.ArgumentTypeError(f"cannot read the {kind[:5]} {value!r:.200}: {error.strerror}") from None
        value = f"data:application/octet-stream;base64,{data}"
    return {"type": kind, kind: {"url": value}}


def stream_answer(client: Client, parts: list[dict[str, Any]], sampling: dict[str, Any]) -> Iterator[str]:
    fields = {"messages": [{"role": "user", "content": parts}], "sampling": sampling, "stream": True}
    for reply in client.call(validation.validate(schema.GenerateRequest, fields)):
        yield "".join(choice["text"] for choice in reply["choices"])
