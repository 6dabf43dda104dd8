"""Metadata is true of the output, holds no copy of the input, and never costs the picture."""

import base64
import io
import struct
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from conftest import FILES, photo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import restore_cli
from restore_cli import formats, images
from restore_cli.images import exif

EXIF, MAKER_NOTE = 0x8769, 0x927C
WRITTEN = sorted(set(formats.WRITABLE.values()))


def coded(pixels, kind="JPEG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def written(picture, kind="JPEG"):
    images.encode(picture, file := io.BytesIO(), kind)
    return file.getvalue()


def with_segments(*segments):
    inserted = (struct.pack(">BBH", 255, kind, len(body) + 2) + body for kind, body in segments)
    return b"\xff\xd8" + b"".join(inserted) + coded(photo())[2:]


def xmp(attributes="", elements=""):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/" xmlns:xmp="http://ns.adobe.com/xap/1.0/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description rdf:about="" xmp:Rating="4" {attributes}>{elements}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    ).encode()


def with_details(details):
    tags = Image.Exif()
    tags.update({271: "Maker", EXIF: details})
    return coded(photo(), exif=tags)


def with_text(key, value):
    text = PngImagePlugin.PngInfo()
    text.add_text(key, value, zip=False)
    return coded(photo(), "PNG", pnginfo=text)


PREVIEW = coded(photo()[::4, ::4])
TEXT = base64.b64encode(PREVIEW).decode()
IPTC = b"\x1c\x02\xca" + len(PREVIEW).to_bytes(2) + PREVIEW
HIDING_PLACES = {
    "maker note": lambda: with_details({MAKER_NOTE: b"Nikon\0" + PREVIEW}),
    "mangled": lambda: with_details({MAKER_NOTE: b"MLT0\0\0" + PREVIEW[2:]}),
    "private tag": lambda: with_details({0xC000: PREVIEW}),
    "xmp thumbnail": lambda: coded(
        photo(), xmp=xmp("", f"<xmp:Thumbnails>{TEXT}</xmp:Thumbnails>")
    ),
    "xmp attribute": lambda: coded(photo(), xmp=xmp(f'xmlns:a="urn:a/" a:Data="{TEXT}"')),
    "comment": lambda: coded(photo(), comment=PREVIEW),
    "trailer": lambda: with_details({0x8827: 100}) + PREVIEW,
    "png text": lambda: with_text("thumbnail", TEXT),
    **{
        f"photoshop {code}": lambda code=code: with_segments(
            (0xED, b"Photoshop 3.0\08BIM" + struct.pack(">HHI", code, 0, len(IPTC)) + IPTC)
        )
        for code in (0x404, 0x40C)
    },
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_no_copy_of_the_original_survives(place):
    source = HIDING_PLACES[place]()
    traces = (PREVIEW[-40:], PREVIEW[-40:].hex().encode(), TEXT[-40:].encode())
    assert any(trace in source for trace in traces)
    for kind in ("JPEG", "PNG", "TIFF", "WEBP"):
        output = written(restore_cli.read(source), kind)
        assert not any(trace in output for trace in traces)


@pytest.mark.parametrize("code", [MAKER_NOTE, 0xC000])
@pytest.mark.parametrize(
    "layout",
    [cv2.COLOR_RGB2BGR, cv2.COLOR_RGB2GRAY, cv2.COLOR_RGB2BGR565, cv2.COLOR_RGB2YUV_YUYV],
)
def test_no_uncompressed_preview_survives(layout, code):
    preview = cv2.cvtColor(photo(), layout).tobytes()
    picture = restore_cli.read(with_details({code: b"Maker\0\0" + preview, 0x8827: 100}))
    assert preview[3000:3040] not in written(picture)
    assert "preview" in picture.notes[0]


def test_a_large_maker_note_of_settings_and_ciphers_stays():
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, tag % 7) for tag in range(300))
    note = entries + np.random.default_rng(0).bytes(20_000) + b"lens data " * 200
    assert note in written(restore_cli.read(with_details({MAKER_NOTE: note})))


def test_a_maker_note_keeps_its_place_but_not_in_a_part_of_the_picture():
    note = b"lens data " * 9
    source = with_details({MAKER_NOTE: note, 0x8827: 100})
    picture = restore_cli.read(source)
    output = written(picture)
    assert output.find(note) - output.find(b"Exif") == source.find(note) - source.find(b"Exif")
    for part in (picture.crop(4, 4, 8, 8), picture.cut_out(photo()[..., 0])):
        assert note not in written(part)
        assert part.notes == ("not kept: maker note",)


