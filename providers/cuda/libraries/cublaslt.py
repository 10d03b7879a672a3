"""Matrix products by cuBLASLt."""

import ctypes
from collections.abc import Callable

from onnx_gpu.device.device import Device
from onnx_gpu.device.stream import Stream
from onnx_gpu.providers.cuda.libraries import cublaslt_api, known_answers
from onnx_gpu.providers.cuda.libraries.cublaslt_descriptors import (
    DATA_TYPES,
    FULL_ALIGNMENT,
    Layouts,
    describe_layouts,
    describe_matmul,
    describe_preference,
)
from onnx_gpu.providers.cuda.libraries.handles import LibraryHandles
from onnx_gpu.providers.cuda.libraries.planner import Planner
from onnx_gpu.providers.cuda.libraries.problems import GemmProblem, LibraryRefusal


class GemmPlan:
    """The algorithm that cuBLASLt's heuristic ranks first for a problem. Threads and layers share it."""

    def __init__(self, problem: GemmProblem, handles: LibraryHandles) -> None:
        if problem.dtype.name not in DATA_TYPES:
            raise LibraryRefusal(f"it does not multiply {problem.dtype}")
        self._problem = problem
        self._layouts = describe_layouts(problem)
        # The heuristic reads nothing from the bias's address but its alignment.
        self._matmul = describe_matmul(problem, bias_address=FULL_ALIGNMENT)
        best = _ask_heuristic(problem, handles, self._matmul, self._layouts)
        self._algorithm = best.algo
        self.workspace_bytes: int = best.workspaceSize
        scalar = ctypes.c_double if problem.dtype.name == "float64" else ctypes.c_float
        self._alpha, self._beta = scalar(problem.alpha), scalar(problem.beta if problem.c else 0.0)

    def prepare(
        self, handles: LibraryHandles, *, a: int, b: int, out: int, c: int = 0, bias: int = 0, workspace: int = 0
    ) -> Callable[[Stream], None]:
        """A function that queues the product, for use while the device is current. Align `workspace` to 256 bytes."""
        problem, layouts = self._problem, self._layouts
        matmul = describe_matmul(problem, bias) if problem.bias else self._matmul
        arguments = (
            handles.cublaslt(),
            matmul.ptr,
            ctypes.byref(self._alpha),
            *(b, layouts.a.ptr),
            *(a, layouts.b.ptr),
            ctypes.byref(self._beta),
            *(c if problem.c else out, layouts.c.ptr),
            *(out, layouts.d.ptr),
            ctypes.byref(self._algorithm),
            workspace if self.workspace_bytes else None,
            self.workspace_bytes,
        )

        def issue(stream: Stream, _keep_alive: object = (self, matmul, handles)) -> None:
            cublaslt_api.call("cublasLtMatmul", *arguments, stream.ptr)

        return issue


def plan_gemm(problem: GemmProblem, device: Device) -> GemmPlan:
    """Raises LibraryRefusal if cuBLASLt is missing, failed its known-answer check, or has no algorithm."""
    return _planner.plan(problem, device)


def _ask_heuristic(
    problem: GemmProblem, handles: LibraryHandles, matmul: cublaslt_api.Descriptor, layouts: Layouts
) -> cublaslt_api.HeuristicResult:
    preference = describe_preference(problem)
    best, found = cublaslt_api.HeuristicResult(), ctypes.c_int()
    cublaslt_api.call(
        "cublasLtMatmulAlgoGetHeuristic",
        handles.cublaslt(),
        matmul.ptr,
        *(layout.ptr for layout in layouts),
        preference.ptr,
        1,
        ctypes.byref(best),
        ctypes.byref(found),
    )
    if found.value == 0 or best.state != 0:
        raise LibraryRefusal("its heuristic offers no algorithm")
    return best


def _check_known_answer(handles: LibraryHandles) -> None:
    case = known_answers.gemm_case()
    case.check(GemmPlan(case.problem, handles), handles)


_planner = Planner("cuBLASLt", GemmPlan, _check_known_answer)
