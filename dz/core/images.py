"""Encoded images: checking, shrinking and decoding them, through Pillow."""

import contextlib
import importlib
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dz.core.schema import Array
from dz.errors import DzError, printable

SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
CHANNELS = {"RGB": 3, "RGBA": 4, "L": 1}
MAX_PIXELS = 80_000_000

# Pillow knows others, of which some run a program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_JPEG_QUALITY = 90
# A JPEG decodes faster to a half, a quarter or an eighth. It must stay this much larger than wanted, or that shows.
_DRAFT_MARGIN = 2


class BadImageError(Exception):
    """Bytes are no image that dz reads. The message completes the sentence "The file …"."""


def pillow(module: str = "Image") -> Any:
    try:
        return importlib.import_module(f"PIL.{module}")
    except ImportError:
        raise DzError("Images need Pillow, which is dz's extra `images`. Run: pip install pillow") from None


def checked(data: bytes, max_side: int | None = None) -> bytes:
    """The bytes of a whole image. One with a side longer than `max_side` is scaled down, and encoded again."""
    with _opened(data) as image:
        if max_side is None or max(image.size) <= max_side:
            _upright(image, 0)
            return data
        is_jpeg, scale = image.format in ("JPEG", "MPO"), max_side / max(image.size)
        image = _upright(image, scale)
        image = _converted(image, "RGBA" if image.has_transparency_data else "L" if image.mode == "L" else "RGB")
        image.thumbnail((max_side, max_side), reducing_gap=None)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG" if is_jpeg else "PNG", quality=_JPEG_QUALITY)
        return encoded.getvalue()


def decode(data: bytes, height: int, width: int, mode: str, crop: bool) -> Array:
    """uint8 of `(height, width, channels)`: scaled until it covers that and cut at the centre, or else stretched."""
    with _opened(data) as image:
        image = _converted(_upright(image, max(height, width) / min(image.size)), mode)
        bilinear = pillow().Resampling.BILINEAR
        size = width, height
        image = pillow("ImageOps").fit(image, size, bilinear) if crop else image.resize(size, bilinear)
        return np.asarray(image).reshape(height, width, -1)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    """An image whose header is read. Whatever Pillow raises while it is open becomes a `BadImageError`."""
    module = pillow()
    too_large = BadImageError(f"has more than {MAX_PIXELS:,} pixels, which is the limit")
    try:
        with module.open(io.BytesIO(data), formats=_FORMATS) as image:
            if math.prod(image.size) > MAX_PIXELS:
                raise too_large
            yield image
    except module.UnidentifiedImageError:
        raise BadImageError(f"is not an image in {', '.join(_FORMATS)}" if data else "is empty") from None
    except (module.DecompressionBombError, module.DecompressionBombWarning):
        raise too_large from None
    except (BadImageError, MemoryError):
        raise
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise BadImageError(f"is a truncated or damaged image ({printable(error)})") from None


def _upright(image: Any, scale: float) -> Any:
    """Decoded to 8 bits, and turned as EXIF says. It will be scaled by `scale`, so fewer pixels may be decoded."""
    image.draft(None, [max(1, math.ceil(side * scale * _DRAFT_MARGIN)) for side in image.size])
    image.load()
    pillow("ImageOps").exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        return pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise BadImageError("holds 32-bit numbers with no known range (read it by read_files with read=)")
    return image


def _converted(image: Any, mode: str) -> Any:
    """What is transparent becomes white, as a viewer shows it: the colour that it hides is arbitrary."""
    if image.has_transparency_data and mode != "RGBA":
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
