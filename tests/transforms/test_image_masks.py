"""hl.DecodeImage's `scale`, `crop_fraction` and `masks`. The reference is plain Pillow."""

import collections
import dataclasses
import io
import struct
import zlib

import numpy as np
import pytest

import hybrid_loader as hl
from tests import views

pytest.importorskip("cykooz_resizer")
from PIL import Image, ImageOps

from tests.transforms.test_images import NOISE, PNG, assert_close, encode, exif

IDS = np.arange(30 * 44, dtype=np.uint16).reshape(30, 44) * 49
"""Another id for each pixel of `NOISE`."""
NEAREST, BILINEAR = Image.Resampling.NEAREST, Image.Resampling.BILINEAR
whole = hl.DecodeImage(IDS.shape, masks=["mask"])


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def centre(image, height, width, fraction):
    factor = fraction * min(image.width / width, image.height / height)
    x, y = (image.width - width * factor) / 2, (image.height - height * factor) / 2
    return (
        max(0, x),
        max(0, y),
        min(image.width, image.width - x),
        min(image.height, image.height - y),
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_centre_crop_of_a_turned_image_and_of_its_mask_equal_pillows(format, orientation):
    data, tagged = (
        encode(x, y, exif=exif(orientation)) for x, y in [(NOISE, format), (IDS, "PNG")]
    )
    image, ids = upright(data), upright(tagged).convert("I")
    masks = {"plain": encode(IDS), "array": IDS, "tagged": tagged}
    masks["tiff"] = encode(IDS, "TIFF", exif=exif(orientation), compression="tiff_lzw")
    for height, width, fraction in (20, 20, 1), (14, 14, 0.875), (50, 17, 0.5):
        decode = hl.DecodeImage((height, width), crop_fraction=fraction, masks=list(masks))
        found, box = decode({"image": data, **masks}), centre(image, height, width, fraction)
        assert_close(found["image"], np.array(image.resize((width, height), BILINEAR, box)))
        for key in masks:
            views.assert_same(found[key], np.array(ids.resize((width, height), NEAREST, box)))
            assert found[key].flags.c_contiguous and found[key].flags.writeable


@pytest.mark.parametrize("orientation", [3, 6])
def test_an_open_tiff_keeps_its_orientation_from_one_epoch_to_the_next(orientation):
    photo, tiff = (
        Image.open(io.BytesIO(encode(x, "TIFF", exif=exif(orientation)))) for x in (NOISE, IDS)
    )
    expected = np.array(upright(encode(IDS, exif=exif(orientation))).convert("I"))
    decode = hl.DecodeImage(expected.shape, masks=["mask"])
    records = (
        {"image": photo, "mask": IDS},
        {"image": encode(NOISE, exif=exif(orientation)), "mask": tiff},
    )
    for record in records * 2:
        views.assert_same(decode(record)["mask"], expected)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_mask_gets_its_images_random_crop_and_flip(orientation):
    record = {"image": encode(NOISE, exif=exif(orientation)), "mask": encode(IDS)}
    image, ids = upright(record["image"]), upright(encode(IDS, exif=exif(orientation))).convert("I")
    options, flips = {"crop": "random", "flip": True, "scale": (0.2, 0.5)}, 0
    large, small = (hl.DecodeImage(size, masks="mask", **options) for size in (50, (9, 13)))
    for seed in range(40):
        # The enlarged mask has every pixel of the crop, so its corners tell the box and the flip.
        corners = large.random_map(record, np.random.default_rng(seed))["mask"][[0, -1], [0, -1]]
        (top, x), (bottom, y) = (np.argwhere(np.array(ids) == corner)[0] for corner in corners)
        box, step = (min(x, y), top, max(x, y) + 1, bottom + 1), -1 if x > y else 1
        assert 0.19 < (box[2] - box[0]) * (box[3] - box[1]) / IDS.size < 0.52
        found = small.random_map(record, np.random.default_rng(seed))
        assert_close(found["image"], np.array(image.resize((13, 9), BILINEAR, box))[:, ::step])
        views.assert_same(found["mask"], np.array(ids.resize((13, 9), NEAREST, box))[:, ::step])
        alone = hl.DecodeImage((9, 13), **options).random_map(record, np.random.default_rng(seed))
        views.assert_same(alone["image"], found["image"])
        flips += step < 0
    assert 10 < flips < 30


def test_scale_bounds_the_crop_of_a_thin_image_too():
    ids = np.arange(10 * 400).reshape(10, 400)
    decode = hl.DecodeImage(20, crop="random", scale=(0.001, 0.01), key=0, masks=[1])
    too_tall = hl.DecodeImage(20, crop="random", scale=(0.03, 0.031), key=0, masks=[1])
    record, rng = (encode(np.uint8(ids)), ids), np.random.default_rng(0)
    assert max(len(np.unique(decode.random_map(record, rng)[1])) for _ in range(50)) <= 48
    assert max(len(np.unique(too_tall.random_map(record, rng)[1])) for _ in range(50)) <= 140


def grey_png(ids, bits):
    """Pillow does not write grey PNGs of 2 or 4 bits."""
    rows = np.packbits(np.unpackbits(ids[..., None], axis=-1)[..., -bits:].reshape(30, -1), axis=1)
    header = b"IHDR" + struct.pack(">IIBBBBB", 44, 30, bits, 0, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = [
        struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x))
        for x in (header, pixels, b"IEND")
    ]
    return PNG[:8] + b"".join(chunks)


