"""Video files as people save them, and damaged ones. Every file and address here is the test's own."""

import io
import math
import os
import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from halimede.config.engine import EngineConfig
from halimede.processing.images.sources import BadImage
from halimede.processing.images.video_file import VideoFile
from tests.pictures import file_of, noise
from tests.processing.images.test_sources import site
from tests.videos import film, number_of, numbered

WANTED = [0, 1, 7, 7, 11, 12, 13, 35, 58, 59]
OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}


def opened(data, seconds=60, **settings):
    return VideoFile(io.BytesIO(data), EngineConfig(model="unused", **settings), time.monotonic() + seconds)


def read(data, numbers=None, **settings):
    clip = opened(data, **settings)
    return [number_of(frame) for frame in clip.frames(range(clip.count) if numbers is None else numbers)]


def with_sound(seconds):
    def prepare(container, _):
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * seconds), np.float32), "fltp", "mono")
        frame.sample_rate, frame.pts = 8000, 0
        return stream.encode(frame) + stream.encode(None)

    return prepare


def remuxed(data, kind, change):
    """With the packets that `change` makes of its packets."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", kind) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in change([packet for packet in source.demux() if packet.size]):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


SAVED = {
    "mp4": {"g": 12},
    "open groups": OPEN_GOP,
    "fragments": {"live": True, "muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": 12},
    "longer sound": {"prepare": with_sound(9)},
    "hevc": {"kind": "mov", "codec": "libx265", "x265-params": "keyint=12:log-level=none:pools=none"},
    "prores": {"kind": "mov", "codec": "prores"},
    "webm": {"kind": "webm", "codec": "libvpx-vp9", "g": 12, "deadline": "realtime"},
    "a browser's webm": {"kind": "webm", "codec": "libvpx", "live": True, "g": 12},
    "mkv": {"kind": "matroska", "prepare": with_sound(9), **OPEN_GOP},
    "avi": {"kind": "avi", "codec": "mpeg4", "bf": 2},
    "h264 in avi": {"kind": "avi", **OPEN_GOP},
    "a camera's avi": {"kind": "avi", "codec": "mjpeg"},
    "ts": {"kind": "mpegts", "g": 12},
    "mpg": {"kind": "mpeg", "codec": "mpeg2video", "rate": 25, "bf": 2},
    "flv": {"kind": "flv", "g": 12},
    "wmv": {"kind": "asf", "codec": "wmv2"},
    "gif": {"kind": "gif", "codec": "gif"},
    "ntsc": {"rate": Fraction(30000, 1001)},
}


@pytest.mark.parametrize("name", SAVED)
def test_any_frames_of_any_kind_of_file(name):
    data = film(60, **SAVED[name])
    clip = opened(data)
    assert (clip.count, clip.size, clip.fps) == (60, (64, 48), float(SAVED[name].get("rate", 10)))
    assert read(data, WANTED) == WANTED and read(data, [23]) == [23] and read(data) == list(range(60))


def test_one_frame_is_a_video():
    assert read(film([numbered(5)])) == [5]


def test_only_the_packets_that_sampled_frames_need_are_decoded():
    data, frame = film(120, g=10, bf=0, sc_threshold=0), 64 * 48
    assert read(data, [2, 63, 119], max_decoded_pixels=17 * frame) == [2, 63, 119]
    with pytest.raises(BadImage, match="needs 17 frames of 64 x 48 pixels to be decoded, more than max_decoded_pixels"):
        read(data, [2, 63, 119], max_decoded_pixels=17 * frame - 1)

    def spoil(packets):
        for packet in packets[3:60] + packets[64:110]:
            packet.update(b"\xff" * packet.size)
        return packets

    spoiled = remuxed(data, "mp4", spoil)
    assert read(spoiled, [2, 63, 119]) == [2, 63, 119]
    with pytest.raises(BadImage, match="is corrupt"):
        read(spoiled, [2, 64])


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_a_variable_rate_is_sampled_by_the_clock(kind):
    """As a screen recorder writes it: 30 quick frames, then 10 that stay a second each."""
    times = [number / 30 for number in range(30)] + list(range(1, 11))
    clip = opened(film(40, kind, times=times, bf=0))
    assert 10 <= clip.seconds <= 11.01
    shown = [number_of(frame) for frame in clip.frames(range(40))]
    assert shown == [sum(begins <= number / clip.fps for begins in times) - 1 for number in range(40)]


def test_a_clip_trimmed_without_encoding_hides_what_was_cut():
    def trim(packets):
        for packet in packets:
            packet.pts, packet.dts = (stamp - 5 * packet.duration for stamp in (packet.pts, packet.dts))
        return packets

    assert read(remuxed(film(30), "mp4", trim)) == list(range(5, 30))


def test_a_capture_that_begins_between_key_frames():
    data = film(36, "mpegts", **OPEN_GOP)
    assert read(remuxed(data, "mpegts", lambda packets: packets[3:])) == list(range(12, 36))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_phones_video_is_turned_upright(degrees, mirrored):
    """FFmpeg's matrix turns a frame anticlockwise, and then mirrors it."""
    upright = numbered(0b110001, (48, 80))
    stored = (upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else upright).rotate(-degrees, expand=True)
    clip = opened(film([stored] * 2, prepare=lambda _, stream: stream.set_display_rotation(degrees, hflip=mirrored)))
    assert [(frame.size, number_of(frame)) for frame in clip.frames([0, 1])] == [((48, 80), 0b110001)] * 2
    assert clip.size == (48, 80)


