"""The command's arguments, and its report."""

import dataclasses
import platform
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from onnx_gpu._version import __version__
from onnx_gpu.cli import arguments
from onnx_gpu.cli.doctor.diagnosis import Finding, diagnose
from onnx_gpu.cli.doctor.families import families
from onnx_gpu.cli.doctor.installation import Installation, inspect_installation
from onnx_gpu.cli.doctor.self_test import Outcome, check_family
from onnx_gpu.device.device import get_device
from onnx_gpu.tools import terminal


def doctor(
    device: Annotated[int, typer.Option(min=0, help="The GPU to test.")] = 0,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the self-test.")] = False,
    as_json: arguments.AsJson = False,
) -> None:
    """Check the driver and the libraries, say what to install, and test the kernels. Exits with 1 on a problem."""
    with terminal.progress_bar() as show:
        show("Looking for the driver and the libraries", None)
        found = inspect_installation()
    findings = diagnose(found)
    if not as_json:
        _print_installation(found, findings)
        sys.stdout.flush()  # a broken library may end the process during the self-test
    outcomes = [] if quick or found.why_cuda_is_unusable else _self_test(device)
    is_healthy = all(each.severity != "problem" for each in findings) and all(
        each.status == "passed" for each in outcomes
    )
    if as_json:
        terminal.print_json(
            {
                "healthy": is_healthy,
                "onnx_gpu": __version__,
                "python": platform.python_version(),
                **dataclasses.asdict(found),
                "findings": list(map(dataclasses.asdict, findings)),
                "self_test": list(map(dataclasses.asdict, outcomes)),
            }
        )
    else:
        _print_verdict(found, outcomes, is_healthy)
    raise typer.Exit(0 if is_healthy else 1)


def _self_test(device_id: int) -> list[Outcome]:
    get_device(device_id)  # a wrong number is one error, and not one for each family
    outcomes, models = [], families()
    with terminal.progress_bar() as show:
        for position, family in enumerate(models):
            show("Testing the kernels", position / len(models))
            outcomes.append(check_family(family, device_id))
    return outcomes


def _print_installation(found: Installation, findings: Sequence[Finding]) -> None:
    terminal.say(f"onnx-gpu {__version__} on Python {platform.python_version()}, {platform.platform(terse=True)}")
    terminal.say("")
    rows = [["driver", f"for CUDA {found.driver_cuda}" if found.driver_cuda else "not found"]]
    for gpu in found.gpus:
        free = "" if gpu.free_memory_bytes is None else f", {terminal.byte_size(gpu.free_memory_bytes)} free"
        capability = "".join(map(str, gpu.compute_capability))
        size = terminal.byte_size(gpu.total_memory_bytes)
        rows.append([f"GPU {gpu.device_id}", f"{gpu.name}, sm_{capability}, {size}{free}"])
    no_cupy = "cannot be imported" if found.cupy_error else "not installed"
    rows.append(["CuPy", f"for CUDA {found.cupy_cuda}" if found.cupy_cuda else no_cupy])
    for name, library in found.libraries.items():
        state = "cannot be used" if library.error else f"{library.version} for CUDA {library.cuda}, {library.path}"
        rows.append([name, state])
    terminal.print_table(["component", "found"], rows)
    terminal.say("")
    terminal.print_table(["package", "version"], found.packages.items())
    for finding in findings:
        terminal.say("")
        for line in f"{finding.severity.capitalize()}: {finding.text}".splitlines():
            terminal.say(line)
        if finding.fix:
            terminal.say(f"  Fix: {finding.fix}")


def _print_verdict(found: Installation, outcomes: Sequence[Outcome], is_healthy: bool) -> None:
    terminal.say("")
    if outcomes:
        terminal.print_table(["self-test", "result", ""], map(dataclasses.astuple, outcomes))
        terminal.say("")
    if found.why_cuda_is_unusable:
        terminal.say("CUDA cannot be used, so models run on the CPU provider, and the kernels were not tested.")
    elif is_healthy:
        terminal.say("CUDA works." if outcomes else "No problem was found. The kernels were not tested.")
    else:
        terminal.say("CUDA starts, but has the problems above.")
