import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from PIL.ExifTags import Base as Tag

from shardline.cluster.media.colour import HLG, PQ, tone_mapped
from shardline.cluster.media.image import decode_image
from shardline.cluster.media.limits import MediaLimits
from shardline.models.errors import InputError
from tests.support.media_files import IMAGE_FORMATS, image_file, picture

LIMITS = MediaLimits()
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
# How a camera stores the upright picture, from the EXIF standard's table of where row 0 and column 0 lie.
STORED = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels[:, ::-1].swapaxes(0, 1),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: pixels[::-1].swapaxes(0, 1),
}


def assert_decodes_to(data, twin, within=0):
    image = decode_image(data, LIMITS)
    assert (image.mode, image.size) == ("RGB", twin.size)
    assert np.abs(np.array(image, int) - np.array(twin.convert("RGB"))).mean() <= within
    return image


def loss(format):
    return 4 if format in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF") else 0


def oriented(orientation, format, **options):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return image_file(Image.fromarray(STORED[orientation](np.array(picture()))), format, exif=exif.tobytes(), **options)


def raw_png(width, height, depth, colour_type, rows=b"", **chunks):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    named = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name.encode() + body + struct.pack(">I", zlib.crc32(name.encode() + body))
        for name, body in named.items()
    )


@pytest.mark.parametrize("format", IMAGE_FORMATS)
@pytest.mark.parametrize("size", [(64, 48), (1, 1), (499, 1), (22, 3), (1, 2000)])
def test_every_format_is_read_at_any_size(format, size):
    image = picture() if size == (64, 48) else Image.new("RGB", size, (200, 60, 60))
    assert_decodes_to(image_file(image, format), image, loss(format))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_orientation_is_applied_once(format, orientation):
    image = assert_decodes_to(oriented(orientation, format), picture(), loss(format))
    assert ImageOps.exif_transpose(image) == image


def test_a_compressed_tiff_is_turned_once():
    assert_decodes_to(oriented(6, "TIFF", compression="tiff_lzw"), picture())


def test_a_phones_mpo_is_its_main_picture():
    data = oriented(6, "MPO", save_all=True, append_images=[Image.new("RGB", (16, 16))])
    assert b"MPF\0" in data
    assert_decodes_to(data, picture(), loss("MPO"))


@pytest.mark.parametrize("junk", [{"exif": b"Exif\0\0junk"}, {"icc_profile": b"junk"}])
def test_broken_metadata_is_ignored(junk):
    assert_decodes_to(image_file(**junk), picture())


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF"])
def test_an_animation_is_its_first_frame(format):
    data = image_file(picture(), format, save_all=True, append_images=[ImageOps.invert(picture())])
    assert_decodes_to(data, picture(), loss(format))


@pytest.mark.parametrize(
    ("format", "mode"),
    [*((format, "RGBA") for format in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF")), ("PNG", "LA"), ("TIFF", "LA")],
)
def test_black_ink_on_clear_is_laid_on_white(format, mode):
    ink = Image.new(mode, (16, 16))
    ink.putalpha(Image.fromarray(RAMP))
    assert_decodes_to(image_file(ink, format), Image.fromarray(255 - RAMP), loss(format))


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "chunks", "greys"),
    [
        (1, 0, b"\x40", {"tRNS": b"\0\0"}, [255, 255]),
        (2, 0, b"\x60", {"tRNS": b"\0\1"}, [255, 170]),
        (4, 0, b"\x12", {"tRNS": b"\0\1"}, [255, 34]),
        (8, 0, b"\x10\x20", {"tRNS": b"\0\x10"}, [255, 32]),
        (16, 0, b"\x10\x00\x10\x10", {"tRNS": b"\x10\x00"}, [255, 16]),
        (8, 2, b"\1\2\3\4\4\4", {"tRNS": b"\0\1\0\2\0\3"}, [255, 4]),
        (16, 2, b"\x10\x20" * 3 + b"\x20\x20" * 3, {"tRNS": b"\x10\x20" * 3}, [255, 32]),
        (8, 3, b"\0\1", {"PLTE": bytes(6), "tRNS": b"\x00\x80"}, [255, 127]),
        (16, 4, b"\0\0\0\0\x20\x20\xff\xff", {}, [255, 32]),
        (16, 6, bytes(8) + b"\x20\x20" * 3 + b"\xff\xff", {}, [255, 32]),
    ],
)
def test_every_kind_of_png_transparency(depth, colour_type, row, chunks, greys):
    assert_decodes_to(raw_png(2, 1, depth, colour_type, b"\0" + row, **chunks), Image.fromarray(np.uint8([greys])))


