"""The ways in which an image can be given, as the bytes of a file. Works without the extra."""

import base64
import binascii
import io
import os
import stat
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from mlxrt.errors import ImageError, format_bytes

MAX_IMAGES = 64
# The largest image that is allowed, as an uncompressed 16-bit RGBA PNG, is smaller than this.
_MAX_FILE_BYTES = 1 << 30


def to_bytes(image: object) -> bytes:
    """The encoded image that a path, a `data:` URL, bytes or a PIL image stands for."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, str) and image[:5].lower() == "data:":
        return _from_data_url(image)
    if isinstance(image, str) and image.lower().startswith(("http://", "https://")):
        raise ImageError("mlxrt fetches no image URLs: download the image, and give the file")
    if isinstance(image, str | os.PathLike):
        return _from_file(os.fsdecode(image))
    pil = sys.modules.get("PIL.Image")
    if pil and isinstance(image, pil.Image):
        return _from_pil(image)
    raise ImageError(f"an image is a path, bytes or a PIL image, not {type(image).__name__}")


def _from_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload.encode(errors="replace"))
    if not header.lower().endswith(";base64"):
        return data
    try:
        return base64.b64decode(b"".join(data.split()).rstrip(b"=") + b"==")
    except binascii.Error as error:
        raise ImageError("the image's data: URL is not valid base64") from error


def _from_file(name: str) -> bytes:
    try:
        path = Path(name).expanduser()
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_FILE_BYTES:
            return path.read_bytes()
        if stat.S_ISFIFO(status.st_mode):
            with path.open("rb") as pipe:
                return pipe.read(_MAX_FILE_BYTES)
        reason = f"it is not a file of up to {format_bytes(_MAX_FILE_BYTES)}"
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise ImageError(f"cannot read the image {name[:200]!r}: {reason}")


def _from_pil(image: Any) -> bytes:
    from mlxrt.vision.decoding import check_size, flatten

    check_size(*image.size)
    file = io.BytesIO()
    try:
        flatten(image).save(file, "PNG", compress_level=1, exif=b"")
    except Exception as error:  # An opened file is decoded only now, by any of Pillow's plugins.
        raise ImageError(f"the image is damaged ({error})") from error
    return file.getvalue()