def test_wide_pixels_give_a_wider_picture():
    def widen(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    assert opened(film(2, prepare=widen)).size == (96, 48)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_video_seconds": 2.9}, "is longer than max_video_seconds, 2.9"),
        ({"max_video_frames": 29}, "has more frames than max_video_frames, 29"),
        ({"max_image_pixels": 64 * 48 - 1}, "has 64 x 48 pixels, more than max_image_pixels"),
        ({"seconds": -1}, "was not decoded within video_timeout"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("name", ["mp4", "a browser's webm"])
def test_limits_hold_with_or_without_a_header(name, settings, cause):
    data = film(30, **SAVED[name])
    assert opened(data, max_video_seconds=3, max_video_frames=30, max_image_pixels=64 * 48).count == 30
    with pytest.raises(BadImage, match=cause):
        opened(data, **settings)


def test_joined_files_play_in_turn_and_each_has_the_limit_on_pixels():
    data = film(5, "mpegts") + film([numbered(1, (640, 480))] * 5, "mpegts")
    assert read(data) == [0, 1, 2, 3, 4] + [1] * 5
    with pytest.raises(BadImage):
        read(data, max_image_pixels=100_000)


@pytest.mark.parametrize("name", ["mp4", "webm", "mkv", "avi", "flv"])
def test_half_a_download_is_refused(name):
    data = film([noise(64, 48, seed) for seed in range(60)], **SAVED[name])
    with pytest.raises(BadImage, match=r"corrupt|cut off"):
        read(data[: len(data) // 2])


def test_what_is_no_video_is_named():
    sound = io.BytesIO()
    with av.open(sound, "w", "mp4") as container:
        container.mux(with_sound(1)(container, None))
    for data, cause in [
        (b"", "is not one of MP4, MOV, WebM"),
        (file_of(numbered(1)), "is not one of MP4"),
        (sound.getvalue(), "has no video stream"),
        (film(2, "avi", "ffvhuff"), "has the codec ffvhuff, which is not supported"),
    ]:
        with pytest.raises(BadImage, match=cause):
            opened(data)


@pytest.mark.parametrize("name", ["mp4", "webm", "avi", "ts", "gif"])
def test_random_damage_gives_frames_or_a_refusal(name):
    whole, rng, refused = film(12, **SAVED[name]), random.Random(0), 0
    for _ in range(25 * int(os.environ.get("FUZZ", 1))):
        data = bytearray(whole)
        for _ in range(rng.choice([1, 4, 40])):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            clip = opened(data, max_image_pixels=1 << 20)
            assert 0 < clip.fps < math.inf and len(list(clip.frames([0, clip.count - 1]))) == 2
        except BadImage:
            refused += 1
    assert refused


def referring_to(path):
    """A QuickTime movie whose frames are in another file."""

    def rebuilt(data):
        result = b""
        while data:
            size, name = struct.unpack(">I4s", data[:8])
            body, data = data[8:size], data[size:]
            if name in (b"moov", b"trak", b"mdia", b"minf", b"dinf"):
                body = rebuilt(body)
            elif name == b"dref":
                alias = bytes(10) + bytes(28) + bytes(12) + bytes(64) + bytes(16) + struct.pack(">hh", 1, 1) + bytes(16)
                where = os.fsencode(path) + bytes(len(os.fsencode(path)) % 2)
                alias += struct.pack(">hH", 2, len(where)) + where + struct.pack(">hH", -1, 0)
                body = struct.pack(">III4sI", 0, 1, 12 + len(alias), b"alis", 0) + alias
            elif name == b"mdat":
                body = bytes(len(body))
            result += struct.pack(">I4s", 8 + len(body), name) + body
        return result

    return rebuilt(film(5, "mov"))


def test_a_video_reaches_no_other_file_or_address(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mov").write_bytes(film(5, "mov"))
    with site() as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        files = {
            "script.txt": b"ffconcat version 1.0\nfile other.mov\n",
            "local.m3u8": playlist.format("other.mov").encode(),
            "remote.m3u8": playlist.format(f"http://{server.name}/other.ts").encode(),
            "reference.mov": referring_to(tmp_path / "other.mov"),
        }
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
            with (tmp_path / name).open("rb") as file, pytest.raises(BadImage):
                VideoFile(file, EngineConfig(model="unused"), time.monotonic() + 60)
        assert server.seen == []

        # FFmpeg does follow each of them when it is let.
        for name in ("script.txt", "local.m3u8", "reference.mov"):
            with av.open(str(tmp_path / name), options={"enable_drefs": "1"}) as container:
                assert len(list(container.decode(video=0))) == 5
        with pytest.raises(av.FFmpegError):
            av.open("remote.m3u8", options={"protocol_whitelist": "file,http,tcp"})
        assert server.seen


def test_threads_decode_side_by_side():
    data = film(60, g=12)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda first: read(data, [first, 59]), range(8))) == [[first, 59] for first in range(8)]
