"""What the compiler made of the kernels that move most of a model's bytes, from their PTX and ptxas's report."""

import re
from collections import Counter
from typing import NamedTuple

from benchmarks.counts.models import open_model
from onnx_gpu.device import nvrtc
from onnx_gpu.providers.cuda.kernel_cache import KernelSource, compile_kernel, compile_options
from onnx_gpu.providers.cuda.planning.binding import Binding
from onnx_gpu.providers.cuda.precision.part import MixedPrecisionPart
from onnx_gpu.providers.cuda.running.part import CudaPart
from tests.models.catalog import read_feeds

# A model, its precision, and which of its input sets.
RUNS = [
    ("minilm", "fp32", 0),
    ("bert_dynamo", "fp16", 0),
    ("vit_dynamo", "fp16", 0),
    ("resnet50_dynamo", "fp16", 0),
    ("whisper_enc_dynamo", "fp16", 0),
    ("smollm2_kv", "fp16", 1),
]
_ARCHITECTURE = 90
_HOT_SHARE = 0.05  # of the bytes that the model's own kernels write
_WIDE = r"(?:v4\.[ubsf]32|v2\.[ubsf]64|v8\.[ubs]16)"


class Report(NamedTuple):
    name: str
    share: float
    has_wide_loads: bool
    has_wide_stores: bool
    has_tensor_cores: bool
    registers: int
    spilled_bytes: int

    @property
    def is_met(self) -> bool:
        """A GEMV kernel stores one value for the hundreds that it loads."""
        stores_little = self.name == "gemv_kernel"
        multiplies = self.name in ("attention_kernel", "split_attention_kernel")
        is_wide = self.has_wide_loads and (self.has_wide_stores or stores_little)
        return is_wide and self.has_tensor_cores == multiplies and not self.spilled_bytes


def hot_kernels(model: str, precision: str, input_set: int) -> list[Report]:
    session = open_model(model, precision=precision)
    session.run(None, read_feeds(model)[input_set])
    (stage,) = session._executor.stages
    assert isinstance(stage.compiled, CudaPart | MixedPrecisionPart)
    (binding,) = stage.compiled._statistics.latest_activity.values()
    assert isinstance(binding, Binding)
    moved: Counter[KernelSource] = Counter()
    for kernel in binding.kernels:
        # A lookup reads little of its table, but a GEMV kernel all of its weights.
        touched = kernel.reads if kernel.name == "gemv_kernel" else kernel.writes
        moved[kernel.source] += sum(map(binding.nbytes, touched))
    shares = {source: nbytes / moved.total() for source, nbytes in moved.most_common()}
    return [
        _report(source, share) for source, share in shares.items() if share >= _HOT_SHARE or "attention" in source.name
    ]


def _report(source: KernelSource, share: float) -> Report:
    options = compile_options(_ARCHITECTURE)
    text, _ = compile_kernel(source.text, options)
    ptx, resources = nvrtc.compile_ptx(text, options), nvrtc.report_resources(text, options)
    return Report(
        source.name,
        share,
        bool(re.search(rf"\bld\.(?!shared|param|local)\S*{_WIDE}|cp\.async\.c[ag]\S* \S+ \S+ 16", ptx)),
        bool(re.search(rf"\bst\.(?!shared|param|local)\S*{_WIDE}", ptx)),
        "mma.sync" in ptx,
        max(map(int, re.findall(r"Used (\d+) registers", resources))),
        sum(map(int, re.findall(r"(\d+) bytes spill", resources))),
    )
