"""An ordinary file is read, and a damaged one is refused with its true cause."""

import io
import os
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from conftest import FILES, decibels, photo
from PIL import Image, ImageOps

import restore_cli
from restore_cli import ImageError, formats, images

WRITTEN = sorted(set(formats.WRITABLE.values()))


def coded(kind, pixels=None, **options):
    pixels = photo() if pixels is None else pixels
    if options or kind == "GIF":
        Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    else:
        images.encode(images.Picture(pixels), file := io.BytesIO(), kind)
    return file.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return restore_cli.read(file.getvalue())


@pytest.mark.parametrize("kind", [*WRITTEN, "GIF"])
def test_frames_in_one_stream_are_refused_and_so_is_half_a_file(kind):
    data = coded(kind)
    with pytest.raises(ImageError, match="several frames"):
        restore_cli.read(data * 3)
    with pytest.raises(ImageError, match="is truncated"):
        restore_cli.read(data[: len(data) * 2 // 3])
    assert restore_cli.read(data + bytes(99)).size == (96, 64)


@pytest.mark.parametrize(
    "second",
    [
        lambda: coded("JPEG", photo()[:32, :32]),
        lambda: coded("PNG"),
        lambda: b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n" + coded("JPEG"),
    ],
)
def test_other_kinds_of_frame_streams(second):
    with pytest.raises(ImageError, match="several frames"):
        restore_cli.read(coded("JPEG") + second())


def test_photos_with_previews_are_frames_too():
    with pytest.raises(ImageError, match="several frames"):
        restore_cli.read((FILES / "phone_mpo.jpg").read_bytes() * 2)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_is_read_if_all_of_its_picture_is_there(progressive):
    data = coded("JPEG", progressive=progressive)
    expected = np.array(Image.open(io.BytesIO(data)))
    for ending in (b"", b"\xff", bytes(500), bytes(500) + b"\xff\xd9"):
        assert np.array_equal(restore_cli.read(data[:-2] + ending).pixels, expected)
    last_scan = data.rfind(b"\xff\xda")
    for cut in (data[:-60], data[:-60] + bytes(9000), data[:last_scan]):
        with pytest.raises(ImageError, match="is truncated"):
            restore_cli.read(cut)
    for broken in (data[:-200] + b"\xff\xd9", data[:-400] + data[-200:]):
        with pytest.raises(ImageError, match="is damaged"):
            restore_cli.read(broken)


def test_a_png_needs_no_end_chunk_but_sound_pixels():
    data = coded("PNG")
    assert np.array_equal(restore_cli.read(data[:-12]).pixels, photo())
    with pytest.raises(ImageError, match="is damaged"):
        restore_cli.read(data[:-99] + bytes(9) + data[-90:])


@pytest.mark.parametrize("kind", [*WRITTEN, "GIF"])
def test_only_our_own_size_limit_counts(kind, monkeypatch):
    data = coded(kind, photo().repeat(2, 0))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)
    monkeypatch.setattr(images.pil, "BAND_PIXELS", 1000)
    assert restore_cli.read(data).size == (96, 128)
    with pytest.raises(ImageError, match=r"96x128 .* over the limit"):
        restore_cli.read(data, max_megapixels=0.01)


def test_a_twelve_bit_jpeg():
    data = imagecodecs.jpeg8_encode(
        photo().astype(np.uint16) * 16, 99, bitspersample=12, subsampling="444"
    )
    assert decibels(restore_cli.read(data).pixels / 257, photo()) > 40


@pytest.mark.parametrize("orientation", range(1, 9))
def test_avif_rotation_and_mirroring(orientation):
    (exif := Image.Exif())[274] = orientation
    data = coded("AVIF", exif=exif, speed=10)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert decibels(restore_cli.read(data).pixels, expected) > 45


@pytest.mark.parametrize("name", ["web_orient6.avif", "phone_orient6.heic"])
def test_a_garbled_item_type_does_not_crash_the_decoder(name):
    data = (FILES / name).read_bytes().replace(b"rdf+xml", b"rd\xe7+xml", 1)
    assert restore_cli.read(data).size == (64, 96)


def test_avif_clean_aperture():
    data = (FILES / "clap.avif").read_bytes()
    assert np.array_equal(
        restore_cli.read(data).pixels, imagecodecs.avif_decode(data)[24:56, 32:64]
    )


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_colour_maps_of_8_and_16_bits(scale):
    table = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16)
    indices = photo()[..., 0]
    picture = tiff(indices, colormap=table * scale, photometric="palette")
    assert np.array_equal(picture.pixels, table.T[indices])


