"""Decodes the sampled frames of a video file, with PyAV.

One pass over the packets, which decodes nothing, finds each frame's time: headers often lack the count or have it
wrong. A second decodes only from the key frame before each sampled frame.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import IO, Any

import av
import numpy as np
from PIL import Image

from halimede.config.engine import EngineConfig
from halimede.processing.images.decoding import check_size
from halimede.processing.images.sources import BadImage
from halimede.processing.images.video import Clip

# These hold all their data. FFmpeg's other formats include playlists and scripts, which name files and addresses.
CONTAINERS = {
    **{"mov": "MP4, MOV", "matroska": "WebM, MKV", "avi": "AVI", "mpegts": "MPEG-TS", "mpeg": "MPEG-PS"},
    **{"flv": "FLV", "asf": "WMV", "ogg": "Ogg", "gif": "GIF"},
}
DECODERS = (
    *("h264", "hevc", "libdav1d", "vp8", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "mpegvideo", "h263", "mjpeg"),
    *("prores", "theora", "flv", "wmv1", "wmv2", "wmv3", "vc1", "msmpeg4", "msmpeg4v2", "ffv1", "rawvideo", "png"),
    "gif",
)

_THREADS = 4
_STEADY = 0.25  # seconds that a frame may be off the mean rate, in a video that counts as having a constant one
_TURNS: dict[tuple[int, ...], Image.Transpose] = {  # by the signs of the display matrix
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoFile(Clip):
    def __init__(self, file: IO[bytes], config: EngineConfig, deadline: float) -> None:
        super().__init__(config, deadline)
        self._file = file
        with self._open() as stream:
            self._index(stream)
            # A packet may show nothing: a hidden reference, a frame like the one before, or else a second field.
            self._has_blanks = stream.codec_context.name in ("vp8", "mpeg4", "theora")
            stretch = float(stream.sample_aspect_ratio or 1)
        self._check_length(self.count, self.seconds)
        with closing(self._decode(self._packets_for([0]))) as frames:
            if (first := next(frames, (0, None))[1]) is None:
                raise BadImage("is corrupt: its first frame cannot be decoded")
            matrix = first.side_data.get("DISPLAYMATRIX")
        signs = np.rint(np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]] / 65536).clip(-1, 1) if matrix else (1, 0, 0, 1)
        self._turn = _TURNS.get(tuple(signs))
        size = round(first.width * stretch), first.height
        self.size = size[::-1] if self._turn is not None and signs[1] else size
        check_size(*self.size, config.max_image_pixels)

    def frames(self, numbers: Sequence[int]) -> Generator[Image.Image, None, None]:
        wanted = self._showing[list(numbers)].tolist()
        packets = self._packets_for(wanted)
        self._check_work(int(packets.sum()))
        wanted.reverse()
        shown, last = 0, None
        with closing(self._decode(packets)) as frames:
            for number, frame in itertools.chain(frames, [(len(self._places), None)]):
                while wanted and wanted[-1] < number:
                    if last is None or wanted[-1] > shown + (self._has_blanks or last.interlaced_frame):
                        raise BadImage(f"is corrupt: frame {wanted[-1]} cannot be decoded")
                    wanted.pop()
                    yield self._picture(last)
                shown, last = number, frame

    @contextmanager
    def _open(self) -> Iterator[Any]:
        """The first video stream. FFmpeg sees this file's bytes, and has no protocol with which to reach anything."""
        limits = {"codec_whitelist": ",".join(DECODERS), "max_pixels": str(self._config.max_image_pixels)}
        options = limits | {"format_whitelist": ",".join(CONTAINERS), "protocol_whitelist": "none"}
        self._file.seek(0)
        try:
            container = av.open(_Nameless(self._file), "r", options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError):
            raise BadImage(f"is corrupt, or is not one of {', '.join(CONTAINERS.values())}") from None
        with container:
            moving = [each for each in container.streams.video if not each.disposition & each.disposition.attached_pic]
            if not moving:
                raise BadImage("has no video stream")
            if (codec := moving[0].codec_context) is None or codec.name not in DECODERS:
                raise BadImage(f"has the codec {codec.name if codec else 'unknown'}, which is not supported")
            if codec.width and codec.height:
                check_size(codec.width, codec.height, self._config.max_image_pixels)
            codec.options, codec.thread_type, codec.thread_count = limits, "AUTO", _THREADS
            try:
                yield moving[0]
            except (av.FFmpegError, OSError) as error:
                raise BadImage(f"is corrupt: {error.strerror}") from None

    def _index(self, stream: Any) -> None:
        """Frames are numbered in the order of showing, and packets have places in the order of decoding."""
        stamps, keys, hidden, lengths = self._read_packets(stream)
        if not keys.any():
            raise BadImage("is corrupt: it has no key frame")
        # AVI has no times of showing, and those of joined files start again. Then frames are counted as they come out.
        in_order = not np.isnan(stamps).any() and (np.diff(stamps[keys]) > 0).all()
        self._timed = in_order and stream.container.format.name != "avi"
        first, rate, unit = int(keys.argmax()), float(stream.average_rate or 0), float(stream.time_base)
        if not self._timed:
            stamps, keys = np.arange(len(keys)) / (rate or 25) / unit, np.arange(len(keys)) == first
        places = np.flatnonzero(~hidden & (stamps >= stamps[first]) & (np.arange(len(keys)) >= first))
        if not len(places):
            raise BadImage("has no frames")
        self._stamps, order = np.unique(stamps[places], return_index=True)
        self._places, self._keys = places[order], np.flatnonzero(keys)
        self._key_stamps = stamps[self._keys]

        times, self.count = (self._stamps - self._stamps[0]) * unit, len(order)
        seconds = times[-1] + (lengths[self._places[-1]] * unit or times[-1] / max(self.count - 1, 1) or 0.04)
        self.fps = rate if abs(rate * seconds - self.count) <= 1 + self.count / 1000 and rate else self.count / seconds
        self._showing = np.arange(self.count)  # the frame that is on the screen at each tick of the mean rate
        if np.abs(times - self._showing / self.fps).max() > _STEADY:
            self._showing = np.searchsorted(times, self._showing / self.fps + 1e-6, "right") - 1

    def _read_packets(self, stream: Any) -> tuple[np.ndarray, ...]:
        """Of each packet: its time, whether it is a key frame, whether it is hidden, and its length."""
        container, rows = stream.container, list[tuple[Any, ...]]()
        declared, begins = (container.duration or 0) / av.time_base, (container.start_time or 0) / av.time_base
        self._check_length(0, declared)
        ends = begins
        for packet in container.demux():
            self._check_time()
            if not packet.size:
                continue
            if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                ends = max(ends, (stamp + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream_index == stream.index:
                if packet.is_corrupt and container.format.name != "mpegts":  # which also marks where files were joined
                    raise BadImage(f"is corrupt or cut off, after {len(rows)} frames")
                rows.append((packet.pts, packet.is_keyframe, packet.is_discard, packet.duration or 0))
                self._check_length(len(rows), 0)
        if ends - begins < 0.9 * declared - 1:
            raise BadImage(f"is cut off, after {ends - begins:.1f} of its {declared:.1f} seconds")
        stamps, keys, hidden, lengths = np.array(rows, float).reshape(-1, 4).T
        return stamps, keys > 0, hidden > 0, lengths.clip(0)

    def _packets_for(self, numbers: list[int]) -> np.ndarray:
        """Which packets these frames need: each one's own, back to a key frame that is not shown after it."""
        places = self._places[numbers]
        before = np.searchsorted(self._keys, places, "right")
        shown_before = np.searchsorted(self._key_stamps, self._stamps[numbers], "right")
        needed = np.zeros(places.max() + 1 if self._timed else self._places[-1] + 1, bool)
        for start, end in zip(self._keys[np.minimum(before, shown_before) - 1], places, strict=True):
            needed[start : end + 1 if self._timed else end + 17] = True  # frames are reordered by up to 16
        return needed

    def _decode(self, needed: np.ndarray) -> Generator[tuple[int, Any], None, None]:
        """Each frame of these packets, with its number."""
        with self._open() as stream:
            codec, counter = stream.codec_context, itertools.count()
            packets = (packet for packet in stream.container.demux(stream) if packet.size)
            for wanted, run in itertools.groupby(zip(needed, packets, strict=False), lambda pair: pair[0]):
                if not wanted:
                    continue
                begins = -np.inf
                for index, (_, packet) in enumerate(itertools.chain(run, [(True, None)])):
                    self._check_time()
                    begins = packet.pts if self._timed and packet is not None and not index else begins
                    for frame in codec.decode(packet):
                        if self._timed and (frame.pts is None or frame.pts < max(begins, self._stamps[0])):
                            continue  # it leans on frames before the key frame
                        number = int(np.searchsorted(self._stamps, frame.pts)) if self._timed else next(counter)
                        if frame.is_corrupt:
                            raise BadImage(f"is corrupt at frame {number}")
                        yield number, frame
                codec.flush_buffers()

    def _picture(self, frame: Any) -> Image.Image:
        try:
            picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        except (av.FFmpegError, OSError) as error:
            raise BadImage(f"has frames that cannot be made RGB: {error.strerror}") from None
        return picture if self._turn is None else picture.transpose(self._turn)


class _Nameless:
    """A file without its name, so that FFmpeg goes by the content alone, and knows of no folder to look in."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OSError, OverflowError):  # to where a damaged index points
            return -1
