"""From a file's bytes to upright RGB pixels."""

import io
import struct
from contextlib import suppress

import numpy as np
from PIL import GifImagePlugin, Image, ImageCms, ImageOps, JpegImagePlugin, PngImagePlugin
from PIL.WebPImagePlugin import WebPImageFile
from pillow_heif import HeifImageFile

from mlxrt.checkpoints.files import one_line
from mlxrt.errors import ImageError

MAX_PIXELS = 100_000_000

# Named one by one: `Image.open` would offer a stranger's bytes to every decoder installed.
_READERS = (
    (0, (b"\x89PNG",), PngImagePlugin.PngImageFile),
    (0, (b"\xff\xd8\xff",), JpegImagePlugin.JpegImageFile),
    (0, (b"GIF8",), GifImagePlugin.GifImageFile),
    (8, (b"WEBP",), WebPImageFile),
    (4, (b"ftyphe", b"ftypmif1", b"ftypmsf1"), HeifImageFile),
)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(
            f"an image of {width} x {height} is over {MAX_PIXELS // 10**6} megapixels: shrink it"
        )


def read_header(data: bytes) -> Image.Image:
    """Check an image's format and size, and decode no pixels."""
    reader = next((kind for at, marks, kind in _READERS if data.startswith(marks, at)), None)
    if reader is None:
        raise ImageError("this is not a PNG, JPEG, WebP, GIF or HEIC image: convert it to one")
    try:
        image: Image.Image = reader(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise ImageError(
            f"the image is over {MAX_PIXELS // 10**6} megapixels: shrink it"
        ) from error
    except Exception as error:  # Decoders raise whatever a bad byte leads them to.
        raise ImageError(f"the image is damaged ({one_line(error)})") from error
    check_size(*image.size)
    return image


def decode(data: bytes) -> Image.Image:
    """The picture as a viewer shows it; of an animation, the first frame."""
    image = read_header(data)
    try:
        return flatten(image)
    except Exception as error:
        raise ImageError(f"the image is damaged ({one_line(error)})") from error


def flatten(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # Bad EXIF hides no pixels.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        return _on_background(image.convert("RGBA"))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            screen = ImageCms.createProfile("sRGB")
            shown = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
            image = shown or image
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    levels = np.asarray(image).clip(0, 0xFFFF)
    grey = Image.fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _on_background(image: Image.Image) -> Image.Image:
    """White, unless all that is drawn is so pale that it would vanish."""
    alpha = image.getchannel("A")
    for colour in ("white", "black"):
        page = Image.new("RGB", image.size, colour)
        page.paste(image, mask=alpha)
        if np.min(page.getextrema()) < 224 or not alpha.getbbox():
            break
    return page
