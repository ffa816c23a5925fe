"""Drawn videos, whose frames show their own numbers through any codec."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def numbered(number, size=(64, 48)):
    """Twelve squares, which are white for the bits that are set, from the top left on."""
    bits = (number >> np.arange(12) & 1).reshape(3, 4)
    return Image.fromarray((255 * bits).astype(np.uint8)).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(frame):
    frame = frame if isinstance(frame, Image.Image) else Image.fromarray(frame)
    bits = np.asarray(frame.convert("L").resize((4, 3), Image.Resampling.BOX)).ravel() > 127
    return int(bits @ 2 ** np.arange(12))


class _Pipe:
    """A muxer cannot go back in it, so the header gets no length and no index, as when a browser records."""

    def __init__(self, file):
        self.write = file.write


def film(
    frames=30, kind="mp4", codec="libx264", rate=10, *, times=None, live=False, muxer=None, prepare=None, **options
):
    """A file of these pictures, or of so many numbered ones. `times` are in seconds; `options` are the codec's."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    file, unit = io.BytesIO(), Fraction(1, 1000) if times else 1 / Fraction(rate)
    with av.open(_Pipe(file) if live else file, "w", kind, options=muxer or {}) as container:
        stream = container.add_stream(codec, Fraction(rate), {name: str(value) for name, value in options.items()})
        stream.width, stream.height, stream.codec_context.time_base = *frames[0].size, unit
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        after = prepare(container, stream) if prepare else None
        for number, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(1000 * times[number]) if times else number, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        container.mux(after or [])
    return file.getvalue()


def video_uri(data):
    return "data:video/mp4;base64," + base64.b64encode(data).decode()


def video_part(source):
    return {"type": "video_url", "video_url": {"url": video_uri(source) if isinstance(source, bytes) else source}}


def whole_processor_inputs(processor, parts, template=None, **settings):
    """What a processor of transformers makes of texts, PIL images and the paths of videos. It needs torchvision."""
    kinds = ["text" if isinstance(x, str) else "image" if isinstance(x, Image.Image) else "video" for x in parts]
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    media = {"images": [part["image"] for part in content if "image" in part] or None}
    if "video" in kinds:  # it would decode with torchcodec, but has a reader for PyAV too
        from transformers.video_utils import load_video

        frames, about = load_video(str(parts[kinds.index("video")]), backend="pyav")
        media |= {"videos": [[frames]], "video_metadata": [[about]], "do_sample_frames": True}
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
    return dict(processor(text=text, add_special_tokens=False, return_tensors="pt", **media, **settings))
