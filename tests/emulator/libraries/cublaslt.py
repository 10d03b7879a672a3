"""cuBLASLt without a driver: stand-ins for its handle, its heuristic and its matmul."""

import ctypes
import math
from ctypes import c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tests.emulator.libraries.operands import Operand
from tests.emulator.libraries.stand_in import Gpu, LibraryMisuse, StandIn, check_operands, require

_STATUS_INVALID_VALUE, _STATUS_NOT_SUPPORTED = 7, 15
_R_32F, _R_64F, _R_16F, _R_8I, _R_32I, _R_16BF, _R_8F_E4M3 = 0, 1, 2, 3, 10, 14, 28
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I, _COMPUTE_32F_FAST_TF32 = 68, 70, 72, 77
_DEFAULT, _RELU, _BIAS, _GELU = 1, 2, 4, 32
_EPILOGUES = {_DEFAULT, _RELU, _GELU, _BIAS, _RELU | _BIAS, _GELU | _BIAS}
_DTYPES = {_R_32F: np.float32, _R_64F: np.float64, _R_16F: np.float16, _R_16BF: ml_dtypes.bfloat16}
_DTYPES |= {_R_8I: np.int8, _R_32I: np.int32, _R_8F_E4M3: ml_dtypes.float8_e4m3fn}
_SCALARS = {_R_32F: c_float, _R_64F: c_double, _R_32I: c_int32}
_COMPUTE_AND_SCALE_TYPES = {
    _R_32F: {(_COMPUTE_32F, _R_32F), (_COMPUTE_32F_FAST_TF32, _R_32F)},
    _R_64F: {(_COMPUTE_64F, _R_64F)},
    _R_16F: {(_COMPUTE_32F, _R_32F)},
    _R_16BF: {(_COMPUTE_32F, _R_32F)},
    _R_32I: {(_COMPUTE_32I, _R_32I)},
}

# Attribute numbers and C types, in the order of the fields they are read into.
_LAYOUT_ATTRIBUTES = (0, c_uint32), (1, c_int32), (2, c_uint64), (3, c_uint64), (4, c_int64), (5, c_int32), (6, c_int64)
_MATMUL_ATTRIBUTES = (0, c_int32), (1, c_int32), (2, c_int32), (3, c_int32), (4, c_int32), (7, c_uint32)
_BIAS_POINTER = 8, c_uint64
_MAX_WORKSPACE_BYTES = 1, c_uint64
_MIN_ALIGNMENTS = (5, c_uint32), (6, c_uint32), (7, c_uint32), (8, c_uint32)

# Real algorithms ask for workspace when they split a long k, so callers must cope both with some and with none.
_SHORTEST_SPLIT_K, _SPLIT_K_WORKSPACE_BYTES = 64, 4096
_OFFERED_ALGORITHMS = 3
_FULL_ALIGNMENT = 256
_WIDEST_ACCESS = 16
_INT8_MULTIPLE = 4
_LAYOUT_BYTES, _MATMUL_BYTES = 64, 256  # of the opaque structures


class _Layout(NamedTuple):
    data_type: int
    order: int
    rows: int
    columns: int
    leading: int
    batch: int
    batch_stride: int

    def shape(self, transposed: int = 0) -> tuple[int, int]:
        return (self.columns, self.rows) if transposed else (self.rows, self.columns)

    def check(self) -> None:
        require(self.order == 0, "a matrix is not column-major, which the epilogues need")
        require(all(0 < size < 2**31 for size in (*self.shape(), self.batch)), "a matrix has a bad size")
        require(self.leading >= self.rows, "a matrix has a leading dimension below its number of rows")
        require(self.batch_stride >= 0, "a matrix has a negative batch stride")

    def operand(self, address: int, alignment: int, transposed: int = 0) -> Operand:
        strides = (self.leading, 1) if transposed else (1, self.leading)
        shape = self.batch if self.batch_stride else 1, *self.shape(transposed)
        return Operand(address, np.dtype(_DTYPES[self.data_type]), shape, (self.batch_stride, *strides), alignment)


