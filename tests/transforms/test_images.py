"""hl.DecodeImage and hl.RandomMap. The reference is plain Pillow."""

import collections
import dataclasses
import io
import pickle
import struct
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor

import grain
import numpy as np
import pytest

import hybrid_loader as hl

pytest.importorskip("cykooz_resizer")
from PIL import Image, ImageOps, PngImagePlugin

NOISE = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
LEVELS = 2
"""The most that a value may differ from Pillow's."""


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        file, format, **options
    )
    return file.getvalue()


def with_pillow(data, height, width):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    return np.array(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR))


def assert_close(found, expected, levels=LEVELS):
    assert (found.dtype, found.shape) == (np.uint8, np.shape(expected))
    assert found.flags.c_contiguous and found.flags.writeable
    assert np.abs(found.astype(int) - expected).max() <= levels


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


PNG = encode(NOISE)
whole = hl.DecodeImage(NOISE.shape[:2])


@pytest.mark.parametrize(
    "format", ["JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"]
)
def test_each_format_equals_pillow_and_raises_if_cut_short(format):
    data = encode(NOISE, format)
    for size in (16, 16), (9, 40), (70, 21):
        assert_close(hl.DecodeImage(size)(data), with_pillow(data, *size))
    with pytest.raises((OSError, ValueError, SyntaxError, RuntimeError)):
        whole(data[: len(data) // 2])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}], ids=str)
def test_a_jpeg_has_pillows_very_pixels_even_with_flaws_that_viewers_overlook(options):
    clean = encode(NOISE, "JPEG", **options)
    for data in clean, clean + b"more", clean.replace(b"\xff\xda", b"\0\0\0\xff\xda", 1):
        assert_close(whole(data), with_pillow(clean, 30, 44), 0)
    for stop in range(0, len(clean) - 8, 7):
        with pytest.raises((OSError, ValueError)):
            whole(clean[:stop])


def test_any_shape_to_any_size_equals_pillow():
    for height, width, *size in np.random.default_rng(0).integers(1, 30, (200, 4)).tolist():
        data = encode(NOISE[:height, :width], "BMP")
        assert_close(hl.DecodeImage(size)(data), with_pillow(data, *size))


def test_an_image_of_the_right_size_is_unchanged():
    assert_close(whole(PNG), NOISE, 0)


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_scaled_decoding_of_a_photo_is_within_a_level_on_average(orientation):
    photo = pytest.importorskip("sklearn.datasets").load_sample_image("china.jpg")
    data = encode(photo[:, :635], "JPEG", quality=90, exif=exif(orientation))
    for size in 200, 100, 50, 25:
        error = np.abs(hl.DecodeImage(size)(data).astype(int) - with_pillow(data, size, size))
        assert error.mean() < 1.1
        assert error.max() <= (LEVELS if size == 200 else 20)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("L", "JPEG"), ("1", "PNG"), ("P", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_other_colours_become_rgb(mode, format):
    data = encode(Image.fromarray(NOISE).convert(mode), format)
    assert_close(hl.DecodeImage(12)(data), with_pillow(data, 12, 12))


def test_adobes_inverted_cmyk_is_not_a_negative():
    data = encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    assert b"Adobe" in data
    assert_close(hl.DecodeImage(1)(data), [[[255, 0, 0]]])


@pytest.mark.parametrize("channels", [1, 3])
def test_alpha_lies_over_white(channels):
    colour, alpha = NOISE[..., :channels], NOISE[::-1, :, :1]
    expected = colour * (alpha / 255) + (255 - alpha)
    assert_close(whole(encode(np.dstack([colour, alpha]))), expected * np.ones(3), 1)


@pytest.mark.parametrize(
    ("mode", "format", "clear"),
    [
        ("P", "PNG", 0),
        ("P", "GIF", 0),
        ("L", "PNG", 0),
        ("I;16", "PNG", 0),
        ("RGB", "PNG", (0,) * 3),
    ],
)
def test_a_transparent_colour_is_white(mode, format, clear):
    data = encode(Image.new(mode, (4, 4)), format, transparency=clear)
    assert (hl.DecodeImage(2)(data) == 255).all()


@pytest.mark.parametrize(
    ("dtype", "format"), [("<u2", "PNG"), ("<u2", "PPM"), ("<u2", "TIFF"), (">u2", "TIFF")]
)
def test_16_bits_are_scaled_and_not_clipped(dtype, format):
    grey = NOISE[..., 0]
    data = encode((grey * np.uint16(257)).astype(dtype), format)
    assert_close(whole(data), np.dstack([grey] * 3), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_numbers_with_no_known_range_are_refused(dtype):
    with pytest.raises(ValueError, match="Scale it to 8 bits"):
        whole(encode(NOISE[..., 0].astype(dtype), "TIFF"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_crop_is_of_the_upright_image(format):
    decode = hl.DecodeImage((14, 18), crop="random", flip=True)
    for orientation in range(10):
        data = encode(NOISE, format, exif=exif(orientation))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        for seed in range(4):
            expected = decode.random_map(upright, np.random.default_rng(seed))
            for value in data, Image.open(io.BytesIO(data)):
                assert_close(decode.random_map(value, np.random.default_rng(seed)), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_exif_is_passed_over(format):
    found = whole(encode(NOISE, format, exif=b"Exif\0\0not a header"))
    assert_close(found, whole(encode(NOISE, format)), 0)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = encode(red, format, save_all=True, append_images=[blue])
    assert_close(hl.DecodeImage(1)(data), [[[255, 0, 0]]], 5)


def test_random_crops_have_the_usual_areas_aspects_and_flips():
    rows, columns = np.indices((256, 256), np.uint8)
    image, rng = Image.fromarray(np.dstack([rows, columns, rows])), np.random.default_rng(0)
    decode = hl.DecodeImage(64, crop="random", flip=True)
    crops = np.array([decode.random_map(image, rng)[::63, ::63] for _ in range(500)], int)
    height, width = ((crops[:, 1, 1] - crops[:, 0, 0])[:, :2] * 64 / 63).T
    area, aspect = height * abs(width) / 256**2, abs(width) / height
    assert (area.min(), area.max()) == pytest.approx((0.08, 1), rel=0.1)
    assert (aspect.min(), aspect.max()) == pytest.approx((3 / 4, 4 / 3), rel=0.03)
    assert (width < 0).mean() == pytest.approx(0.5, abs=0.07)
    assert crops[..., :2].mean((0, 1, 2)) == pytest.approx([127.5, 127.5], abs=5)
    thin = Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (3, 1)))
    assert set(decode.random_map(thin, rng).flat) <= set(range(97, 103))


def test_each_form_of_an_image_is_taken(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for value in (
        bytearray(PNG),
        np.frombuffer(PNG, np.uint8),
        {"bytes": PNG, "path": "gone.png"},
        {"bytes": None, "path": str(tmp_path / "a.png")},
        Image.fromarray(NOISE),
    ):
        assert_close(whole({"image": value})["image"], NOISE, 0)


def test_a_lazy_pil_image_is_unchanged_and_may_be_shared_by_threads():
    data, decode = encode(np.tile(NOISE, (10, 10, 1)), "JPEG"), hl.DecodeImage(8)
    images = [Image.open(io.BytesIO(data)) for _ in range(20)]
    expected = with_pillow(data, 8, 8)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(decode, [image for image in images for _ in range(4)]):
            assert_close(found, expected)
    assert images[0].size == (440, 300)


Pair = collections.namedtuple("Pair", "label image")


@dataclasses.dataclass(frozen=True)
class Sample:
    label: int
    image: bytes


@pytest.mark.parametrize(
    ("record", "key", "keys"),
    [
        ({"label": 7, "jpg": PNG}, "jpg", "'label', 'jpg'"),
        ((7, PNG), 1, "0, 1"),
        ([7, PNG], -1, "0, 1"),
        (Pair(7, PNG), "image", "'label', 'image'"),
        (Sample(7, PNG), "image", "'label', 'image'"),
    ],
    ids=["dict", "tuple", "list", "named tuple", "dataclass"],
)
def test_the_rest_of_a_record_is_kept_and_a_missing_key_names_the_keys(record, key, keys):
    before = pickle.dumps(record)
    found = hl.DecodeImage(NOISE.shape[:2], key=key)(record)
    assert type(found) is type(record) and pickle.dumps(record) == before
    fields = getattr(found, "__dict__", found)
    label, image = fields.values() if isinstance(fields, dict) else fields
    assert label == 7 and (image == NOISE).all()
    for wrong in "photo", 2:
        with pytest.raises(ValueError, match=keys):
            hl.DecodeImage(4, key=wrong)(record)


def test_bad_bytes_are_skipped_but_a_wrong_key_or_type_is_not():
    values = [PNG, PNG[:200], b"", b"<html>", None, PNG]
    records = [{"image": value, "label": label} for label, value in enumerate(values)]
    loader = hl.Loader(records, 6, transforms=[whole], on_error="skip")
    with loader, pytest.warns(UserWarning):
        assert next(iter(loader))["label"].tolist() == [0, 5]
    for wrong, message in ({"jpg": PNG}, "jpg"), ({"image": NOISE}, "fromarray"):
        with pytest.raises(hl.RecordError, match=message):
            list(hl.Loader([{"image": PNG}, wrong], 2, transforms=[whole], on_error="skip"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("height", [2**13 + 1, 2**20])
def test_too_many_pixels_are_refused_from_the_header(height):
    header = b"IHDR" + struct.pack(">II", 2**14, height) + PNG[24:29]
    setting = Image.MAX_IMAGE_PIXELS
    with pytest.raises(ValueError, match="at most 134,217,728"):
        whole(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])
    jpeg = encode(NOISE, "JPEG").replace(struct.pack(">HH", 30, 44), b"\x40\0\x40\0", 1)
    with pytest.raises(ValueError, match="16384 x 16384"):
        whole(jpeg)
    assert setting == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    "option",
    [
        *({"size": size} for size in (0, 2.5, "22", (2, 2, 3), (2, -1), 2**14, True)),
        {"crop": "centre"},
        {"flip": 0.5},
        {"key": None},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))} "):
        hl.DecodeImage(**{"size": 4, **option})


def test_random_transforms_depend_on_the_epoch_and_not_on_threads_or_workers(workers):
    add = hl.RandomMap(lambda image, rng: (image, rng.integers(2**30)))
    transforms = [hl.DecodeImage(8, crop="random", flip=True), add]

    def two_epochs(**options):
        with hl.Loader([PNG] * 12, 12, transforms=transforms, **options) as loader:
            return [*next(iter(loader)), *next(iter(loader))]

    expected = two_epochs(num_threads=0)
    np.testing.assert_equal(two_epochs(num_workers=workers, num_threads=3), expected)
    for first, second in expected[0::2], expected[1::2]:
        assert len(np.unique(np.concatenate([first, second]), axis=0)) == 24


def test_both_work_in_a_grain_pipeline():
    source, flip = grain.MapDataset.source([PNG] * 20), hl.DecodeImage((30, 44), flip=True)
    found = source.random_map(pickle.loads(pickle.dumps(flip)), seed=0)
    assert {x.tobytes() for x in found} == {NOISE.tobytes(), NOISE[:, ::-1].tobytes()}
    draws = source.map(whole).random_map(hl.RandomMap(lambda _, rng: rng.random()), seed=0)
    assert len(set(draws)) == 20
    with pytest.raises(ValueError, match="needs random numbers"):
        flip(PNG)
    with pytest.raises(TypeError, match="takes a function"):
        hl.RandomMap(3)


@pytest.mark.parametrize("size", [96, 8], ids=["whole", "scaled"])
@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("RGB", {}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("L", {}),
        ("CMYK", {}),
    ],
    ids=str,
)
def test_a_damaged_jpeg_is_refused_and_a_harmless_flaw_changes_nothing(mode, options, size):
    decode = hl.DecodeImage(size)
    clean = encode(Image.fromarray(NOISE).resize((128, 96)).convert(mode), "JPEG", **options)
    stray = clean.replace(b"\xff\xda", bytes(20) + b"\xff\xda", 1)
    for data in stray, clean[:-2] + bytes(500) + clean[-2:], clean + bytes(500):
        assert_close(decode(data), decode(clean), 0 if size == 96 else 4)
    for data in clean, stray:
        half = data[: len(data) * 2 // 3]
        zeros = half.ljust(len(data), b"\0")
        for damaged in zeros, zeros + data[-2:], half + data[-2:]:
            with pytest.raises(ValueError, match="cut short or damaged"):
                decode(damaged)


def test_a_png_with_one_wrong_bit_in_its_pixels_is_refused():
    data = bytearray(encode(NOISE, compress_level=0))
    data[len(data) // 2] ^= 1
    with pytest.raises(ValueError, match="damaged"):
        whole(data)


def test_a_png_may_have_a_large_profile_or_text():
    texts = PngImagePlugin.PngInfo()
    texts.add_text("notes", "x" * 2**21, zip=True)
    texts.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="3"/>')
    assert_close(
        whole(encode(NOISE, icc_profile=bytes(2**21), pnginfo=texts)), NOISE[::-1, ::-1], 0
    )


def tiff(pixels, bits, black_is_zero=1, signed=0, planes=1, channels=1):
    """One row of two pixels, uncompressed."""
    tags = {256: 2, 257: 1, 258: bits, 262: black_is_zero, 273: 8, 277: channels, 279: len(pixels)}
    tags |= {284: planes, 339: 1 + signed}
    fields = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(pixels))
    return start + pixels + struct.pack("<H", len(tags)) + fields + bytes(4)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (tiff(b"\0\0\0\xc0", 16, black_is_zero=0), [255, 63]),
        (tiff(b"\0\xc0", 8, black_is_zero=0), [255, 63]),
        (tiff(b"\xff\xf4\x00", 12), [255, 64]),
        (tiff(b"\xff\x40", 8, planes=2), [255, 64]),
        (tiff(b"\x80\x7f", 8, signed=1), "signed"),
        (tiff(b"\0\xc0", 8, black_is_zero=0, planes=2), "planes"),
        (tiff(bytes(12), 16, black_is_zero=2, planes=2, channels=3), "planes"),
    ],
    ids=range(7),
)
def test_a_tiff_gives_its_shades_and_not_its_stored_numbers(data, expected):
    decode = hl.DecodeImage((1, 2))
    for value in data, Image.open(io.BytesIO(data)):
        if isinstance(expected, str):
            with pytest.raises(ValueError, match=expected):
                decode(value)
        else:
            assert decode(value)[0, :, 0].tolist() == expected


def test_hugging_face_may_leave_an_image_in_a_zip(tmp_path):
    path = tmp_path / "a.zip"
    record = {"image": {"bytes": None, "path": f"zip://in/1.png::{path}"}}
    for pixels in NOISE, NOISE // 2:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("in/1.png", encode(pixels))
        assert_close(whole(record)["image"], pixels, 0)
    path.unlink()
    with pytest.raises(hl.StorageError, match=r"a\.zip"):
        whole(record)
    with pytest.raises(ValueError, match="only local files"):
        whole({"image": {"bytes": None, "path": "zip://1.png::memory://a.zip"}})
