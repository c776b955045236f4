"""Converting an image to the 8-bit grey or RGB colours that a viewer shows."""

import numpy as np
from PIL import ExifTags, Image

_WHITE_IS_ZERO, _SIGNED, _SEPARATE_PLANES = 0, 2, 2
"""Values of a TIFF's tags."""


def grey_or_rgb(image: Image.Image) -> Image.Image:
    """The image in Pillow's mode L or RGB, with any transparency over white."""
    tags = getattr(image, "tag_v2", {})
    bits = max(tags.get(ExifTags.Base.BitsPerSample, [16]))
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    if _SIGNED in tags.get(ExifTags.Base.SampleFormat, ()):
        raise _no_black_and_white("signed numbers")
    in_planes = tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    is_raw = image.info.get("compression") == "raw"
    if in_planes and is_raw and (is_inverted or bits != (1 if image.mode == "1" else 8)):
        raise ValueError(
            "the TIFF is inverted or not of 8 bits, in uncompressed planes, which Pillow misreads. "
            "Store it compressed, or with its channels together."
        )
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = np.asarray(image)  # Pillow's own conversion clips at 255.
        grey = (values >> (bits - 8)).astype(np.uint8)
        if is_inverted:  # Pillow itself inverts only up to 8 bits.
            grey = ~grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):
        raise _no_black_and_white(f"32-bit or signed numbers (Pillow's mode {image.mode})")
    if image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        image, white = image.convert("RGBA"), Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _no_black_and_white(numbers: str) -> ValueError:
    return ValueError(
        f"the image holds {numbers}, which have no agreed black and white. Scale it to 8 bits in "
        "a transform before hl.DecodeImage."
    )
