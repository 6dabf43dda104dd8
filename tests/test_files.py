"""Everyday files, written by the CLI and read back with other readers than ours."""

import io
import sys
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from conftest import FILES, decibels, photo, pixels_of, visible_files, write
from PIL import Image, ImageCms, ImageOps, IptcImagePlugin, PngImagePlugin

import restore_cli

WIDE, TALL = (64, 96), (96, 64)
# name: shape, bits, channels, metadata, dpi
GOOD = {
    "plain_landscape.png": (WIDE, 8, 3, "", None),
    "camera_landscape.jpg": (WIDE, 8, 3, "exif", 300),
    "camera_orient3.jpg": (WIDE, 8, 3, "exif", 300),
    "camera_orient6_adobergb.jpg": (TALL, 8, 3, "icc exif xmp iptc", 300),
    "selfie_orient5.jpg": (TALL, 8, 3, "exif", 72),
    "phone_mpo.jpg": (TALL, 8, 3, "icc exif gps", ...),
    "phone_orient6.heic": (TALL, 8, 3, "icc exif gps xmp", ...),
    "phone_10bit.heic": (WIDE, 16, 3, "icc exif gps xmp", ...),
    "gray_progressive.jpg": (WIDE, 8, 1, "icc", 200),
    "print_cmyk_icc.jpg": (WIDE, 8, 3, "", 300),
    "print_cmyk_untagged.jpg": (WIDE, 8, 3, "", 300),
    "editor_rgb16.png": (WIDE, 16, 3, "icc exif xmp", 300),
    "editor_rgba16.png": (WIDE, 16, 4, "icc exif xmp", 300),
    "editor_rgb16.tif": (WIDE, 16, 3, "icc exif gps xmp iptc", 300),
    "editor_rgba16.tif": (WIDE, 16, 4, "icc exif xmp", 300),
    "editor_orient8_rgb16.tif": (TALL, 16, 3, "icc exif xmp", 300),
    "editor_rgba8.tif": (WIDE, 8, 4, "icc", 300),
    "editor_planar_rgb16.tif": (WIDE, 16, 3, "icc", 300),
    "scan_gray16_bigendian.tif": (WIDE, 16, 1, "icc", 2400),
    "hdr_float32.tif": ((48, 72), 32, 3, "icc", ...),
    "fax_1bit_g4.tif": (WIDE, 8, 1, "", 204),
    "tiled_bigtiff.tif": (WIDE, 8, 3, "", ...),
    "gray16.png": (WIDE, 16, 1, "", None),
    "dark_rgb16.png": (WIDE, 16, 3, "", None),
    "gray_alpha8.png": (WIDE, 8, 2, "", None),
    "gray_alpha16.png": (WIDE, 16, 2, "", None),
    "screenshot_rgba8.png": (WIDE, 8, 4, "icc", 144),
    "palette_transparent.png": (WIDE, 8, 4, "", None),
    "bilevel.png": (WIDE, 8, 1, "", None),
    "web_lossy.webp": (WIDE, 8, 3, "icc exif xmp", ...),
    "web_lossless_alpha.webp": (WIDE, 8, 4, "", None),
    "web_orient6.avif": (TALL, 8, 3, "icc exif xmp", ...),
    "web_10bit.avif": (WIDE, 16, 3, "", ...),
    "clap.avif": ((32, 32), 8, 3, "", ...),
    "paint.bmp": (WIDE, 8, 3, "", ...),
    "tiny_1x1.png": ((1, 1), 8, 3, "", None),
    "strip_3x500.png": ((500, 3), 8, 3, "", None),
    "DSC_0042.JPG": (WIDE, 8, 3, "exif", 300),
    "Été à Kraków [2024] 写真 (1).jpg": (WIDE, 8, 3, None, ...),
    "jpeg_inside.png": (WIDE, 8, 3, "", ...),
}
BAD = {
    "scan_3pages.tif": "3 frames or pages",
    "animated.gif": "3 frames",
    "animated.png": "3 frames",
    "animated.webp": "3 frames",
    "._DSC_0042.JPG": "not an image",
    "DSC_0042.xmp": "not an image",
    "bad_truncated.jpg": "truncated",
    "bad_truncated.png": "truncated",
    "bad_empty.jpg": "empty",
    "bad_text.png": "not an image",
    "bad_declares_60000x60000.png": "60000x60000 (3,600 megapixels), over the limit of 500",
}


