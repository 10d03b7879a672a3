"""`OrtValue`, `OrtDevice` and `IOBinding`: beside onnxruntime's on the CPU, and with another library's GPU memory."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnx_gpu
from onnx_gpu import DeviceTensor, InvalidArgument, OrtDevice, OrtValue
from onnx_gpu.ir.types import numpy_dtype
from onnx_gpu.session.ort_value import wrapped
from tests.device.other_library import Library, Memory
from tests.support import CPU, CUDA, assert_same, open_session, parse_model, random_array

onnxruntime = pytest.importorskip("onnxruntime")

X = random_array((2, 3))
MODEL = parse_model("""
    g (float[N, 3] x) => (float[N, 3] y, float total, seq(float[N, 3]) both) {
        y = Neg (x)
        total = ReduceSum <keepdims = 0> (x)
        both = SequenceConstruct (x, y)
    }""").SerializeToString()

each_runtime = pytest.mark.parametrize("runtime", [onnx_gpu, onnxruntime], ids=["ours", "onnxruntime"])


@pytest.fixture(params=["onnxruntime", CPU, pytest.param(CUDA, marks=pytest.mark.cuda)])
def runtime_and_session(request):
    if request.param == "onnxruntime":
        return onnxruntime, onnxruntime.InferenceSession(MODEL, providers=[CPU])
    return onnx_gpu, open_session(MODEL, request.param)


@each_runtime
def test_a_value_on_the_cpu_shares_its_array(runtime):
    array = X.copy()
    value = runtime.OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", TensorProto.FLOAT)
    assert (value.device_name(), value.data_ptr(), value.tensor_size_in_bytes()) == ("cpu", array.ctypes.data, 24)
    assert (value.has_value(), value.is_tensor()) == (True, True)
    assert (value.is_sparse_tensor(), value.is_tensor_sequence()) == (False, False)
    value.update_inplace(X.T)
    assert_same([array, value.numpy(), np.asarray(value)], [X.T.reshape(2, 3)] * 3)
    value.update_inplace(runtime.OrtValue.ortvalue_from_numpy(X))
    assert_same(array, X)
    assert np.from_dlpack(value).ctypes.data == runtime.OrtValue.from_dlpack(array).data_ptr() == array.ctypes.data


@each_runtime
@pytest.mark.parametrize(
    ("element_type", "name"), [(np.longlong, "int64"), (bool, "bool"), (TensorProto.BFLOAT16, "bfloat16")]
)
def test_an_element_type_is_numpys_or_a_number(runtime, element_type, name):
    value = runtime.OrtValue.ortvalue_from_shape_and_type([2, 0], element_type)
    assert (value.shape(), value.data_type()) == ([2, 0], f"tensor({name})")


@pytest.mark.parametrize("code", [TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.BOOL, TensorProto.INT32])
@pytest.mark.parametrize(("maker", "taker"), [(onnx_gpu, onnxruntime), (onnxruntime, onnx_gpu)])
def test_dlpack_goes_both_ways_between_the_runtimes(code, maker, taker):
    bits = np.ones((2, 3), f"u{numpy_dtype(code).itemsize}")
    taken = taker.OrtValue.from_dlpack(maker.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, code))
    assert (taken.element_type(), taken.shape(), taken.data_ptr()) == (code, [2, 3], bits.ctypes.data)


@pytest.mark.parametrize("arguments", [("cpu", 0), ("cuda", 1), ("gpu", 1, 0x10DE)])
def test_devices_are_numbered_as_in_onnxruntime(arguments):
    ours, theirs = OrtDevice.make(*arguments), onnxruntime.OrtDevice.make(*arguments)
    for method in ("device_id", "device_type", "device_vendor_id", "device_mem_type"):
        assert getattr(ours, method)() == getattr(theirs, method)()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: OrtValue.ortvalue_from_numpy(X, "dml"), "'cpu' or 'cuda', not 'dml'"),
        (lambda: OrtValue.ortvalue_from_numpy(np.array(["text"])), "strings"),
        (lambda: OrtValue.ortvalue_from_shape_and_type([1], 999), "999 is not"),
        (lambda: OrtValue.ortvalue_from_numpy_with_onnx_type(X, TensorProto.BFLOAT16), "cannot be viewed as bfloat16"),
        (lambda: OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.int8), TensorProto.INT4), "packed int4"),
        (lambda: OrtValue.from_dlpack(X.T), "not contiguous"),
        (lambda: OrtValue.ortvalue_from_numpy(X).update_inplace(X[:1]), r"from a float32 one of shape \[1, 3\]"),
        (lambda: OrtValue.ortvalue_from_numpy(X).update_inplace(X.view(np.int32)), "from a int32 one"),
        (lambda: wrapped([X]).numpy(), "holds a list"),
    ],
)
def test_mistakes_with_values(mistake, message):
    with pytest.raises(InvalidArgument, match=message):
        mistake()


def test_values_that_are_no_tensors():
    assert wrapped([{"a": 0.5}]).data_type() == "seq(map(string,tensor(float)))"
    assert not wrapped(None).has_value()


def test_host_memory_is_read_and_written_in_place(runtime_and_session):
    runtime, session = runtime_and_session
    binding, x, y, total = runtime.IOBinding(session), X.copy(), np.zeros(6, np.float32), np.zeros(1, np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, (2, 3), y.ctypes.data)
    binding.bind_ortvalue_output("total", runtime.OrtValue.ortvalue_from_numpy(total))
    for _ in range(3):
        x += 1
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert_same([y, total], [-x.ravel(), x.sum().reshape(1)])
    assert binding.get_outputs()[0].data_ptr() == y.ctypes.data


def test_fresh_outputs_come_in_the_order_of_binding(runtime_and_session):
    runtime, session = runtime_and_session
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("both")
    binding.bind_output("y")
    assert [each.has_value() for each in binding.get_outputs()] == [False, False]
    session.run_with_iobinding(binding)
    both, y = binding.get_outputs()
    assert (both.is_tensor_sequence(), both.data_type(), y.device_name()) == (True, "seq(tensor(float))", "cpu")
    assert_same(binding.copy_outputs_to_cpu(), [[X, -X], -X])

    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", runtime.OrtValue.ortvalue_from_numpy(X[:1]))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_same([y.numpy(), *binding.copy_outputs_to_cpu()], [-X, -X[:1]])
    assert_same(session.run(["y"], {"x": y}), [X])


@pytest.mark.parametrize("shape", [(1, 3), (6,), (3, 2)])
def test_a_host_buffer_of_the_wrong_shape_is_left_alone(runtime_and_session, shape):
    runtime, session = runtime_and_session
    binding, y = session.io_binding(), np.zeros(6, np.float32)
    binding.bind_cpu_input("x", X)
    with pytest.raises(InvalidArgument if runtime is onnx_gpu else RuntimeError, match=r"(?i)shape|rank|dimension"):
        binding.bind_output("y", "cpu", 0, np.float32, shape, y.ctypes.data)
        session.run_with_iobinding(binding)
    assert not y.any()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda binding: binding.bind_cpu_input("q", X), "no input 'q'"),
        (lambda binding: binding.bind_output("q"), "no output 'q'"),
        (lambda binding: binding.bind_output("y", "cuda"), "the session is on the CPU"),
        (lambda binding: binding.bind_input("x", "cpu", 0, np.float32, [2, 3], 0), "buffer_ptr is 0"),
        (lambda binding: binding.bind_output("y", "cpu", 0, np.int32, [2, 3], X.ctypes.data), "memory of int32"),
        (lambda binding: binding.bind_ortvalue_output("y", wrapped(np.broadcast_to(X, X.shape))), "read-only"),
        (lambda binding: binding._session.run_with_iobinding(binding), "no output is bound"),
    ],
)
def test_mistakes_in_binding(mistake, message):
    with pytest.raises(InvalidArgument, match=message):
        mistake(open_session(MODEL, CPU).io_binding())


@pytest.mark.cuda
def test_a_value_on_a_gpu(default_library):
    value = OrtValue.ortvalue_from_numpy(X.astype(ml_dtypes.bfloat16), "cuda")
    assert (value.device_name(), value.data_type(), value.__dlpack_device__()) == ("cuda", "tensor(bfloat16)", (2, 0))
    assert_same(default_library.queue_read_of(value)(), X.astype(ml_dtypes.bfloat16))

    array = default_library.array(X)
    value = OrtValue.from_dlpack(array)
    default_library.queue_write(array.address, X + 1)
    assert_same(value.numpy(), X + 1)
    for data, want in [(X + 2, X + 2), (OrtValue.ortvalue_from_numpy(X + 3, "cuda"), X + 3), (value, X + 3)]:
        value.update_inplace(data)
        assert_same(array.read(), want)
    assert open_session(MODEL, CUDA).run(["y"], {"x": value}, out={"y": value})[0] is value
    assert_same(array.read(), -(X + 3))


def bind_by_address(session, x, y):
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.address)
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.address)
    return binding


@pytest.mark.cuda
@pytest.mark.parametrize("in_place", [False, True])
def test_each_run_follows_the_default_stream(default_library, in_place):
    session, x = open_session(MODEL, CUDA), default_library.array(X)
    y = x if in_place else default_library.array(X)
    binding = bind_by_address(session, x, y)
    for step in range(3):
        default_library.queue_write(x.address, X + step)
        session.run_with_iobinding(binding)
        assert_same(y.read(), -(X + step))


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["synchronize_inputs", "user_compute_stream"])
def test_a_producer_on_another_stream(idle_device, how):
    library = Library()
    session = open_session(MODEL, CUDA, **({how: str(library.stream)} if how == "user_compute_stream" else {}))
    x, y = library.array(X), library.array(X)
    binding = bind_by_address(session, x, y)
    if how == "synchronize_inputs":
        binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    assert_same([DeviceTensor.from_pointer(y.address, y.shape, y.dtype).numpy(), y.read()], [-X, -X])
    del session, binding
    library.close()


@pytest.mark.cuda
def test_synchronize_outputs_ends_a_run_that_did_not_wait(idle_device):
    library, options = Library(), onnx_gpu.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session, x, y = open_session(MODEL, CUDA, user_compute_stream=str(library.stream)), *map(library.array, (X, X))
    binding = bind_by_address(session, x, y)
    session.run_with_iobinding(binding, options)
    binding.synchronize_outputs()
    assert_same(DeviceTensor.from_pointer(y.address, y.shape, y.dtype).numpy(), -X)
    del session, binding
    library.close()


@pytest.mark.cuda
def test_outputs_go_to_the_device_that_each_asks_for(default_library):
    session, total = open_session(MODEL, CUDA), np.zeros(1, np.float32)
    binding, x = session.io_binding(), default_library.array(X)
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.address)
    binding.bind_output("y", "cuda")
    binding.bind_output("both")
    binding.bind_output("total", "cpu", 0, np.float32, [1], total.ctypes.data)
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].device_name() == "cuda"
    assert_same(binding.copy_outputs_to_cpu(), [-X, [X, -X], X.sum().reshape(1)])


@pytest.mark.cuda
def test_a_small_buffer_is_left_alone_where_the_host_drives_the_last_step(default_library):
    session, x, small = open_session(MODEL, CUDA), default_library.array(X), default_library.array(X[:1])
    with pytest.raises(InvalidArgument, match=r"has shape \[1, 3\], but the output has shape \[2, 3\]"):
        session.run_with_iobinding(bind_by_address(session, x, small))
    assert_same(small.read(), X[:1])


@pytest.mark.cuda
def test_an_empty_tensor_may_have_any_address():
    session = open_session(MODEL, CUDA)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [0, 3], X.ctypes.data)
    binding.bind_output("y", "cuda", 0, np.float32, [0, 3], 0)
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), [X[:0]])


@pytest.mark.cuda
def test_wrong_gpu_memory_is_refused_before_anything_is_launched(emulator, default_library):
    emulator.device_count = 2
    session = open_session(parse_model("g (float[N, 3] x) => (float[N, 3] y) { y = Neg (x) }"), CUDA)
    x, small = default_library.array(X), default_library.array(X[:1])
    binding, other, submissions = bind_by_address(session, x, small), Memory(24, device_id=1), emulator.submissions
    with pytest.raises(InvalidArgument, match=r"has shape \[1, 3\], but the output has shape \[2, 3\]"):
        session.run_with_iobinding(binding)
    for device_id, address, message in [
        (0, X.ctypes.data, "not GPU memory"),
        (0, other.address, "on GPU 1, but the session is on GPU 0"),
        (1, other.address, "on GPU 1, but the session is on GPU 0"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            binding.bind_input("x", "cuda", device_id, np.float32, X.shape, address)
    assert emulator.submissions == submissions
