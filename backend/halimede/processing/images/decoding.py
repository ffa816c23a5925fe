"""Makes an upright RGB picture of an image file, as a viewer would show it."""

import io

import numpy as np
from PIL import ExifTags, Image

from halimede.processing.images.sources import BadImage

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow's others include some that run programs
MAX_ASPECT_RATIO = 200  # a resize of a longer strip can take gigabytes

_TURNS = {  # by EXIF orientation. Pillow's own function also rewrites the block, and fails on any damage there
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(source: bytes | Image.Image, max_pixels: int) -> Image.Image:
    """The size is checked from the header, before any pixel is unpacked."""
    try:
        image = source if isinstance(source, Image.Image) else _open(source)
        check_size(*image.size, max_pixels)
        return _rgb(_upright(_loaded(image, source)))
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"has more pixels than max_image_pixels, {max_pixels}") from None
    except Image.UnidentifiedImageError:
        raise BadImage(f"is corrupt, or is not one of {', '.join(FORMATS)}") from None
    except Exception as error:  # decoders raise many unrelated types
        raise BadImage(f"is corrupt: {error!s:.100}") from None


def check_size(width: int, height: int, max_pixels: int) -> None:
    short, long = sorted((width, height))
    if short * long > max_pixels:
        raise BadImage(f"has {width} x {height} pixels, more than max_image_pixels, {max_pixels}")
    if not short or long > MAX_ASPECT_RATIO * short:
        raise BadImage(f"has {width} x {height} pixels, a ratio beyond {MAX_ASPECT_RATIO} to 1")


def _open(data: bytes) -> Image.Image:
    Image.init()
    image = Image.open(io.BytesIO(data), formats=[name for name in FORMATS if name in Image.OPEN])
    if image.format != "MPO" and getattr(image, "is_animated", False):  # phones put previews and depth maps in an MPO
        raise BadImage("has several frames or pages, and only still images are supported")
    return image


def _loaded(image: Image.Image, source: bytes | Image.Image) -> Image.Image:
    """A JPEG that lacks only its end marker is whole. One that lacks pixels would show whatever was put after it."""
    try:
        image.load()
        return image
    except OSError:
        if image.format not in ("JPEG", "MPO") or not isinstance(source, bytes):
            raise
        ended, padded = (_open(source.removesuffix(b"\xff") + more + b"\xff\xd9") for more in (b"", b"\x55" * 64))
        if ended.tobytes() != padded.tobytes():
            raise
        return ended


def _upright(image: Image.Image) -> Image.Image:
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a browser ignores damaged EXIF, in which Pillow meets many unrelated errors
        return image
    return image if turn is None else image.transpose(turn)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F"):
        raise BadImage("has 32-bit samples, whose range is unknown; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255, which is almost black
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
