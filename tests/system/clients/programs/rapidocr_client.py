"""Draws three lines of text, and reads them back with the models in RapidOCR's wheel."""

import sys
from pathlib import Path

import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageFont

LINES = ["Invoice 20417", "Total due: 318.50 EUR", "Thank you for your order"]

image = Image.new("RGB", (640, 240), "white")
for number, line in enumerate(LINES):
    ImageDraw.Draw(image).text((30, 25 + 70 * number), line, fill="black", font=ImageFont.load_default(36))
models = Path(rapidocr.__file__).parent / "models"  # named, so that nothing is downloaded
reader = rapidocr.RapidOCR(
    params={
        "Global.log_level": "error",
        "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        "EngineConfig.onnxruntime.use_cuda": "--cuda" in sys.argv,
        "Det.model_path": str(models / "PP-OCRv6_det_small.onnx"),
        "Cls.model_path": str(models / "ch_ppocr_mobile_v2.0_cls_mobile.onnx"),
        "Rec.model_path": str(models / "PP-OCRv6_rec_small.onnx"),
    }
)
text = list(reader(np.asarray(image)).txts)
print(text)
assert text == LINES
