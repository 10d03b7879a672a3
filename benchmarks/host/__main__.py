"""`python -m benchmarks.host [ROW...]`, on the models that `make test-models` builds."""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.host import measurements
from benchmarks.host.first_result import first_result
from benchmarks.host.stalls import deep_lowering, slowest_step
from benchmarks.host.stubs import StubbedDevice
from benchmarks.results import format_table, results_path, save_json, verdict
from tests.emulator import install


class Row(NamedTuple):
    measure: Callable[[], measurements.Times]
    against: str = ""
    target: float | None = None  # the most that our time may be, over the other


_ONE_NODE = "onnxruntime's run of one node"
_ON_THE_CPU = "onnxruntime's on the CPU"

ROWS = {
    "minilm-replayed": Row(measurements.replayed_minilm, _ONE_NODE, 3),
    "minilm-on-a-stream": Row(functools.partial(measurements.queued_minilm, into_targets=False), _ONE_NODE, 3),
    "minilm-into-out": Row(functools.partial(measurements.queued_minilm, into_targets=True), _ONE_NODE, 3),
    "minilm-first-seen": Row(measurements.first_seen_minilm, "an uncaptured run at a known shape", 3),
    "ocr6_det-first-seen": Row(measurements.first_seen_detector),
    "smollm2-decode-step": Row(measurements.decode_step),
    "smollm2_kv-lowering": Row(deep_lowering, "the same for 2 layers", 3),
    "smollm2_kv-slowest-step": Row(functools.partial(slowest_step, "smollm2_kv"), "the median step", 50),
    "smollm2_int4-slowest-step": Row(functools.partial(slowest_step, "smollm2_int4"), "the median step", 50),
    "bert_dynamo-first-result": Row(functools.partial(first_result, "bert_dynamo"), _ON_THE_CPU, 0.5),
    "smollm2_kv-first-result": Row(functools.partial(first_result, "smollm2_kv"), _ON_THE_CPU, 0.5),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description="Time the CUDA provider's Python.")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"one of {', '.join(ROWS)} (default: all)")
    names = parser.parse_args().rows or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; the rows are {', '.join(ROWS)}")

    stubs = StubbedDevice()
    install(count_only=True)
    for model in "ocr6_det", "minilm":  # both libraries and the attention kernel pass their check at first use
        measurements.open_and_warm_up(model)
    stubs.take_over()

    lines, results = [["row", "ours, µs", "calls", "against", "µs", "ratio", "target", ""]], {}
    for name in names:
        row = ROWS[name]
        ours, against, calls = times = row.measure()
        results[name] = times._asdict()
        line = [name, f"{ours:.1f}", str(calls or "")]
        if against is None or row.target is None:
            lines.append([*line, *[""] * 5])
        else:
            compared = [row.against, f"{against:.1f}", f"{ours / against:.3f}", f"{row.target:g}"]
            lines.append([*line, *compared, verdict(ours <= row.target * against)])
    save_json(results_path("host-bench.json"), results)
    print(format_table(lines))


if __name__ == "__main__":
    main()
