"""Builds the models that are not there yet: `python -m tests.models.build [NAME...]`."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.models.catalog import MODELS, models_folder


def build(name: str) -> None:
    from tests.models.builders import speech, text, vision  # here, since --check runs without torch

    builder = (speech.BUILDERS | text.BUILDERS | vision.BUILDERS)[name]
    models_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=models_folder()) as scratch:
        folder = Path(scratch, name)
        folder.mkdir()
        for number, feed in enumerate(builder(folder / "model.onnx")):
            np.savez(folder / f"inputs_{number}.npz", **feed)
        folder.rename(models_folder() / name)  # so that a model is whole or absent


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.models.build", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(MODELS))
    parser.add_argument("--check", action="store_true", help="build nothing, and exit with 1 if any is missing")
    arguments = parser.parse_args()
    if not set(arguments.names) <= set(MODELS):
        parser.error(f"the models are {', '.join(MODELS)}")
    missing = [name for name in arguments.names if not (models_folder() / name).exists()]
    if arguments.check:
        return int(bool(missing))
    for name in missing:
        print(f"Building {name}", flush=True)
        build(name)
    return 0


if __name__ == "__main__":
    sys.exit(main())
