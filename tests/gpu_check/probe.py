"""The probes, each of which runs as a process: `python -m tests.gpu_check.probe NAME`.

A probe returns what it found. It raises AssertionError if its assumption is false, and NotRun if it cannot tell.
"""

import argparse
import functools
import importlib
from collections.abc import Iterable, Iterator

from benchmarks.machine import install_emulator
from benchmarks.processes import NotRun, Outcome, collect_side_by_side, deliver_outcome, python_module
from tests.gpu_check.findings import Observation

PASSED = "passed"
OBSERVED = "observed"  # whatever it found is no fault
EMULATED = "emulated"  # it ran, but against stand-ins, which were written to the very assumptions in question

# By module. The names are here, not found by importing, so that a module which cannot be imported loses only its own.
# Those that import a large library come first, as they take longest.
_PROBES_BY_MODULE = {
    "exchange_probes": ["torch_tensors_are_exchanged", "jax_arrays_are_exchanged", "cupy_arrays_are_exchanged"],
    "library_probes": [
        "cublaslt_can_be_captured",
        "cublaslt_sums_16_bit_floats_in_float32",
        "cublaslt_strict_float32_is_free_of_tf32",
        "cublaslt_relu_passes_nan_on",
        "cublaslt_gelu_is_as_precise_as_float32",
        "cublaslt_has_batched_and_epilogue_algorithms",
        "cublaslt_takes_a_residual_with_its_epilogue",
        "cublaslt_algorithms_serve_nearby_sizes",
        "cublaslt_int8_is_exact_at_any_row_count",
        "cudnn_plans_and_captures_with_a_handle",
        "cudnn_engines_serve_nearby_sizes",
        "cudnn_strict_float32_is_free_of_tf32",
        "cudnn_tensor_core_note_means_tf32",
        "cudnn_relu_passes_nan_on",
    ],
    "driver_probes": [
        "dependent_launch_takes_a_cupy_kernel",
        "cuda_is_unusable_after_fork",
        "nvml_ignores_cuda_visible_devices",
        "nvml_finds_a_gpu_by_pci_bus_id",
        "nvml_names_the_parent_card_under_mig",
        "cuda_numbers_the_fastest_gpu_first",
    ],
}
PROBES = {name: module for module, names in _PROBES_BY_MODULE.items() for name in names}

_LIMIT_S = 60


def run_probes(names: Iterable[str], emulate: bool, workers: int, deadline: float) -> Iterator[tuple[str, Outcome]]:
    commands = {name: python_module("tests.gpu_check.probe", name, *["--emulate"] * emulate) for name in names}
    return collect_side_by_side(commands, workers, _LIMIT_S, deadline)


def run_probe(name: str, emulate: bool) -> Outcome:
    if emulate:
        if PROBES[name] == "driver_probes":
            raise NotRun("it asks about the driver, which the emulator replaces")
        install_emulator()
    probe = getattr(importlib.import_module(f"tests.gpu_check.{PROBES[name]}"), name)
    finding = probe()
    status = OBSERVED if isinstance(finding, Observation) else PASSED
    return {"status": EMULATED if emulate else status, "detail": finding}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=PROBES)
    parser.add_argument("--emulate", action="store_true")
    arguments = parser.parse_args()
    deliver_outcome(functools.partial(run_probe, arguments.name, arguments.emulate))