class _Problem(NamedTuple):
    """D = epilogue(alpha * op(A) @ op(B) + beta * C), in column-major terms."""

    compute_type: int
    scale_type: int
    pointer_mode: int
    transpose_a: int
    transpose_b: int
    epilogue: int
    a: _Layout
    b: _Layout
    c: _Layout
    d: _Layout

    def check(self) -> None:
        """The descriptors accept nearly anything; the real library would object only on a device."""
        inputs = _R_8I if self.d.data_type == _R_32I else self.d.data_type
        if self.a.data_type == _R_8F_E4M3 and self.d.data_type in (_R_16F, _R_16BF, _R_32F):
            require(self.compute_type == _COMPUTE_32F, "8-bit floats are summed in float32")
            inputs = _R_8F_E4M3
        if self.a.data_type in (_R_16F, _R_16BF) and self.d.data_type == _R_32F:
            require((self.compute_type, self.epilogue) == (_COMPUTE_32F, _DEFAULT), "a wider result has no epilogue")
            inputs = self.a.data_type
        require(
            (self.a.data_type, self.b.data_type, self.c.data_type) == (inputs, inputs, self.d.data_type),
            "the types disagree",
        )
        require(self.a.batch == self.b.batch == self.c.batch == self.d.batch, "the batch counts disagree")
        require(self.d.batch == 1 or self.d.batch_stride, "every batch writes the same D")
        require({self.transpose_a, self.transpose_b} <= {0, 1}, "an operation is neither N nor T")
        (m, k), (k_of_b, n) = self.a.shape(self.transpose_a), self.b.shape(self.transpose_b)
        require(k == k_of_b and (m, n) == self.c.shape() == self.d.shape(), f"the shapes disagree at {m, n, k}")
        require(self.epilogue in _EPILOGUES, f"epilogue {self.epilogue} is unknown")
        require(self.pointer_mode == 0, "alpha and beta are not on the host")
        require(
            (self.compute_type, self.scale_type) in _COMPUTE_AND_SCALE_TYPES.get(self.d.data_type, ()),
            f"compute type {self.compute_type} and scale type {self.scale_type} do not suit type {self.d.data_type}",
        )

    @property
    def k(self) -> int:
        return self.a.shape(self.transpose_a)[1]

    @property
    def layouts(self) -> tuple[_Layout, ...]:
        return self.a, self.b, self.c, self.d

    @property
    def kind(self) -> int:
        """Equal for the problems that one algorithm may serve."""
        return hash((self.compute_type, self.transpose_a, self.transpose_b, self.epilogue, self.a.data_type))

    @property
    def access_bytes(self) -> int:
        """The widest access that stays aligned and within a column, in every matrix."""
        sizes = (
            math.gcd(each.rows, each.leading) * np.dtype(_DTYPES[each.data_type]).itemsize for each in self.layouts
        )
        return math.gcd(_WIDEST_ACCESS, *sizes)

    def meets_int8_rules(self, alignments: list[int]) -> bool:
        """Those that cublasLtMatmul's documentation gives for int8 in the ordinary, column-major order."""
        sizes = self.d.rows, self.k, *(layout.leading for layout in self.layouts), *alignments
        is_plain_tn = (self.transpose_a, self.transpose_b, self.epilogue) == (1, 0, _DEFAULT)
        return is_plain_tn and all(size % _INT8_MULTIPLE == 0 for size in sizes)

    def meets_fp8_rules(self, alignments: list[int]) -> bool:
        """The same for 8-bit floats, of which we use no epilogue."""
        is_plain_tn = (self.transpose_a, self.transpose_b, self.epilogue) == (1, 0, _DEFAULT)
        return is_plain_tn and min(self.access_bytes, *alignments) >= _WIDEST_ACCESS


class _Algorithm(ctypes.Structure):
    """The 64 opaque bytes of an algorithm, which we fill with what the heuristic was told."""

    _fields_ = (
        ("kind", c_int64),
        ("workspace_bytes", c_uint64),
        ("alignments", c_uint64 * 4),
        ("bias_alignment", c_uint64),
        ("access_bytes", c_uint32),
        ("identity", c_uint32),
    )


class _HeuristicResult(ctypes.Structure):
    _fields_ = (("algorithm", _Algorithm), ("workspace_bytes", c_size_t), ("state", c_int), ("rest", c_int * 5))