def test_a_gifs_clear_colour_is_white():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([0, 0, 0, 9, 9, 9])
    assert_decodes_to(image_file(image, "GIF", transparency=0), Image.fromarray(np.uint8([[255, 9]])))


@pytest.mark.parametrize(
    ("format", "mode"), [("PNG", "1"), ("PNG", "L"), ("PNG", "P"), ("BMP", "1"), ("JPEG", "L"), ("TIFF", "P")]
)
def test_grey_and_palette(format, mode):
    image = picture().convert(mode)
    assert_decodes_to(image_file(image, format), image, loss(format))


@pytest.mark.parametrize(("format", "mode"), [("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB")])
def test_other_colour_models(format, mode):
    assert_decodes_to(image_file(picture().convert(mode), format), picture(), within=2)


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [
        ("PNG", "<u2", 65535),
        ("TIFF", "<u2", 65535),
        ("TIFF", ">u2", 65535),
        ("HEIF", "<u2", 65535),
        ("TIFF", "i4", 255),
        ("TIFF", "i4", 65535),
        ("TIFF", "f4", 1),
        ("TIFF", "f4", 255),
    ],
)
def test_deep_grey_is_scaled_and_not_stretched(format, dtype, white):
    dim = RAMP // 2 + 20
    deep = Image.fromarray((dim * (white / 255)).astype(dtype))
    assert_decodes_to(image_file(deep, format), Image.fromarray(dim), loss(format))


def test_floats_outside_any_usual_range_are_stretched():
    values = np.float32([[-1000, np.nan, 500, 1550]])
    assert_decodes_to(image_file(Image.fromarray(values), "TIFF"), Image.fromarray(np.uint8([[0, 100, 150, 255]])))


def srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied(format):
    # A profile whose red and blue primaries have changed places.
    profile = srgb_profile().replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    swapped = Image.fromarray(np.array(picture())[..., ::-1])
    assert_decodes_to(image_file(swapped, format, icc_profile=profile), picture(), loss(format) + 0.5)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_an_srgb_profile_changes_nothing(mode):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)).convert(mode)
    assert_decodes_to(image_file(noise, icc_profile=srgb_profile()), noise)


def test_an_hdr_heic_is_tone_mapped():
    # Paper white is 58% of a PQ signal, and comes out just short of full white, to leave room for highlights.
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9, "full_range_flag": 1}
    data = image_file(Image.new("RGB", (64, 64), (148,) * 3), "HEIF", **tags)
    assert_decodes_to(data, Image.new("L", (64, 64), 244), within=2)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_tone_mapping_keeps_greys_in_order(transfer):
    greys = np.array(tone_mapped(Image.fromarray(RAMP).convert("RGB"), transfer), int).reshape(256, 3)
    assert (greys[0].max(), greys[-1].min()) == (0, 255)
    assert np.diff(greys, axis=0).min() >= -1


def test_a_fifty_megapixel_photograph_passes():
    assert (
        decode_image(image_file(Image.new("L", (8660, 5774), 90), "JPEG"), LIMITS).getpixel((8659, 5773)) == (90,) * 3
    )


@pytest.mark.parametrize("format", IMAGE_FORMATS)
def test_the_pixel_limit_is_exact(format):
    data = image_file(picture(64, 64), format)
    assert decode_image(data, MediaLimits(pixels=4096)).size == (64, 64)
    with pytest.raises(InputError, match="limit of 4,095 pixels"):
        decode_image(data, MediaLimits(pixels=4095))


@pytest.mark.parametrize("side", [10_000, 1_000_000])
def test_too_many_pixels_are_refused_from_the_header_alone(side):
    with pytest.raises(InputError, match="limit of 80,000,000 pixels"):
        decode_image(raw_png(side, side, 8, 2), LIMITS)


def test_a_gif_frame_larger_than_its_header_is_refused():
    data = image_file(format="GIF")
    with pytest.raises(InputError, match="limit of 100 pixels"):
        decode_image(data[:6] + struct.pack("<HH", 1, 1) + data[10:], MediaLimits(pixels=100))


@pytest.mark.parametrize("format", ["EPS", "ICO", "PPM", "TGA", "JPEG2000"])
def test_other_formats_are_not_opened(format):
    with pytest.raises(InputError, match="not a readable JPEG, PNG"):
        decode_image(image_file(format=format), LIMITS)


@pytest.mark.parametrize("format", IMAGE_FORMATS)
def test_a_truncated_image_is_refused(format):
    data = image_file(Image.effect_noise((64, 64), 60).convert("RGB"), format)
    with pytest.raises(InputError, match=r"truncated|not a readable"):
        decode_image(data[: len(data) * 3 // 4], LIMITS)
