"""Images as people have them."""

import base64
import io
import os
import struct
import threading
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mlxrt.errors import ImageError
from mlxrt.vision.decoding import decode, read_header
from mlxrt.vision.images import to_bytes
from tests.vision.seeing import encoded

RED, BLUE, WHITE = (220, 30, 30), (30, 30, 220), (255, 255, 255)


def flag():
    """Red on the left and blue on the right."""
    image = Image.new("RGB", (64, 32), RED)
    image.paste(BLUE, (32, 0, 64, 32))
    return image


def saved(image, kind, **options):
    if kind != "HEIC":
        return encoded(image, kind, **options)
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, **options)
    return file.getvalue()


def assert_sides(image, left, right):
    assert (image.mode, image.size) == ("RGB", (64, 32))
    np.testing.assert_allclose(image.getpixel((8, 16)), left, atol=12)
    np.testing.assert_allclose(image.getpixel((56, 16)), right, atol=12)


def claiming(width, height):
    """A small PNG whose header states this size."""
    png = encoded(flag())
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "HEIC"])
def test_each_format_is_read(kind):
    assert_sides(decode(saved(flag(), kind)), RED, BLUE)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "HEIC"])
def test_a_rotated_photo_is_set_upright_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    data = saved(flag().transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())
    assert_sides(decode(data), RED, BLUE)
    assert_sides(decode(to_bytes(read_header(data))), RED, BLUE)


def test_broken_exif_does_not_hide_the_picture():
    assert_sides(decode(encoded(flag(), "PNG", exif=b"Exif\0\0nonsense")), RED, BLUE)


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_is_its_first_frame(kind):
    data = encoded(flag(), kind, save_all=True, append_images=[Image.new("RGB", (64, 32))])
    assert_sides(decode(data), RED, BLUE)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "HEIC"])
def test_what_is_transparent_is_white(kind):
    image = flag().convert("RGBA")
    image.paste((0, 0, 0, 0), (32, 0, 64, 32))
    assert_sides(decode(saved(image, kind)), RED, WHITE)


def test_a_white_drawing_on_nothing_does_not_vanish():
    image = Image.new("LA", (64, 32), (255, 0))
    image.paste((255, 255), (0, 0, 32, 32))
    assert_sides(decode(encoded(image)), WHITE, (0, 0, 0))


def test_cmyk_and_greyscale():
    assert_sides(decode(encoded(flag().convert("CMYK"), "JPEG")), RED, BLUE)
    assert_sides(decode(encoded(flag().convert("L"), "JPEG")), (87,) * 3, (52,) * 3)


def test_sixteen_bits_are_scaled_and_not_clipped():
    levels = np.full((32, 64), 0x4000, np.uint16)
    levels[:, 32:] = 0xC000
    image = Image.fromarray(levels)
    for data in (encoded(image), to_bytes(image)):
        assert_sides(decode(data), (64,) * 3, (192,) * 3)
    assert_sides(decode(encoded(image, transparency=0xC000)), (64,) * 3, WHITE)


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "EPS", "PDF"])
def test_other_formats_are_refused(kind):
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP, GIF or HEIC"):
        decode(encoded(flag(), kind))


def test_size_is_refused_from_the_header():
    assert read_header(claiming(10_000, 10_000)).size == (10_000, 10_000)
    gif = encoded(flag(), "GIF")
    for data in (claiming(10_001, 10_000), gif[:6] + b"\xff" * 4 + gif[10:]):
        with pytest.raises(ImageError, match="over 100 megapixels"):
            read_header(data)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "HEIC"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused(kind):
    random = np.random.default_rng(0)
    data = saved(Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)), kind)
    for length in (0, 16, len(data) // 2):
        with pytest.raises(ImageError):
            decode(data[:length])
    refused = 0
    for _ in range(40):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(0, 200, 3)] = random.integers(0, 256, 3)
        try:
            assert decode(changed.tobytes()).mode == "RGB"
        except ImageError:
            refused += 1
    assert refused


def test_every_way_to_give_an_image(tmp_path):
    data = encoded(flag())
    (path := tmp_path / "flag.png").write_bytes(data)
    url = f"data:image/png;base64,{base64.encodebytes(data).decode()}"
    for image in (data, bytearray(data), path, str(path), url, url.rstrip("=\n")):
        assert to_bytes(image) == data
    assert_sides(decode(to_bytes(flag())), RED, BLUE)

    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    assert to_bytes(pipe) == data


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("gone.png", "No such file"),
        (".", "not a file"),
        ("a\0b", "cannot read"),
        ("x" * 5000, "cannot read"),
        ("https://images.example/cat.png", "fetches no image URLs"),
        ("data:image/png;base64,A", "not valid base64"),
        (7, "not int"),
    ],
    ids=lambda value: str(value)[:12].replace("\0", ""),
)
def test_what_is_no_image_is_refused(image, message):
    with pytest.raises(ImageError, match=message):
        to_bytes(image)
