"""What the processors of models that also take video share: sampling, and decoding what was sampled."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from halimede.config.engine import MAX_TAKEN_FRAMES
from halimede.config.extras import MissingExtra, naming_extras
from halimede.config.vision import VideoPreprocessing
from halimede.processing.images.processor import Allowance, ImageProcessor, Piece
from halimede.processing.images.sources import BadImage, split_frames
from halimede.processing.images.video import Clip, FrameList
from halimede.protocol.errors import InvalidRequest
from halimede.protocol.media import Video


@dataclass
class VideoCut:
    """What a video becomes. It is known before any frame is decoded, so one that cannot fit costs nothing."""

    text: str  # with a token for each piece
    frames: list[list[int]]  # of each piece
    sizes: list[tuple[int, int]]  # a frame is resized to each in turn
    places: Sequence[tuple[int, ...]] | None = None  # see Piece


class VideoProcessor(ImageProcessor):
    takes_videos = True
    video_placeholder: ClassVar[str]
    video_settings: VideoPreprocessing

    @abstractmethod
    def frame_count(self, clip: Clip, fps: float) -> int:
        """How many frames the model takes of this video, at this many a second."""

    @abstractmethod
    def spread(self, clip: Clip, count: int) -> list[int]:
        """The numbers of so many frames."""

    @abstractmethod
    def cut_video(self, clip: Clip, numbers: list[int]) -> VideoCut: ...

    def sample(self, clip: Clip) -> list[int]:
        asked, fps = self.config.video_num_frames, self.config.video_fps
        if clip.taken:
            count = min(len(clip.taken), asked or self.video_settings.max_frames)
            return [clip.taken[place] for place in np.linspace(0, len(clip.taken) - 1, count).round().astype(int)]
        count = asked if asked and not fps else self.frame_count(clip, fps or self.video_settings.fps)
        return self.spread(clip, max(min(count, asked or MAX_TAKEN_FRAMES, clip.count), 1))

    @property
    def _reserved(self) -> tuple[str, ...]:
        return *super()._reserved, self.video_placeholder

    def _by_placeholder(self, text: str, media: Sequence[Any]) -> dict[str, Iterator[tuple[str, Any]]]:
        """In a prompt with no video, a video's placeholder means nothing."""
        waiting = super()._by_placeholder(text, [source for source in media if not isinstance(source, Video)])
        if videos := [source for source in media if isinstance(source, Video)]:
            limit = self.config.video_limit, "max_videos"
            waiting[self.video_placeholder] = self._numbered("video", videos, text, self.video_placeholder, *limit)
        return waiting

    def _piece_ids(self, pieces: list[Piece]) -> set[int]:
        if all(piece.settings is self.settings for piece in pieces):
            return super()._piece_ids(pieces)
        return set(self._token_ids.values())

    def _read(self, source: Any, allowance: Allowance) -> tuple[str, list[Piece]]:
        if not isinstance(source, Video):
            return super()._read(source, allowance)
        with ExitStack() as stack:
            clip, deadline = self._open(source.source, allowance, stack)
            cut = self.cut_video(clip, self.sample(clip))
            numbers, (width, height) = list(chain(*cut.frames)), cut.sizes[-1]
            advice = f". Its {len(numbers)} frames have {width} x {height} pixels; see --video-num-frames"
            allowance.take(len(cut.frames) * self._tokens((width, height)), advice)
            if (size := 3 * len(numbers) * width * height) > self._store.limit:
                raise BadImage(f"needs {size >> 20} MiB, and all open requests have {self._store.limit >> 20}{advice}")
            frames = map(partial(self._resized, cut.sizes), stack.enter_context(closing(clip.frames(numbers))))
            pieces = [
                Piece(np.stack([next(frames) for _ in own]), self.video_settings, place)
                for own, place in zip(cut.frames, cut.places or [()] * len(cut.frames), strict=True)
            ]
        allowance.decoding = deadline - time.monotonic()
        return cut.text, pieces

    def _open(self, source: Any, allowance: Allowance, stack: ExitStack) -> tuple[Clip, float]:
        """With the time.monotonic() by which it has to be decoded."""
        if (frames := split_frames(source)) is not None:
            deadline = time.monotonic() + allowance.decoding
            return FrameList(frames, partial(allowance.fetch, self._sources.read), self.config, deadline), deadline
        try:
            with naming_extras():
                from halimede.processing.images.video_file import VideoFile
        except MissingExtra as error:
            raise InvalidRequest(allowance.field, f"on the server, {error}") from None
        file = stack.enter_context(allowance.fetch(self._sources.open_video, source))
        deadline = time.monotonic() + allowance.decoding
        return VideoFile(file, self.config, deadline), deadline

    def _resized(self, sizes: list[tuple[int, int]], frame: Any) -> np.ndarray:
        for size in sizes:
            frame = frame.resize(size, self.video_settings.resample)
        return np.asarray(frame)