class CublasLtStandIn(StandIn):
    fault_status = _STATUS_INVALID_VALUE

    def __init__(self, library: ctypes.CDLL, gpu: Gpu) -> None:
        super().__init__(library, gpu)
        self._get_layout, self._get_matmul, self._get_preference = (
            self.real(f"cublasLt{family}GetAttribute", c_void_p, c_int, c_void_p, c_size_t, c_void_p)
            for family in ("MatrixLayout", "MatmulDesc", "MatmulPreference")
        )
        self._vouched_for: set[int] = set()  # hashes of an algorithm and a problem
        self._layouts: dict[bytes, _Layout] = {}
        self._operations: dict[bytes, tuple[int, ...]] = {}
        self.replace("cublasLtCreate", self.create_handle, c_void_p)
        self.replace("cublasLtMatmulAlgoGetHeuristic", self._heuristic, *[c_void_p] * 7, c_int, c_void_p, c_void_p)
        self.replace("cublasLtMatmulAlgoCheck", self._check_algorithm, *[c_void_p] * 8)
        self.replace("cublasLtMatmul", self._matmul, *[c_void_p] * 14, c_size_t, c_void_p)

    def _heuristic(self, handle: int, matmul: int, *rest: int) -> int:
        *layouts, preference, requested, results, found = rest
        self.require_handle(handle)
        require(requested > 0, "no algorithm is asked for")
        problem = self._read_problem(matmul, *layouts)
        if problem.d.data_type == _R_16BF and self.gpu.architecture < 80:
            return _STATUS_NOT_SUPPORTED
        alignments = [_read(self._get_preference, preference, *attribute) for attribute in _MIN_ALIGNMENTS]
        require(all(alignment.bit_count() == 1 for alignment in alignments), "an alignment is no power of two")
        if problem.a.data_type == _R_8I and not problem.meets_int8_rules(alignments):
            return _STATUS_NOT_SUPPORTED
        if problem.a.data_type == _R_8F_E4M3 and not (
            self.gpu.architecture >= 89 and problem.meets_fp8_rules(alignments)
        ):
            return _STATUS_NOT_SUPPORTED
        split_bytes = _SPLIT_K_WORKSPACE_BYTES if problem.k >= _SHORTEST_SPLIT_K else 0
        most_bytes = _read(self._get_preference, preference, *_MAX_WORKSPACE_BYTES)
        bias_alignment = math.gcd(_read(self._get_matmul, matmul, *_BIAS_POINTER), _FULL_ALIGNMENT)

        count = c_int.from_address(found).value = min(requested, _OFFERED_ALGORITHMS)
        for rank, result in enumerate((_HeuristicResult * count).from_address(results)):
            result.workspace_bytes, result.state = min(split_bytes << rank, most_bytes), 0
            result.algorithm = _Algorithm(
                problem.kind,
                result.workspace_bytes,
                tuple(alignments),
                bias_alignment,
                problem.access_bytes,
                hash((problem, rank)),
            )
            self._vouched_for.add(hash((bytes(result.algorithm), problem)))
        return 0

    def _check_algorithm(self, handle: int, matmul: int, *rest: int) -> int:
        """Like the real check, it sees no addresses, and does not fill in the result's algorithm."""
        *layouts, algorithm_at, result_at = rest
        self.require_handle(handle)
        problem, algorithm = self._read_problem(matmul, *layouts), _Algorithm.from_address(algorithm_at)
        if algorithm.kind != problem.kind:
            return _STATUS_INVALID_VALUE
        splits_too_short_a_k = algorithm.workspace_bytes and problem.k < _SHORTEST_SPLIT_K
        if splits_too_short_a_k or problem.access_bytes < algorithm.access_bytes:
            return _STATUS_NOT_SUPPORTED
        result = _HeuristicResult.from_address(result_at)
        result.workspace_bytes, result.state = algorithm.workspace_bytes, 0
        self._vouched_for.add(hash((bytes(algorithm), problem)))
        return 0

    def _matmul(self, handle: int, matmul: int, *rest: int) -> None:
        alpha_at, a_at, a_layout, b_at, b_layout, beta_at, c_at, c_layout, d_at, d_layout = rest[:10]
        algorithm_at, workspace_at, workspace_bytes, stream = rest[10:]
        self.require_handle(handle)
        problem = self._read_problem(matmul, a_layout, b_layout, c_layout, d_layout)
        require(algorithm_at, "without an algorithm, every call would run the heuristic")
        algorithm = _Algorithm.from_address(algorithm_at)
        require(
            hash((bytes(algorithm), problem)) in self._vouched_for,
            "the algorithm was chosen for another problem, and not checked for this one",
        )
        require(workspace_bytes >= algorithm.workspace_bytes, "the workspace is smaller than the algorithm needs")
        scalar = _SCALARS[problem.scale_type]
        alpha, beta = scalar.from_address(alpha_at).value, scalar.from_address(beta_at).value

        a_alignment, b_alignment, c_alignment, d_alignment = algorithm.alignments
        d = problem.d.operand(d_at, d_alignment)
        inputs = {
            "A": problem.a.operand(a_at, a_alignment, problem.transpose_a),
            "B": problem.b.operand(b_at, b_alignment, problem.transpose_b),
        }
        if beta:
            inputs["C"] = problem.c.operand(c_at, c_alignment)
        if problem.epilogue & _BIAS:
            bias_at = _read(self._get_matmul, matmul, *_BIAS_POINTER)
            inputs["the bias"] = Operand(bias_at, d.dtype, (problem.d.rows, 1), (1, 0), algorithm.bias_alignment)
        workspace = Operand.workspace(workspace_at, workspace_bytes, _FULL_ALIGNMENT)
        in_place = (c_at, problem.c) == (d_at, problem.d)  # the one overlap that the library allows
        check_operands({name: inputs[name] for name in inputs if not (in_place and name == "C")}, d, workspace)

        tf32 = problem.compute_type == _COMPUTE_32F_FAST_TF32 and self.gpu.architecture >= 80
        self.enqueue(
            stream,
            "cublasLtMatmul",
            (problem, repr((alpha, beta)), tuple(inputs.values()), d, workspace),  # repr, as NaN differs from itself
            inputs=list(inputs.values()),
            output=d,
            workspace=workspace,
            compute=lambda: _multiply(d, inputs, alpha, beta, problem.epilogue, tf32),
        )

    def _read_problem(self, matmul: int, *layouts: int) -> _Problem:
        problem = _Problem(*self._read_operation(matmul), *map(self._read_layout, layouts))
        problem.check()
        return problem

    # A descriptor lies wholly in its opaque structure, so equal bytes spare the calls that read it.

    def _read_operation(self, matmul: int) -> tuple[int, ...]:
        state = ctypes.string_at(matmul, _MATMUL_BYTES)
        if state not in self._operations:
            self._operations[state] = tuple(_read(self._get_matmul, matmul, *each) for each in _MATMUL_ATTRIBUTES)
        return self._operations[state]

    def _read_layout(self, layout: int) -> _Layout:
        state = ctypes.string_at(layout, _LAYOUT_BYTES)
        if state not in self._layouts:
            fresh = _Layout(*(_read(self._get_layout, layout, *each) for each in _LAYOUT_ATTRIBUTES))
            fresh.check()
            self._layouts[state] = fresh
        return self._layouts[state]


def _read(getter: Any, descriptor: int, attribute: int, c_type: Any) -> int:
    value = c_type()
    status = getter(descriptor, attribute, ctypes.byref(value), ctypes.sizeof(value), ctypes.byref(c_size_t()))
    if status:
        raise LibraryMisuse(f"{getter.__name__} returned {status} for attribute {attribute}")
    return value.value


def _multiply(d: Operand, inputs: dict[str, Operand], alpha: float, beta: float, epilogue: int, tf32: bool) -> None:
    # The product of the transposes lies in memory as D does, so storing it is a plain copy.
    result = (inputs["B"].load(tf32=tf32).mT @ inputs["A"].load(tf32=tf32).mT).mT
    if alpha != 1:
        result *= alpha
    if beta:
        result = result + beta * inputs["C"].load()
    if epilogue & _BIAS:
        result += inputs["the bias"].load()
    if epilogue & _RELU:
        result = np.fmax(result, 0)  # NaN becomes 0, as users report of the real one
    if epilogue & _GELU:
        result = _gelu_tanh(result)
    d.array()[...] = result.astype(np.int64) if d.dtype == np.int32 else result  # an integer sum wraps


def _gelu_tanh(x: NDArray[Any]) -> NDArray[Any]:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
