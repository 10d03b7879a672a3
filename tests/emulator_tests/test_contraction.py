"""The emulator runs PTX and a card runs what ptxas makes of it, so ptxas may fuse no multiply and add of its own."""

import numpy as np
import pytest

from onnx_gpu.device import driver, nvrtc
from onnx_gpu.device.device import get_device
from onnx_gpu.providers.cuda.kernel_cache import compile_options
from tests.emulator import EmulatorFault
from tests.emulator_tests.harness import PRELUDE

pytestmark = pytest.mark.cuda

# Each PTX type's C type, and its constraint in inline assembly.
TYPES = {"f32": ("float", "f"), "f64": ("double", "d"), "f16": ("u16", "h")}


def product_less(ptx_type, rounding=""):
    c_type, constraint = TYPES[ptx_type]
    operands = f'"={constraint}"(y[0]) : "{constraint}"(x[0]), "{constraint}"(x[1]), "{constraint}"(x[2])'
    return f"""KERNEL probe({c_type} *y, const {c_type} *x) {{
      asm("{{.reg .{ptx_type} p; mul{rounding}.{ptx_type} p, %1, %2; sub{rounding}.{ptx_type} %0, p, %3;}}"
          : {operands});
    }}"""


def permissive_options(architecture):
    return [option for option in compile_options(architecture) if "fmad" not in option]


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("ptx_type", TYPES)
def test_ptxas_makes_the_code_that_it_would_if_each_rounding_were_named(ptx_type, architecture):
    def is_same_code(options):
        free, named = (nvrtc.compile_cubin(PRELUDE + product_less(ptx_type, each), options) for each in ("", ".rn"))
        return free == named

    assert is_same_code(compile_options(architecture))
    assert not is_same_code(permissive_options(architecture))


@pytest.mark.parametrize(("ptx_type", "dtype"), [("f32", np.float32), ("f64", np.float64), ("f16", np.float16)])
def test_a_product_less_its_rounded_self_is_zero(compute, ptx_type, dtype):
    third, y = dtype(1) / dtype(3), np.ones(1, dtype)
    compute(product_less(ptx_type), y, np.array([third, third, third * third]), threads=1)
    assert y[0] == 0


@pytest.mark.parametrize("ptx_type", TYPES)
def test_the_emulator_refuses_a_cubin_that_ptxas_was_free_to_fuse(emulator, ptx_type):
    def load(rounding):
        text = PRELUDE + product_less(ptx_type, rounding)
        with get_device().current():
            driver.load_kernel(nvrtc.compile_cubin(text, permissive_options(emulator.architecture)), "probe")

    load(".rn")
    with pytest.raises(EmulatorFault, match=f"may fuse a product into its sub.{ptx_type}"):
        load("")
