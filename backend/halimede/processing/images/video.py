"""A video as processors see it, and the kind that comes as a list of frames."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from halimede.config.engine import MAX_TAKEN_FRAMES, EngineConfig
from halimede.processing.images.decoding import decode
from halimede.processing.images.sources import BadImage

_METADATA = ("fps", "frames_indices", "total_num_frames", "do_sample_frames")
_IMPLIED = ("duration", "width", "height", "video_backend")  # by the rest


class Clip(ABC):
    """`count` frames, of which number n shows at n / `fps` seconds. Only those that are asked for are decoded."""

    count: int
    fps: float
    size: tuple[int, int]  # width and height, as a player shows it
    taken: list[int] | None = None  # the only frames that there are, where the caller has sampled them

    def __init__(self, config: EngineConfig, deadline: float) -> None:
        self._config, self._deadline = config, deadline

    @property
    def seconds(self) -> float:
        return self.count / self.fps

    @abstractmethod
    def frames(self, numbers: Sequence[int]) -> Generator[Image.Image, None, None]:
        """An upright RGB picture for each of these numbers, which never go down."""

    def _check_length(self, frames: int, seconds: float) -> None:
        if frames > self._config.max_video_frames:
            raise BadImage(f"has more frames than max_video_frames, {self._config.max_video_frames}")
        if seconds > self._config.max_video_seconds:
            raise BadImage(f"is longer than max_video_seconds, {self._config.max_video_seconds:g}")

    def _check_work(self, frames: int) -> None:
        if frames * math.prod(self.size) > (most := self._config.max_decoded_pixels):
            work = f"{frames} frames of {self.size[0]} x {self.size[1]} pixels"
            raise BadImage(f"needs {work} to be decoded, more than max_decoded_pixels, {most}")

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise BadImage(f"was not decoded within video_timeout, {self._config.video_timeout:g} s")


class FrameList(Clip):
    """Frames that the caller chose: arrays, PIL images, or sources of images. vLLM's metadata may give their times."""

    def __init__(self, given: Any, read: Callable[[object], bytes], config: EngineConfig, deadline: float) -> None:
        super().__init__(config, deadline)
        described = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Mapping)
        (self._frames, metadata), self._read = given if described else (given, {}), read
        if not isinstance(self._frames, list | tuple) and getattr(self._frames, "ndim", 0) != 4:
            raise BadImage("must be a source, a list of frames, or an array of [frames, height, width, 3]")
        if not 0 < len(self._frames) <= MAX_TAKEN_FRAMES:
            raise BadImage(f"a list must have from 1 to {MAX_TAKEN_FRAMES} frames")
        self._read_metadata({key: value for key, value in metadata.items() if value is not None})
        self._check_length(self.count, self.seconds)
        self._first = self._picture(0)
        self.size = self._first.size

    def frames(self, numbers: Sequence[int]) -> Generator[Image.Image, None, None]:
        self._check_work(len(numbers))
        for number in numbers:
            self._check_time()
            place = self.taken.index(number) if self.taken else number
            picture = self._picture(place) if place else self._first
            if picture.size != self.size:
                raise BadImage(
                    "frame {} has {} x {} pixels, and frame 0 {} x {}".format(place, *picture.size, *self.size)
                )
            yield picture

    def _read_metadata(self, metadata: dict[str, Any]) -> None:
        for key in metadata.keys() - {*_METADATA, *_IMPLIED}:
            raise BadImage(f"its metadata has {key!r:.80}, which is not one of {', '.join(_METADATA + _IMPLIED)}")
        self.count = len(self._frames)
        try:
            self.fps = float(metadata.get("fps", self._config.video_fps or 1))
            taken = [int(number) for number in metadata.get("frames_indices", range(self.count))]
            total = int(metadata.get("total_num_frames", taken[-1] + 1))
        except (TypeError, ValueError, IndexError, OverflowError):
            raise BadImage("its metadata needs numbers in fps, frames_indices and total_num_frames") from None
        if not 0 < self.fps < math.inf:
            raise BadImage(f"its metadata needs a positive fps (got {self.fps})")
        if len(taken) != self.count or taken != sorted(taken) or taken[0] < 0 or taken[-1] >= total:
            raise BadImage("its frames_indices must number each frame, in order, and below total_num_frames")
        if not metadata.get("do_sample_frames") or total > self.count:
            self.taken, self.count = taken, total

    def _picture(self, place: int) -> Image.Image:
        frame = self._frames[place]
        try:
            if hasattr(frame, "ndim"):
                frame = _from_array(np.asarray(frame))
            return decode(frame if isinstance(frame, Image.Image) else self._read(frame), self._config.max_image_pixels)
        except BadImage as error:
            raise BadImage(f"frame {place} {error}") from None


def _from_array(frame: np.ndarray) -> Image.Image:
    """Colours may come first, as in torch. Floats must be whole bytes, as qwen-vl-utils leaves them."""
    if frame.ndim != 3 or 3 not in (frame.shape[0], frame.shape[2]):
        raise BadImage(f"has the shape {list(frame.shape)}, and needs [height, width, 3]")
    if frame.dtype.kind not in "uif" or (frame.dtype != np.uint8 and (frame != frame.clip(0, 255).round()).any()):
        raise BadImage("must hold whole numbers from 0 to 255")
    return Image.fromarray((frame if frame.shape[2] == 3 else frame.transpose(1, 2, 0)).astype(np.uint8))
