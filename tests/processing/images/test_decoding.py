import random

import numpy as np
import pytest
from PIL import Image

from halimede.processing.images.decoding import decode
from halimede.processing.images.sources import BadImage
from tests.pictures import drawing, file_of, noise

RED_DOT = drawing("ellipse", "red", (48, 32))
MANY = 64_000_000


def near(image, wanted, tolerance=0.0):
    difference = np.abs(np.asarray(image, float) - np.asarray(wanted.convert("RGB"), float))
    return image.mode == "RGB" and difference.mean() <= tolerance


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (5, "TRANSPOSE"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_exif_turns_a_picture_upright(kind, orientation, stored):
    upright = Image.new("RGB", (48, 32), "white")
    upright.paste("black", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert near(decode(file_of(upright.transpose(Image.Transpose[stored]), kind, exif=exif), MANY), upright, 2)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("L", "JPEG"), ("1", "BMP"), ("P", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_other_modes_become_rgb(mode, kind):
    stored = RED_DOT.convert(mode)
    assert near(decode(file_of(stored, kind), MANY), stored if mode in "L1" else RED_DOT, 4 if kind == "JPEG" else 0)


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = noise(20, 10).convert("L")
    assert near(decode(file_of(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), MANY), grey)


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")])
def test_what_is_transparent_is_white(mode, kind):
    clear = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    clear.paste((0, 0, 0, 255), (0, 0, 4, 4))
    wanted = Image.new("RGB", (8, 8), "white")
    wanted.paste("black", (0, 0, 4, 4))
    assert near(decode(file_of(clear.convert(mode), kind), MANY), wanted)


def test_a_phones_photo_with_a_second_picture_inside_is_still():
    assert near(decode(file_of(RED_DOT, "MPO", save_all=True, append_images=[noise(8, 8)]), MANY), RED_DOT, 12)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "corrupt"),
        (b"<html>not found</html>", "is not one of JPEG"),
        (file_of(RED_DOT, "EPS"), "is not one of JPEG"),
        (file_of(noise(64, 64))[:5000], "corrupt"),
        (file_of(noise(64, 64), "JPEG")[:1500], "corrupt"),
        (file_of(RED_DOT, "GIF", save_all=True, append_images=[noise(48, 32)]), "several frames"),
        (file_of(Image.new("F", (4, 4)), "TIFF"), "32-bit"),
        (file_of(Image.new("L", (1, 201))), "ratio beyond 200"),
        (file_of(noise(101, 100))[:200], "101 x 100 pixels, more than max_image_pixels, 10000"),  # from the header
        (file_of(Image.new("1", (14000, 14000))), "max_image_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(data, cause):
    with pytest.raises(BadImage, match=cause):
        decode(data, 10_000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_damaged_file_is_read_or_refused(kind):
    rng, whole, refused = random.Random(0), file_of(noise(16, 16), kind), 0
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(60)] = rng.randrange(256)
        try:
            assert decode(bytes(data), 10_000).mode == "RGB"
        except BadImage:
            refused += 1
    assert refused


@pytest.mark.parametrize("exif", [b"Exif\0\0ZZZZ\0\0\0\x08", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_exif_is_ignored(exif):
    assert near(decode(file_of(RED_DOT, "JPEG", exif=exif), MANY), decode(file_of(RED_DOT, "JPEG"), MANY))


@pytest.mark.parametrize(
    ("kind", "options", "end"), [("JPEG", {}, 2), ("JPEG", {"progressive": True}, 2), ("PNG", {}, 12)]
)
def test_a_file_that_lacks_only_its_end_marker_opens(kind, options, end):
    whole = file_of(noise(64, 48), kind, **options)
    assert near(decode(whole[:-end], MANY), decode(whole, MANY))
    with pytest.raises(BadImage, match="corrupt"):
        decode(whole[:-200], MANY)
