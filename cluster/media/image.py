"""An image file becomes the picture that a viewer shows: upright, 8-bit sRGB, on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from shardline.cluster.media.colour import in_srgb, on_white, tone_mapped
from shardline.cluster.media.limits import MediaLimits
from shardline.models.errors import InputError

pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
PNG_DEPTH_OFFSET = 24


def decode_image(data: bytes, limits: MediaLimits) -> Image.Image:
    if not data:
        raise InputError("The image is empty.")
    try:
        with pixel_limit(limits.pixels), Image.open(io.BytesIO(data), formats=FORMATS) as file:
            file.load()
            # A HEIC's coded picture can differ in size from its header.
            if file.width * file.height > limits.pixels:
                raise Image.DecompressionBombError
            if file.format == "PNG":
                scale_colour_key(file, data[PNG_DEPTH_OFFSET])
            turn = turn_of(file)
            image = flattened(file)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"The image has more than the limit of {limits.pixels:,} pixels.") from None
    except UnidentifiedImageError:
        raise InputError("The image is not a readable JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file.") from None
    except MemoryError:
        raise InputError("The image needs more memory to decode than this server allows.") from None
    except Exception as error:  # Pillow's plugins report bad files with a dozen unrelated types.
        raise InputError("The image is truncated or damaged.") from error
    # Left in place, the orientation would be applied again by a processor.
    image.info = {}
    return image if turn is None else image.transpose(turn)


@contextmanager
def pixel_limit(pixels: int) -> Iterator[None]:
    """Pillow checks this global against headers, frames and tiles. Being a global, it rules out threads."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pixels
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def turn_of(file: Image.Image) -> Image.Transpose | None:
    """What is left to do after loading: the TIFF and HEIC plugins turn the pixels themselves and reset the tag."""
    try:
        return TURNS.get(file.getexif().get(Tag.Orientation, 1))
    except Exception:  # Broken metadata does not spoil the picture.
        return None


def scale_colour_key(png: Image.Image, depth: int) -> None:
    """Pillow brings these PNGs' pixels to 8 bits, but leaves the transparent colour at the file's depth."""
    if (key := png.info.get("transparency")) is None:
        return
    if png.mode == "L" and depth < 8:
        png.info["transparency"] = key * 255 // (2**depth - 1)
    elif png.mode == "RGB" and depth == 16:
        png.info["transparency"] = tuple(channel >> 8 for channel in key)


def flattened(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    transfer = image.info.get("nclx_profile", {}).get("transfer_characteristics")
    if image.mode.startswith(("I", "F")):
        image = eight_bit(image)
    elif image.mode == "La":
        image = image.convert("LA")
    grey = image.mode in ("1", "L", "LA")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image.convert("L" if grey else "CMYK" if image.mode == "CMYK" else "RGB")
    image = in_srgb(image, profile)
    return on_white(image if profile else tone_mapped(image, transfer), alpha)


def eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow would clip."""
    tags = getattr(image, "tag_v2", {})
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    key = image.info.get("transparency")
    opaque = None if key is None else values != key
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1
    else:
        # Floats and 32-bit integers have no fixed white, so take the customary one that the values come near.
        black, top = min(float(values.min()), 0), max(float(values.max()), 1)
        white = next((usual for usual in (255, 65535) if usual / 16 < top <= usual), top)
    if tags.get(Tag.PhotometricInterpretation) == 0:
        black, white = white, black
    scale = 255 / (white - black)
    values *= scale
    values += 0.5 - black * scale
    grey = Image.fromarray(values.astype(np.uint8))
    if opaque is not None:
        grey.putalpha(Image.fromarray(opaque))
    return grey
