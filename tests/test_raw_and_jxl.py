"""Camera raw files are developed; JPEG XL is read and written."""

import io
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import FILES, decibels, photo, pixels_of
from PIL import Image

import restore_cli
from restore_cli.images import Picture, colour, jxl
from restore_cli.images.metadata import Metadata

RAW = FILES / "camera_raw.dng"


def test_raw_becomes_a_tiff_with_profile_and_exif(restore):
    assert restore("denoise", RAW, "-o", "out/").status == 0
    with tifffile.TiffFile("out/camera_raw.tif") as tiff:
        page, pixels = tiff.pages.first, tiff.asarray()
        assert (pixels.shape, pixels.dtype, page.is_dng) == ((64, 96, 3), np.uint16, False)
        assert colour.is_srgb(page.iccprofile)
        assert page.tags["Model"].value == "Camera One"
    assert decibels(pixels / 257, pixels_of(FILES / "plain_landscape.png")) > 25


def test_a_cut_raw_file_gets_one_line(capfd):
    with pytest.raises(restore_cli.ImageError, match="is truncated"):
        restore_cli.read(RAW.read_bytes()[:9000])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_jxl_from_a_lossless_picture_is_lossless(dtype, channels):
    pixels = np.dstack([photo(), photo()[::-1]])[..., :channels]
    pixels = restore_cli.images.convert_depth(pixels, dtype)
    assert restore_cli.save(Picture(pixels), "a.jxl") == ()
    again = restore_cli.read("a.jxl")
    assert np.array_equal(again.pixels, pixels)
    assert (again.lossless, again.metadata.cicp) == (True, colour.SRGB)


@pytest.mark.parametrize("cicp", [(12, 13), (9, 16), (5, 1), (11, 17)])
def test_jxl_code_points(cicp):
    restore_cli.save(Picture(photo().astype(np.uint16), Metadata(cicp=cicp)), "a.jxl")
    assert restore_cli.read("a.jxl").metadata.cicp == cicp


@pytest.mark.skipif(not jxl.HAS_PROFILES, reason="needs pylibjxl")
def test_jxl_keeps_a_photos_profile_and_metadata():
    before = restore_cli.read(FILES / "web_lossy.webp")
    assert restore_cli.save(before, "a.jxl") == ()
    after = restore_cli.read("a.jxl")
    assert replace(after.metadata, exif={}) == replace(before.metadata, exif={})
    assert after.metadata.exif[271].value == before.metadata.exif[271].value
    assert np.array_equal(after.pixels, before.pixels)


def test_jxl_from_a_jpeg_is_lossy():
    before = restore_cli.read(FILES / "camera_landscape.jpg")
    restore_cli.save(before, "a.jxl")
    after = restore_cli.read("a.jxl")
    assert not after.lossless
    assert decibels(after.pixels, before.pixels) > 35


def test_a_deep_profile_becomes_rec_2020():
    before = restore_cli.read(FILES / "editor_rgb16.png")
    assert "converted" in restore_cli.save(before, "a.jxl")[0]
    restore_cli.save(restore_cli.read("a.jxl"), "after.bmp")
    restore_cli.save(before, "before.bmp")
    assert decibels(pixels_of("after.bmp"), pixels_of("before.bmp")) > 48


def test_a_transcoded_jpeg_is_turned_once():
    (exif := Image.Exif())[274] = 6
    exif[271] = "Maker"
    Image.fromarray(photo()).save(file := io.BytesIO(), "JPEG", exif=exif, subsampling=0)
    picture = restore_cli.read(bytes(imagecodecs.jpegxl_encode_jpeg(file.getvalue())))
    assert decibels(picture.pixels, restore_cli.read(file.getvalue()).pixels) > 35
    assert (picture.lossless, picture.metadata.orientation) == (False, 1)


def test_jxl_animations_and_cut_codestreams_are_refused():
    with pytest.raises(restore_cli.ImageError, match="animation"):
        restore_cli.read(bytes(imagecodecs.jpegxl_encode(np.stack([photo()] * 2))))
    with pytest.raises(restore_cli.ImageError, match="truncated"):
        restore_cli.read(bytes(imagecodecs.jpegxl_encode(photo())[:900]))
