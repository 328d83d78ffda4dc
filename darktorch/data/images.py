"""The one image decoder. Images are RGB (or grey) uint8 `[H, W, C]`, upright as a viewer shows them."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from darktorch.errors import MediaError
from darktorch.files import PathLike

Pixels = NDArray[np.uint8]

MAX_PIXELS = 170_000_000
IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .webp .tif .tiff .gif .ppm .pgm .avif".split())

# Pillow knows other formats too, and hands some of them to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_END_MARKERS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_EXIF_ORIENTATION = 0x0112
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Header(NamedTuple):
    size_hw: tuple[int, int]
    fingerprint: int  # equal for equal files


@contextmanager
def _opened(path: PathLike) -> Iterator[tuple[IO[bytes], Image.Image]]:
    try:
        with open(path, "rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file, image
    except Image.DecompressionBombError:
        raise MediaError(
            f"{path}: has more than {MAX_PIXELS:,} pixels, which is the limit; shrink or tile it"
        ) from None
    except UnidentifiedImageError:
        raise MediaError(f"{path}: is corrupt, or not an image; replace or remove it") from None
    except (OSError, SyntaxError, ValueError, EOFError) as cause:
        reason = getattr(cause, "strerror", None) or f"is corrupt ({cause})"
        raise MediaError(f"{path}: {reason}; replace or remove it") from None


def _orientation(image: Image.Image) -> int:
    # Asking a PNG with no EXIF block would decode all of it. Pillow turns TIFFs upright by itself.
    return image.getexif().get(_EXIF_ORIENTATION, 1) if "exif" in image.info else 1


def _upright_hw(image: Image.Image) -> tuple[int, int]:
    return image.size if _orientation(image) in (5, 6, 7, 8) else image.size[::-1]


def read_header(path: PathLike) -> Header:
    """An image's size. It is decoded unless its last bytes show that it is whole."""
    with _opened(path) as (file, image):
        size_hw = _upright_hw(image)
        length = file.seek(0, os.SEEK_END)
        file.seek(max(length - 512, 0))
        tail = file.read()
        if not tail.endswith(_END_MARKERS.get(image.format or "", ())):
            image.draft(None, (1, 1))
            image.load()
    return Header(size_hw, length << 32 | zlib.crc32(tail))


def read_image(path: PathLike, channels: int = 3, wanted_hw: tuple[int, int] | None = None) -> Pixels:
    """With `wanted_hw`, a JPEG is decoded at reduced size as long as that leaves twice the pixels on each side."""
    with _opened(path) as (_, image):
        if wanted_hw:
            height, width = wanted_hw if _upright_hw(image) == image.size[::-1] else wanted_hw[::-1]
            image.draft(None, (2 * width, 2 * height))
        return from_pillow(image, channels)


def from_pillow(image: Image.Image, channels: int = 3) -> Pixels:
    """Alpha is dropped, and 16-bit samples keep their upper 8 bits."""
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    mode = "L" if channels == 1 else "RGB"
    if image.mode == "P":
        image = image.convert("RGBA")
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
