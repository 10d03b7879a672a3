"""`onnx-gpu exec`: runs a Python program with onnx_gpu in place of onnxruntime."""

import os
import sys
from typing import Annotated

import typer

from onnx_gpu.compat import environment_for_children
from onnx_gpu.errors import InvalidArgument


def exec_(
    program: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT [ARGS]...", help="What you would write after `python`, such as `-m MODULE`."),
    ],
) -> None:
    """Run a Python program, and its Python child processes, with `import onnxruntime` giving onnx_gpu."""
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise InvalidArgument(f"there is no script {program[0]!r}; to run a module, write `-m MODULE`")
    # In place of this process, so that signals, standard streams and the exit status are the program's own.
    os.execve(sys.executable, [sys.executable, *program], environment_for_children())
