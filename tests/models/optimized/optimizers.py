"""Puts an original through onnxruntime's optimisers."""

import contextlib
import io

import onnx
import onnxruntime
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.onnx_model import OnnxModel
from onnxruntime.transformers.optimizer import optimize_model

from tests.models.optimized.catalog import FORMS, HEADS, WIDTH


def write_forms(folder):
    original = str(folder / "original.onnx")
    converted = OnnxModel(onnx.load(original))
    converted.convert_float_to_float16(keep_io_types=True)
    converted.save_model_to_file(str(folder / "original_float16.onnx"))
    for title, form in FORMS[folder.name].items():
        path = str(folder / f"{title}.onnx")
        if form.level:
            _save_from_a_session(original, path, form.level)
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                _fuse(original, path, folder.name.partition("_")[0], form)


def _save_from_a_session(original, path, level):
    """The NCHWc layout is only for nodes on the CPU, so a session on a GPU writes none."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = path
    options.log_severity_level = 3
    onnxruntime.InferenceSession(original, options, ["CPUExecutionProvider"], disabled_optimizers=["NchwcTransformer"])


def _fuse(original, path, architecture, form):
    model_type = "bart" if architecture == "whisper" else architecture
    options = FusionOptions(model_type)
    for name, value in (form.fusions or {}).items():
        assert hasattr(options, name), name
        setattr(options, name, value)
    sizes = (0, 0) if model_type in ("unet", "vae") else (HEADS, WIDTH)
    model = optimize_model(original, model_type, *sizes, options, opt_level=form.opt_level, use_gpu=not form.opt_level)
    if form.is_packed:
        model.convert_to_packing_mode()
    if form.is_float16:
        model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(path)
