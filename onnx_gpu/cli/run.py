"""`onnx-gpu run`."""

import enum
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from onnx_gpu.cli import report
from onnx_gpu.cli.input_files import read_inputs
from onnx_gpu.cli.output_files import check_destination, save_outputs
from onnx_gpu.cli.random_inputs import make_random_inputs
from onnx_gpu.errors import EPFail, InvalidArgument, OnnxGpuError
from onnx_gpu.provider import CPU, CUDA, provider_class
from onnx_gpu.session import InferenceSession


class ProviderChoice(enum.StrEnum):
    AUTO = "auto"
    CUDA = "cuda"
    CPU = "cpu"


def run(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.", show_default=False)],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]FILE",
            help="A .npy, .npz, .pb or .json file. Repeatable. Without any, the inputs are random.",
        ),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=2x16", help="The shape of a random input. Repeatable."),
    ] = None,
    provider: Annotated[
        ProviderChoice, typer.Option(help="Where to run: auto is CUDA where it works, and otherwise the CPU.")
    ] = ProviderChoice.AUTO,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the outputs in a .npz or .json file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Run a model once, and summarise its outputs."""
    if inputs and shapes:
        raise InvalidArgument("--shape is for random inputs, so it cannot go with --input")
    if output:
        check_destination(output)
    session = InferenceSession(model, providers=_providers_for(provider))
    if inputs:
        feed = read_inputs(inputs, session.get_inputs(), session.get_overridable_initializers())
        results = session.run(None, feed)
    else:
        feed = make_random_inputs(session.get_inputs(), shapes or [])
        results = _run_on_random_inputs(session, feed)
    outputs = {argument.name: value for argument, value in zip(session.get_outputs(), results, strict=True)}
    if output:
        save_outputs(output, outputs)

    explanation = session.explain()
    nodes = Counter(node["provider"] for node in explanation["nodes"])
    summary = report.Report(
        provider=next((name for name in session.get_providers() if nodes[name]), session.get_providers()[0]),
        nodes=dict(nodes),
        unavailable_providers=explanation["unavailable_providers"],
        random_inputs={} if inputs else {name: list(array.shape) for name, array in feed.items()},
        outputs=[report.summarise(argument, outputs[argument.name]) for argument in session.get_outputs()],
    )
    (report.print_json if as_json else report.print_text)(summary)


def _providers_for(choice: ProviderChoice) -> list[str] | None:
    if choice is ProviderChoice.AUTO:
        return None
    if choice is ProviderChoice.CPU:
        return [CPU]
    if reason := provider_class(CUDA).why_unavailable():
        raise EPFail(f"{CUDA} is not available: {reason}")
    return [CUDA]


def _run_on_random_inputs(session: InferenceSession, feed: dict[str, Any]) -> list[Any]:
    try:
        return session.run(None, feed)
    except OnnxGpuError as error:
        shapes = report.describe_shapes({name: array.shape for name, array in feed.items()})
        advice = f"The inputs were random: {shapes}. Set other sizes with --shape, or give real inputs with --input."
        raise type(error)(f"{error.reason}\n{advice}") from error