@pytest.mark.parametrize(
    ("namespace", "name", "part"),
    [
        ("http://ns.google.com/photos/1.0/camera/", "MicroVideoOffset", "video"),
        ("http://ns.adobe.com/hdr-gain-map/1.0/", "Version", "gain map"),
        ("http://ns.adobe.com/xmp/note/", "HasExtendedXMP", "extended XMP"),
    ],
)
@pytest.mark.parametrize("form", [('{0} p:{1}="1"', ""), ("{0}", "<p:{1}>1</p:{1}>")])
def test_xmp_promises_nothing_that_is_gone(namespace, name, part, form):
    packet = xmp(*(text.format(f'xmlns:p="{namespace}"', name) for text in form))
    picture = restore_cli.read(coded(photo(), xmp=packet))
    assert picture.notes == (f"not kept: {part}",)
    assert name.encode() not in written(picture)
    assert namespace.encode() not in written(picture)
    assert b'Rating="4"' in written(picture)


def test_extended_xmp_is_carried_along():
    main = xmp('xmlns:n="http://ns.adobe.com/xmp/note/" n:HasExtendedXMP="0"')
    more = xmp('xmp:Label="only here"').replace(b'xmp:Rating="4"', b"")
    header = b"http://ns.adobe.com/xmp/extension/\0" + b"0" * 32 + len(more).to_bytes(4)
    picture = restore_cli.read(
        with_segments(
            (0xE1, b"http://ns.adobe.com/xap/1.0/\0" + main),
            *((0xE1, header + at.to_bytes(4) + more[at : at + 200]) for at in (200, 0)),
        )
    )
    packet = Image.open(io.BytesIO(written(picture))).info["xmp"]
    assert (b"only here" in packet, b"HasExtended" in packet, picture.notes) == (True, False, ())


def test_odd_types_and_overlapping_tags_are_kept():
    date = b"2024:05:06 07:08:09\0"
    entries = [(0x9003, 2, 20, 68), (0x9004, 2, 20, 68), (0x9204, 3, 4, 88)]
    block = b"II*\0" + struct.pack("<IHHHIII", 8, 1, EXIF, 4, 1, 26, 0) + struct.pack("<H", 3)
    block += b"".join(struct.pack("<HHII", *entry) for entry in entries) + bytes(4) + date
    picture = restore_cli.read(with_segments((0xE1, b"Exif\0\0" + block + bytes(range(8)))))
    details = Image.open(io.BytesIO(written(picture))).getexif().get_ifd(EXIF)
    assert details[0x9003] == details[0x9004] == date[:-1].decode()
    assert (details[0x9204], picture.notes) == ((256, 770, 1284, 1798), ())


CAMERA = (FILES / "camera_orient6_adobergb.jpg").read_bytes()


def segment_bodies(data):
    at = 2
    while data[at + 1] >= 0xE0:
        length = int.from_bytes(data[at + 2 : at + 4])
        yield from range(at + 4, at + 2 + length)
        at += 2 + length


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.dictionaries(st.sampled_from(list(segment_bodies(CAMERA))), st.integers(0, 255), min_size=30)
)
def test_unreadable_metadata_never_costs_the_picture(changes):
    data = bytearray(CAMERA)
    for at, value in changes.items():
        data[at] = value
    picture = restore_cli.read(bytes(data)).crop(0, 0, 16, 16)
    for kind in ("JPEG", "PNG", "TIFF", "BMP"):
        assert restore_cli.read(written(picture, kind)).size == (16, 16)


@given(
    st.dictionaries(st.integers(1, 9), st.binary(min_size=1, max_size=40)),
    st.integers(0, 300),
    st.sampled_from("<>"),
)
@settings(max_examples=50, deadline=None, derandomize=True)
def test_exif_round_trip(blobs, offset, order):
    details = {code: exif.blob(data) for code, data in blobs.items()}
    details[MAKER_NOTE] = exif.Tag(7, b"maker's own", offset)
    block = exif.serialise({271: exif.text("Maker"), EXIF: exif.Tag(4, details)}, order)
    (theirs := Image.Exif()).load(block)
    assert theirs.get_ifd(EXIF) == blobs | {MAKER_NOTE: b"maker's own"}