def test_class_ids_are_kept_in_every_form():
    small = np.uint8(IDS % 256)
    palette = Image.fromarray(small)
    palette.putpalette(NOISE.tobytes()[:768])
    signed = np.int32(IDS) * 999 - 5
    for mask, ids in [
        (encode(palette), small),
        (encode(palette, transparency=0), small),
        *((encode(palette, format), small) for format in ("BMP", "TIFF")),
        (encode(palette, "GIF", optimize=False), small),
        (encode(small), small),
        (encode(IDS), IDS),
        (encode(IDS.astype(">u2"), "TIFF"), IDS),
        (encode(signed, "TIFF"), signed),
        (encode(small > 99), small > 99),
        *((grey_png(small % 2**bits, bits), small % 2**bits) for bits in (1, 2, 4)),
        ({"bytes": encode(IDS), "path": None}, IDS),
        (np.frombuffer(encode(IDS), np.uint8), IDS),
        (palette, small),
        (Image.open(io.BytesIO(encode(IDS))), IDS),
        (np.int64(signed), signed),
        (IDS.tolist(), IDS),
    ]:
        views.assert_same(whole({"image": PNG, "mask": mask})["mask"], np.int32(ids))


@dataclasses.dataclass(frozen=True)
class Scene:
    image: bytes
    mask: bytes


def test_a_mask_may_be_a_field_and_the_record_is_left_as_it_was():
    for kind in Scene, collections.namedtuple("Pair", "image mask"):
        record = kind(PNG, encode(IDS))
        found = whole(record)
        assert type(found) is kind and np.array_equal(found.mask, IDS)
        assert record == kind(PNG, encode(IDS))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"image": PNG, "mask": encode(IDS[1:])}, "'mask' is 44 x 29 pixels, but its image is 44"),
        ({"image": encode(NOISE, exif=exif(6)), "mask": IDS.T}, "'mask' is .* upright already"),
        ({"image": PNG, "mask": PNG}, r"'mask' has the shape \(30, 44, 3\)"),
        ({"image": PNG, "mask": IDS / 2}, "'mask' has .* float64"),
        ({"image": PNG, "mask": np.int64(IDS) << 20}, "'mask' holds .* not fit int32"),
        ({"image": PNG, "mask": encode(np.uint8(IDS), "JPEG")}, "'mask' is a JPEG"),
        ({"image": PNG, "mask": "mask.png"}, "in the mask 'mask', .* got str"),
        ({"image": PNG, "label": 1}, r"a mask at 'mask', but the record has \['image', 'label'\]"),
        (PNG, "has masks=.*, but the record is a bytes"),
    ],
    ids=range(9),
)
def test_a_wrong_mask_is_named_and_never_skipped(record, message):
    with pytest.raises(hl.RecordError, match=f"record 0: .*{message}"):
        hl.Loader([record], 1, transforms=[whole], on_error="skip")


@pytest.mark.parametrize(
    "options",
    [
        *({"scale": x, "crop": "random"} for x in (0.5, (0, 1), (0.5, 2), (0.6, 0.5), "ab")),
        *({"crop_fraction": x} for x in (0, 1.1, np.nan, "0.5", True)),
        *({"masks": x} for x in (["image"], ["a", "a"], [None], True)),
        {"scale": (0.5, 1)},
        {"crop_fraction": 0.875, "crop": "random"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=rf"^{next(iter(options))}\b"):
        hl.DecodeImage(4, **options)


def test_both_views_workers_and_a_resume_give_the_same_masks(workers):
    records = [{"image": PNG, "mask": encode(IDS + number)} for number in range(6)]
    decode = hl.DecodeImage(8, crop="random", flip=True, scale=(0.3, 0.9), masks=["mask"])
    options = {"shuffle": True, "transforms": [decode]}
    plain = hl.Loader(records, 3, num_threads=0, **options)
    expected = views.iterator(plain, 3, plain.init_state(step=1))
    saved = plain.iterate(plain.init_state(step=1)).get_state()
    assert (expected[0]["mask"][0, :, 0, 0] % 49).tolist() == plain.indices(1).tolist()
    with hl.Loader(records, 3, num_workers=workers, **options) as loader:
        for view in views.iterator, views.scan:
            views.assert_same(view(loader, 3, loader.load_state(saved)), expected)
