"""ImageDecoder, through Pillow, which is optional."""

import io

import numpy as np

from onnx_gpu import errors
from onnx_gpu.operators.inputs import one_of
from onnx_gpu.providers.cpu.arrays import Array
from onnx_gpu.providers.cpu.registry import operators

# The formats that ONNX lists. Pillow knows many more, and runs an external program for some.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@operators.register("ImageDecoder")
def image_decoder(encoded: Array, *, pixel_format: str) -> Array:
    is_gray = one_of("pixel_format", pixel_format, "RGB", "BGR", "Grayscale") == "Grayscale"
    try:
        from PIL import Image
    except ImportError:
        raise errors.NotImplemented("ImageDecoder needs Pillow: pip install pillow") from None
    try:
        with Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert("L" if is_gray else "RGB")))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return np.empty((0, 0, 1 if is_gray else 3), np.uint8)  # as ONNX asks, for a stream that cannot be decoded
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