def geotiff(pixels, *tags, **options):
    tags = [(code, "s" if isinstance(v, str) else "d", len(v), v) for code, v in tags]
    tifffile.imwrite("in.tif", pixels, photometric="rgb", extratags=tags, **options)
    return restore_cli.read("in.tif")


def tags_of(picture):
    with tifffile.TiffFile(io.BytesIO(written(picture, "TIFF"))) as tiff:
        return {tag.code: tag.value for tag in tiff.pages.first.tags}


def test_a_crop_stays_in_its_place_on_the_map():
    scale = '<Item name="SCALE">0.01</Item>'
    items = f'<GDALMetadata>{scale}<Item name="STATISTICS_MEAN">3</Item></GDALMetadata>'
    ties = (33922, (0, 0, 0, 500_000, 4_000_000, 0))
    tags = tags_of(geotiff(photo(), (33550, (10, 10, 0)), ties, (42112, items)).crop(4, 3, 8, 8))
    assert tags[33922] == (0, 0, 0, 500_040, 3_999_970, 0)
    assert tags[42112] == f"<GDALMetadata>{scale}</GDALMetadata>"
    matrix = (2, 1, 0, 100, 1, -2, 0, 200, *[0] * 7, 1)
    assert tags_of(geotiff(photo(), (34264, matrix)).crop(4, 3, 8, 8))[34264][3:8:4] == (111, 198)


def test_no_data_and_further_bands_come_through(restore):
    pixels = np.dstack([photo().clip(1), photo()[..., 0]])
    pixels[:20, :20, :3] = 0
    picture = geotiff(pixels, (42113, "0"), extrasamples=["unspecified"])
    assert (picture.alpha, picture.hidden.sum()) == (None, 400)
    assert restore("denoise", "in.tif", "-o", "out.tif").status == 0
    with tifffile.TiffFile("out.tif") as tiff:
        page, result = tiff.pages.first, tiff.asarray()
        assert (page.tags[42113].value, page.extrasamples) == ("0", (0,))
    assert np.array_equal(result[..., 3], pixels[..., 3])
    assert np.array_equal((result[..., :3] == 0).all(2), picture.hidden)
    assert not picture.cut_out(picture.hidden * np.uint8(255)).bands[20:].any()
    assert restore_cli.save(picture, "a.png") == (
        "PNG cannot hold its further bands, no-data value",
    )


def test_imagej_calibration_is_kept():
    options = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um", "xorigin": 10}}
    tifffile.imwrite("in.tif", photo()[..., 0], **options)
    restore_cli.save(restore_cli.read("in.tif").crop(4, 0, 8, 8), "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.imagej_metadata["unit"], tiff.imagej_metadata["xorigin"]) == ("um", 6)
        assert (tiff.pages.first.resolution, tiff.pages.first.resolutionunit) == ((4, 4), 1)
        assert tiff.asarray().shape == (8, 8)


def test_a_png_with_exif_as_text_and_a_broken_chunk():
    (tags := Image.Exif())[271] = "Maker"
    block = tags.tobytes()
    source = with_text("Raw profile type exif", f"\nExif\n{len(block):08}\n{block.hex()}\n\x91")
    assert b"Maker" in written(restore_cli.read(source))
    picture = restore_cli.read(source.replace(b"\x91", b"\x92", 1))
    assert np.array_equal(picture.pixels, photo())
    assert picture.notes == ("not kept: damaged tEXt chunk",)


@pytest.mark.parametrize("kind", WRITTEN)
def test_every_format_reaches_the_file_through_its_write_method(kind):
    class Trickle(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:100])
            return min(100, len(data))

    picture = replace(restore_cli.read(FILES / "camera_landscape.jpg"), pixels=photo()[:16, :16])
    images.encode(picture, file := Trickle(), kind)
    assert file.data == written(picture, kind)


def test_save_replaces_an_existing_file():
    Path("a.png").write_bytes(b"old")
    assert restore_cli.save(images.Picture(photo()), "a.png") == ()
    assert np.array_equal(restore_cli.read("a.png").pixels, photo())


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 0), ("float32", -9999)])
def test_no_data_in_one_band_stays(restore, dtype, nodata):
    pixels = images.convert_depth(photo(), dtype)
    pixels[10:20, 10:20, 1] = nodata
    geotiff(pixels, (42113, str(nodata)))
    assert restore("denoise", "in.tif", "--then", "dehaze", "-o", "out.tif").status == 0
    assert np.array_equal(tifffile.imread("out.tif") == nodata, pixels == nodata)
