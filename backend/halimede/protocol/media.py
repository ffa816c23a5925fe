"""Media on their way to the model. A step's are plain data, so that they can be sent to a rank."""

from dataclasses import dataclass
from typing import Any, TypedDict


@dataclass(frozen=True, slots=True)
class Video:
    """Marks a video among the sources of a prompt's images."""

    source: Any


class StepImage(TypedDict):
    digest: bytes  # in a plan, the key that the image was encoded under
    tokens: int  # of the whole image
    arrays: dict[str, Any]  # numpy arrays for the model's encoder; a plan leaves them out
    places: list[tuple[int, int, int, int]]  # (request id, row of the step, first token of the image, token count)


class StepMedia(TypedDict):
    images: list[StepImage]  # those that have tokens in this step, each once
    positions: Any  # int32 [axes, rows] for a model whose positions have several axes, else None
