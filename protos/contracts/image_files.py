"""Reading an image file. A router checks it with the same code with which an encoder worker reads it later."""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from moesaic.protos.errors import InvalidRequestError

# By format. WebP's decoder keeps four copies of the picture.
MAX_PIXELS = {"PNG": 25_000_000, "JPEG": 25_000_000, "GIF": 25_000_000, "WEBP": 8_500_000}
MAX_ASPECT_RATIO = 200

_SIGNATURES = {  # only to name what was sent
    "a damaged PNG file": rb"\x89PNG",
    "a damaged JPEG file": rb"\xff\xd8\xff",
    "a damaged GIF file": rb"GIF8",
    "a damaged WebP file": rb"RIFF....WEBP",
    "an AVIF file": rb"....ftypavi",
    "a HEIC file": rb"....ftyp(hei|mif)",
    "a TIFF file": rb"II\*\0|MM\0\*",
    "a BMP file": rb"BM",
    "a PDF file": rb"%PDF",
    "an SVG or HTML file": rb"(\xef\xbb\xbf)?\s*<",
    "base64 text or a URL, in place of the file's own bytes": rb"data:|https?:|iVBORw0K|/9j/|R0lGOD|UklGR",
    "empty": rb"\Z",
}
_TO_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def count_pixels(data: bytes, name: str) -> int:
    """Check the file's header, which takes no time whatever the image's size. Errors call the image `name`."""
    with _opened(data, name) as image:
        return image.width * image.height


def checked_size(data: bytes, name: str) -> tuple[int, int]:
    """Decode the whole file, and return its upright width and height."""
    with _opened(data, name) as image:
        width, height = image.size
        image.draft(None, (1, 1))  # all of a JPEG is still read, but into a 64th of the memory
        image.load()
        return (height, width) if _orientation(image) in _SIDEWAYS else (width, height)


def read_picture(data: bytes) -> Image.Image:
    """The image as a viewer shows it: its first frame, upright, in RGB, and on white where it is transparent."""
    with _opened(data, "the image") as image:
        if "transparency" in image.info and image.tile[0].args == "RGB;16B":  # Pillow keeps each pixel's high bytes
            image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
        image.load()
        turn = _TO_UPRIGHT.get(_orientation(image))
        picture = _as_rgb(image)
    return picture if turn is None else picture.transpose(turn)


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[ImageFile.ImageFile]:
    """The file's bytes decide its format. Whatever fails in the block is taken for a fault of the file."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data), formats=list(MAX_PIXELS)) as image:
            _check_size(image, name)
            yield image
    except InvalidRequestError:
        raise
    except UnidentifiedImageError:
        kinds = (kind for kind, start in _SIGNATURES.items() if re.match(start, data[:64], re.DOTALL))
        problem = f"is {next(kinds, 'not an image file')}: send a whole PNG, JPEG, WebP or GIF file"
    except Image.DecompressionBombError:
        problem = f"has far more pixels than the limit of {max(MAX_PIXELS.values()):,}"
    except MemoryError:
        problem = "takes too much memory to decode: scale it down"
    except Exception as error:  # Pillow raises many kinds
        problem = f"is damaged: {error!s:.200}"
    else:
        return
    raise InvalidRequestError(f"{name} {problem}", "messages")


def _check_size(image: Image.Image, name: str) -> None:
    width, height = image.size
    limit = MAX_PIXELS.get(image.format or "", MAX_PIXELS["JPEG"])  # Pillow calls some cameras' JPEG files MPO
    if width * height > limit:
        problem = f"the limit for {image.format} is {limit:,} in all"
    elif max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        problem = f"one side may be at most {MAX_ASPECT_RATIO} times the other"
    else:
        return
    raise InvalidRequestError(f"{name} has {width:,} x {height:,} pixels, and {problem}", "messages")


def _orientation(image: Image.Image) -> int:
    """Viewers ignore damaged EXIF data, and so does this."""
    with contextlib.suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to 8
        transparent = image.info.get("transparency")
        greys = [255 if value == transparent else value >> 8 for value in range(1 << 16)]
        return image.convert("I").point(greys, "L").convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
