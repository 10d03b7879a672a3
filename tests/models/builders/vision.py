"""Models that read images."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

from tests.models.builders.sources import wheel

_LINES = ["Invoice 2041", "Total due: $318.50", "Ship to 12 Elm Street", "Thank you!"]


def photos(count, seed=0):
    """Crops of scikit-learn's two sample photographs, normalised as for ImageNet."""
    images = load_sample_images().images
    corners = np.random.default_rng(seed).integers(0, (160, 67), (count, 2)).tolist()
    crops = [
        Image.fromarray(images[number % 2]).resize((224, 224), box=(x, y, x + 480, y + 360))
        for number, (x, y) in enumerate(corners)
    ]
    pixels = (np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")


def _page(lines, height, width, size=30):
    """Dark text on grainy paper, with channels first and values from -1 to 1."""
    image = Image.new("RGB", (width, height), (235, 230, 220))
    ImageDraw.Draw(image).text((8, 6), "\n".join(lines), (30, 30, 50), ImageFont.load_default(size), spacing=size)
    pixels = np.asarray(image) + np.random.default_rng(0).normal(0, 4, (height, width, 3))
    return (pixels.clip(0, 255) / 127.5 - 1).transpose(2, 0, 1).astype(np.float32, order="C")


def _ocr(path, file, *batches):
    path.write_bytes(wheel("rapidocr==3.10.0").read(f"rapidocr/models/{file}"))
    return [{"x": np.stack(batch)} for batch in batches]


def _text_detector(path):
    return _ocr(path, "PP-OCRv6_det_small.onnx", [_page(_LINES, 320, 320, 26)], [_page(_LINES[::-1], 256, 384, 22)])


def _text_recogniser(path):
    pair = [_page([line], 48, 320) for line in _LINES[:2]]
    return _ocr(path, "PP-OCRv6_rec_small.onnx", pair, [_page(["GPU inference should be easy."], 48, 432)])


def _text_orientation(path):
    """Upright or upside down? "SOS 96" reads both ways, which keeps the probabilities away from 0 and 1."""
    pair = [_page(_LINES[:1], 48, 192)[:, ::-1, ::-1], _page(["SOS 96"], 48, 192)]
    return _ocr(path, "ch_ppocr_mobile_v2.0_cls_mobile.onnx", pair, [_page(["NOON"], 48, 128)])


BUILDERS = {
    "ocr6_det": _text_detector,
    "ocr6_rec": _text_recogniser,
    "ocr_cls": _text_orientation,
}
