"""The output shows the input's colours, whatever the two formats call them."""

import io
import struct
from dataclasses import replace

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from conftest import FILES, decibels, photo, pixels_of
from PIL import Image, ImageCms, PngImagePlugin

import restore_cli
from restore_cli.images import Picture, colour, exif
from restore_cli.images.metadata import Metadata

# Linear light, as published: ITU-R BT.2087, and Display P3 by the same method.
SRGB_TO_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
SRGB_TO_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]
SCENE = np.tile(
    np.repeat([[200, 30, 30], [30, 190, 40], [40, 40, 200], [128] * 3], 16, 0), (16, 1, 1)
)
LIGHT = colour.to_linear(SCENE / 255, "gamma")


def signal(matrix, transfer, bits):
    values = colour.from_linear(LIGHT @ np.transpose(matrix), transfer)
    return np.rint(values * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def png(pixels, kind, body):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(kind, body)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", pnginfo=chunks)
    return file.getvalue()


def avif(pixels, bits, primaries, transfer):
    return imagecodecs.avif_encode(
        pixels, 99, speed=10, bitspersample=bits, primaries=primaries, transfer=transfer
    )


SOURCES = {
    "p3.avif": lambda: avif(signal(SRGB_TO_P3, "gamma", 8), 8, 12, 13),
    "pq.avif": lambda: avif(signal(SRGB_TO_2020, "pq", 10), 10, 9, 16),
    "gamma1.png": lambda: png(signal(np.eye(3), "linear", 8), b"gAMA", (100_000).to_bytes(4)),
    "pq.png": lambda: png(signal(SRGB_TO_2020, "pq", 8), b"cICP", bytes([9, 16, 0, 1])),
    "p3.png": lambda: png(
        signal(SRGB_TO_P3, "gamma", 8),
        b"cHRM",
        struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000),
    ),
}


def displayed(path):
    """As sRGB, by another route than ours."""
    with Image.open(path) as image:
        if icc := image.info.get("icc_profile"):
            return np.array(
                ImageCms.profileToProfile(image, io.BytesIO(icc), ImageCms.createProfile("sRGB"))
            )
        return np.array(image)


@pytest.mark.parametrize("extension", ["jpg", "tif", "webp", "bmp"])
@pytest.mark.parametrize("name", SOURCES)
def test_formats_without_code_points_show_the_same_colours(name, extension):
    notes = restore_cli.save(restore_cli.read(SOURCES[name]()), f"a.{extension}")
    assert decibels(displayed(f"a.{extension}")[:, 8::16], SCENE[:, 8::16]) > 35
    assert any("sRGB" in note for note in notes) == ("pq" in name or extension == "bmp")


@pytest.mark.parametrize("extension", ["png", "avif", "heic"])
@pytest.mark.parametrize(("bits", "cicp"), [(8, (12, 13)), (10, (9, 16)), (12, (9, 18))])
def test_code_points_and_depth_stay(bits, cicp, extension):
    before = restore_cli.read(avif(signal(SRGB_TO_2020, "pq", bits), bits, *cicp))
    name = f"a.{extension}"
    assert restore_cli.save(before, name) == ()
    after = restore_cli.read(name)
    assert (after.metadata.cicp, after.transfer) == (
        cicp,
        {13: "gamma", 16: "pq", 18: "hlg"}[cicp[1]],
    )
    assert decibels(after.pixels, before.pixels, 255 if bits == 8 else 65535) > 40
    if extension == "heic":
        info = pillow_heif.open_heif(name, convert_hdr_to_8bit=False).info
        assert (info["bit_depth"], info["nclx_profile"]["color_primaries"]) == (bits, cicp[0])


def test_a_deep_avif_holds_profile_and_metadata_for_other_readers():
    before = restore_cli.read(FILES / "editor_rgba16.png")
    assert "cut to 10" in restore_cli.save(before, "a.avif")[0]
    with Image.open("a.avif") as image:
        assert (image.mode, image.info["icc_profile"]) == ("RGBA", before.metadata.icc)
        assert image.getexif().get_ifd(0x8769)[0x8827] == 3200
        assert b"Rating" in image.info["xmp"]


def test_highlights_are_compressed_and_not_clipped():
    ramp = colour.from_linear(np.linspace(0, 5, 64), "pq")[None, :, None].repeat(3, 2)
    restore_cli.save(Picture(np.uint16(ramp * 65535), Metadata(cicp=(9, 16))), "a.tif")
    grey = restore_cli.read("a.tif").pixels[0, :, 1].astype(int)
    assert (np.diff(grey) > 0).all()
    assert grey[-1] > 65000


def test_plain_srgb_gets_no_profile():
    restore_cli.save(restore_cli.read(avif(photo(), 8, 1, 13)), "a.jpg")
    assert restore_cli.read("a.jpg").metadata.icc is None


def test_a_grey_profile_never_labels_colour():
    grey = restore_cli.read(FILES / "gray_progressive.jpg")
    restore_cli.save(replace(grey, pixels=grey.rgb), "a.png")
    assert restore_cli.read("a.png").metadata.icc is None


@pytest.mark.parametrize(
    ("name", "transfer"),
    [("hdr_float32.tif", "linear"), ("editor_rgb16.tif", "gamma"), ("paint.bmp", None)],
)
def test_the_declared_curve(name, transfer):
    assert restore_cli.read(FILES / name).transfer == transfer


def test_float_counts_are_not_clipped_to_white():
    restore_cli.save(Picture(photo().astype(np.float32)), "a.png")
    assert np.array_equal(restore_cli.read("a.png").pixels, photo().astype(np.uint16) * 257)


def test_a_cameras_adobe_rgb_is_known_from_its_exif(restore):
    tags = {0x8769: exif.Tag(4, {0xA005: exif.Tag(4, {1: exif.text("R03")})})}
    Image.new("RGB", (16, 16), (200, 60, 60)).save(
        "a.jpg", exif=exif.PREFIX + exif.serialise(tags, "<")
    )
    assert (
        restore("denoise", "a.jpg", "--strength", 0, "--strip-metadata", "-o", "b.png").status == 0
    )
    restore_cli.save(restore_cli.read("b.png"), "b.bmp")
    assert np.allclose(pixels_of("b.bmp"), (231, 57, 57), atol=2)
