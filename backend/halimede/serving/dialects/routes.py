"""The gateway's dialects."""

from typing import Any

from halimede.serving.dialects.adapters import AddAdapter, RemoveAdapter
from halimede.serving.dialects.anthropic.messages import CountTokens, Messages
from halimede.serving.dialects.http import HttpDialect
from halimede.serving.dialects.openai.chat import ChatCompletions
from halimede.serving.dialects.openai.completions import Completions
from halimede.serving.dialects.openai.pooling import Classify, Embeddings, Rerank, Scores
from halimede.serving.dialects.openai.render import RenderChat, RenderCompletions, RenderResponses
from halimede.serving.dialects.openai.responses import Responses
from halimede.serving.dialects.openai.tokenize import Detokenize, Tokenize

Kind = type[HttpDialect[Any]]

DIALECTS: list[Kind] = [
    *(ChatCompletions, Completions, Responses, Messages, CountTokens),
    *(Tokenize, Detokenize, RenderChat, RenderCompletions, RenderResponses),
    *(Embeddings, Classify, Scores, Rerank, AddAdapter, RemoveAdapter),
]
BY_PATH = {path: dialect for dialect in DIALECTS for path in dialect.paths}


def dialect_for(path: str) -> Kind:
    """Whose errors and key header apply at a path, even one that does not exist."""
    return next((dialect for own, dialect in BY_PATH.items() if path.startswith(own)), ChatCompletions)
