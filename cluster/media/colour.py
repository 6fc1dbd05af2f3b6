"""Pictures and frames come to opaque sRGB, which is what the models were trained on."""

import io
import itertools
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

PQ, HLG = 16, 18
"""The two HDR transfer functions of ITU-R BT.2100, as files number them."""
PAPER_WHITE_NITS = 203
HIGHLIGHTS_FROM = 0.6
BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
BT2020_TO_SRGB = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))


def on_white(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := transform_from(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def transform_from(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the profile is unusable, which viewers forgive, or is one of the many spellings of sRGB."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = list(itertools.product(range(0, 256, 51), repeat=Image.getmodebands(mode)))
    swatch = Image.frombytes(mode, (len(colours), 1), np.array(colours, np.uint8).tobytes())
    change = np.array(transform.apply(swatch), int) - np.array(swatch.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None


def tone_mapped(image: Image.Image, transfer: int | None) -> Image.Image:
    """Phones film in HDR, which looks grey and faded when read as sRGB."""
    return image.filter(tone_table(transfer)) if transfer in (PQ, HLG) else image


@cache
def tone_table(transfer: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, 52)
    # Pillow wants red to change fastest.
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], -1)
    light = (nits(signal, transfer) / PAPER_WHITE_NITS @ np.transpose(BT2020_TO_SRGB)).clip(0)
    # Highlights are eased towards white, where clipping would flatten them.
    room = 1 - HIGHLIGHTS_FROM
    light = light.clip(max=HIGHLIGHTS_FROM) + room * np.tanh((light - HIGHLIGHTS_FROM).clip(0) / room)
    srgb = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(len(steps), srgb.astype(np.float32))


def nits(signal: NDArray[np.floating], transfer: int) -> NDArray[np.floating]:
    """The light that BT.2100 gives a signal, with HLG on its nominal display of 1,000 nits."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = 1000 * scene * (scene @ BT2020_LUMINANCE)[..., None] ** 0.2
    return np.asarray(light)