def test_other_colour_models_in_tiff():
    from skimage.color import rgb2xyz, xyz2lab

    image, alpha = Image.fromarray(photo()), photo()[..., 1]
    inks = np.dstack([image.convert("CMYK"), alpha])
    picture = tiff(inks, photometric="separated", extrasamples=["unassalpha"])
    assert np.array_equal(picture.pixels, np.dstack([photo(), alpha]))
    planes = np.moveaxis(np.array(image.convert("YCbCr")), 2, 0)
    picture = tiff(planes, photometric="ycbcr", planarconfig="separate", subsampling=(1, 1))
    assert decibels(picture.pixels, photo()) > 40
    planes = np.moveaxis(photo(), 2, 0)
    picture = tiff(planes, photometric="rgb", planarconfig="separate", compression="jpeg")
    assert decibels(picture.pixels, photo()) > 28
    lab = xyz2lab(rgb2xyz(photo())) * (655.35, 256, 256)
    picture = tiff(np.rint(lab).astype(int).astype(np.uint16), photometric="cielab")
    assert decibels(picture.pixels / 257, photo()) > 35  # its white is D65


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32"])
def test_signed_and_wide_integers_come_back(dtype):
    pixels = (photo().astype(int) - (0 if dtype == "uint32" else 128)).astype(dtype)
    assert restore_cli.save(tiff(pixels, photometric="rgb", byteorder=">"), "a.tif") == ()
    assert np.array_equal(again := tifffile.imread("a.tif"), pixels)
    assert again.dtype == dtype


def test_complex_samples_are_named():
    with pytest.raises(ImageError, match="complex64 samples"):
        tiff(np.zeros((4, 4), np.complex64))


def test_a_scan_reports_all_that_it_meets(monkeypatch):
    for name in ("in/a.png", "in/clip.mp4", "in/.hidden.png", "in/locked/b.png", "in/z/c.JPG"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    if hasattr(os, "mkfifo"):
        os.mkfifo("in/pipe.png")
        assert formats.Entry("pipe.png", "other") in formats.scan(Path("in"))
        os.remove("in/pipe.png")

    def scandir(path, real=os.scandir):
        if "locked" in str(path):
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert list(formats.scan(Path("in"))) == [
        ("a.png", "picture", None),
        ("clip.mp4", "other", None),
        ("locked", "unreadable", "permission denied"),
        ("z/c.JPG", "picture", None),
    ]


@pytest.mark.skipif(os.name != "posix" or os.pathconf("/", "PC_PATH_MAX") < 4096, reason="path")
def test_a_tree_deeper_than_python_recurses():
    folders = ["d/" * depth for depth in range(1, 1101)]
    for folder in folders:
        os.mkdir(folder)
    (picture := Path(folders[-1], "a.png")).touch()
    found = list(formats.walk(Path()))
    picture.unlink()
    for folder in reversed(folders):
        os.rmdir(folder)
    assert found == [picture.as_posix()]


def test_a_cut_avif_that_is_filled_up_with_zeros_is_refused():
    whole = bytes(imagecodecs.avif_encode(photo(), level=90))
    with pytest.raises(restore_cli.ImageError, match="truncated"):
        restore_cli.read(whole[:-400] + bytes(400))