def inspect(path):
    """Pixels, EXIF and the other metadata, as they are stored."""
    path, exif = Path(path), Image.Exif()
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            exif.bigtiff, exif.endian = tiff.is_bigtiff, tiff.byteorder
            exif.load_from_fp(io.BytesIO(path.read_bytes()), page.offset)
            info = {"icc_profile": exif.get(34675), "xmp": exif.get(700), "iptc": exif.get(33723)}
            return page.asarray(), exif, info
    if path.suffix == ".heic":
        heif = pillow_heif.open_heif(path, convert_hdr_to_8bit=False)
        exif.load(heif.info["exif"] or b"")
        return np.array(heif), exif, heif.info
    with Image.open(path) as image:
        assert (
            image.format.replace("MPO", "JPEG")
            == Image.registered_extensions()[path.suffix.lower()]
        )
        deep = {"PNG": imagecodecs.png_decode, "AVIF": imagecodecs.avif_decode}.get(image.format)
        pixels = deep(path.read_bytes()) if deep else np.array(image)
        return pixels, image.getexif(), image.info | {"iptc": IptcImagePlugin.getiptcinfo(image)}


@pytest.mark.parametrize("name", GOOD)
@pytest.mark.parametrize("task", ["denoise", "deblur", "derain", "dehaze"])
def test_depth_channels_and_metadata_survive(restore, task, name):
    shape, bits, channels, kept, dpi = GOOD[name]
    assert restore(task, FILES / name, "-m", "lite", "-o", "out/").status == 0
    pixels, exif, info = inspect(f"out/{name}")
    assert (np.atleast_3d(pixels).shape, pixels.itemsize * 8) == ((*shape, channels), bits)
    assert exif.get(274, 1) == 1
    found = {
        "icc": info.get("icc_profile"),
        "exif": exif.get_ifd(0x8769).get(0x8827) == 3200,
        "gps": exif.get_ifd(0x8825),
        "xmp": b"Rating" in (info.get("xmp") or b""),
        "iptc": info.get("iptc"),
    }
    if kept is not None:
        assert {kind for kind, value in found.items() if value} == set(kept.split())
    if found["icc"]:
        assert found["icc"] == inspect(FILES / name)[2]["icc_profile"]
    assert b'Orientation="6"' not in (info.get("xmp") or b"")
    if dpi is not ...:
        stated = info["dpi"][0] if "dpi" in info else exif.get(282)
        assert (stated and round(float(stated))) == dpi
    if channels in (2, 4):
        assert np.array_equal(pixels[..., -1], restore_cli.read(FILES / name).alpha)


CATS = [n for n in GOOD if n.startswith(("camera", "selfie", "phone", "editor", "print", "web_o"))]


@pytest.mark.parametrize("name", CATS)
def test_orientation_and_colour_are_right(name):
    picture = restore_cli.read(FILES / name)
    image = restore_cli.to_pil(picture).convert("RGB")
    if picture.metadata.icc:
        image = ImageCms.profileToProfile(
            image, io.BytesIO(picture.metadata.icc), ImageCms.createProfile("sRGB")
        )
    plain = pixels_of(FILES / f"plain_{'landscape' if GOOD[name][0] == WIDE else 'portrait'}.png")
    opaque = slice(None) if picture.alpha is None else picture.alpha > 0
    assert decibels(np.array(image)[opaque], plain[opaque]) > 32.5


@pytest.mark.parametrize("name", [n for n in GOOD if n.endswith((".png", ".tif", "alpha.webp"))])
def test_lossless_files_come_back_bit_for_bit(restore, name):
    assert restore("denoise", FILES / name, "--strength", 0, "-o", "out/").status == 0
    before, after = (restore_cli.read(folder / name).pixels for folder in (FILES, Path("out")))
    assert np.array_equal(before, after)


@pytest.mark.parametrize("name", BAD)
def test_bad_files_are_refused_in_one_line(restore, name):
    restore("denoise", FILES / name, "-o", "out/").refused(1, name, BAD[name])
    assert visible_files() == []


def test_the_whole_folder(restore):
    ran = restore("denoise", FILES, "-o", "out", "--json")
    failed = {Path(r["input"]).name for r in ran.records if r["status"] == "failed"}
    assert (ran.status, failed) == (1, set(BAD) - {"._DSC_0042.JPG", "DSC_0042.xmp"})
    others = {"plain_portrait.png", "twin.jpg", "twin.png", "camera_raw.tif"}
    assert set(visible_files("out")) == {*GOOD, *others}
    noted = {Path(r["input"]).name for r in ran.records if r["notes"]}
    assert {"print_cmyk_icc.jpg", "print_cmyk_untagged.jpg"} <= noted


def test_extreme_values_survive():
    denoise = restore_cli.load("denoise")
    assert denoise(FILES / "hdr_float32.tif").pixels.max() > 2.2
    assert denoise(FILES / "dark_rgb16.png").pixels.mean() < 400
    assert np.median(restore_cli.read(FILES / "fax_1bit_g4.tif").pixels[0]) == 255


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("extension", ["png", "tif", "webp"])
def test_every_orientation(orientation, extension):
    exif = Image.Exif()
    exif[274] = orientation
    name = write(f"a.{extension}", photo(), exif=exif.tobytes(), lossless=True)
    expected = Image.fromarray(photo())
    expected.getexif()[274] = orientation
    assert np.array_equal(restore_cli.read(name).pixels, ImageOps.exif_transpose(expected))


def test_rarer_tiff_layouts():
    deep = photo().astype(np.uint16) * 257
    tifffile.imwrite("white.tif", 65535 - deep[..., 0], photometric="miniswhite")
    assert np.array_equal(restore_cli.read("white.tif").pixels, deep[..., :1])
    half = np.dstack([deep // 2, np.full(WIDE, 32768, np.uint16)])
    tifffile.imwrite("premultiplied.tif", half, photometric="rgb", extrasamples=["assocalpha"])
    assert decibels(restore_cli.read("premultiplied.tif").colour, deep, 65535) > 80
    tifffile.imwrite("jpeg.tif", photo(), compression="jpeg")
    assert decibels(restore_cli.read("jpeg.tif").pixels, photo()) > 28
    Path("raw.tif").write_bytes((FILES / "camera_raw.dng").read_bytes())
    assert restore_cli.read("raw.tif").size == (96, 64)  # and not its preview


def test_png_text_and_accented_credits_survive(restore):
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("parameters", "a cat")
    exif[33432] = "© Zoë".encode()
    restore("denoise", write("a.png", pnginfo=text, exif=exif), "-o", "b.png")
    assert inspect("b.png")[2]["parameters"] == "a cat"
    assert "© Zoë".encode() in Path("b.png").read_bytes()


def test_strip_metadata_keeps_only_the_profile(restore):
    restore("denoise", FILES / "phone_mpo.jpg", "-o", "a.jpg", "--strip-metadata")
    _, exif, info = inspect("a.jpg")
    assert info["icc_profile"]
    assert not exif
    assert "xmp" not in info


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp", "avif", "heic", "jxl", "bmp"])
@pytest.mark.parametrize("name", ["editor_rgb16.tif", "gray_alpha16.png", "gray_progressive.jpg"])
def test_any_file_goes_to_any_format(restore, name, extension):
    ran = restore("denoise", FILES / name, "--strength", 0, "-o", f"a.{extension}")
    assert ran.status == 0
    before, after = (restore_cli.read(path) for path in (FILES / name, f"a.{extension}"))
    assert ("cut to 8" in ran.err) == (after.pixels.itemsize < before.pixels.itemsize)
    assert ("flattened" in ran.err) == (before.alpha is not None and after.alpha is None)
    if before.alpha is None and "converted" not in ran.err:
        assert decibels(*(restore_cli.to_pil(p).convert("RGB") for p in (before, after))) > 30


def test_jpeg_defaults_to_full_chroma(restore):
    restore("denoise", write("a.jpg", quality=70))
    with Image.open("a_denoised.jpg") as image:
        assert [layer[1:3] for layer in image.layer] == [(1, 1)] * 3
        assert image.quantization[0][0] == 2  # quality 95
    assert cv2.imread("a_denoised.jpg").shape == (64, 96, 3)


def test_only_heic_needs_its_extra(restore, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    restore("denoise", FILES / "phone_10bit.heic", "-q", "-o", "a.png").refused(1, "pillow-heif")
    assert restore("denoise", FILES / "web_10bit.avif", "-o", "a.avif").status == 0
    restore("denoise", "a.avif", "-q", "-o", "a.heic").refused(1, "pip install pillow-heif")


def test_avif_alpha_is_untouched(restore):
    restore("denoise", FILES / "editor_rgba8.tif", "-o", "a.avif")
    assert np.array_equal(
        pixels_of("a.avif")[..., 3], pixels_of(FILES / "editor_rgba8.tif")[..., 3]
    )


def test_lossless_heic_stays_lossless(restore):
    heif = pillow_heif.from_pillow(Image.fromarray(photo()))
    heif.save("a.heic", quality=-1, chroma=444, matrix_coefficients=0)
    restore("denoise", "a.heic", "--strength", 0, "-o", "b.heic")
    assert np.array_equal(restore_cli.read("b.heic").pixels, photo())


def test_lossless_avif_stays_lossless(restore):
    Path("a.avif").write_bytes(imagecodecs.avif_encode(photo(), level=100))
    restore("denoise", "a.avif", "--strength", 0, "-o", "b.avif")
    assert np.array_equal(pixels_of("b.avif"), photo())


def test_exif_tags_keep_their_standard_types(restore):
    restore("denoise", FILES / "camera_landscape.jpg", "-o", "a.jpg")
    components_as_undefined = (b"\x91\x01\x00\x07", b"\x01\x91\x07\x00")
    assert any(entry in Path("a.jpg").read_bytes() for entry in components_as_undefined)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32"])
def test_counts_survive_a_format_of_fewer_bits(dtype):
    counts = restore_cli.Picture(photo().astype(dtype) * 16)
    assert "4095 was taken as white" in restore_cli.save(counts, "a.bmp")
    assert decibels(pixels_of("a.bmp"), photo()) > 48
    restore_cli.save(counts, "a.png")
    assert np.array_equal(restore_cli.read("a.png").pixels, counts.pixels)
