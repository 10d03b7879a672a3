"""Exports the originals and optimises them, in processes that have older releases over the builders' environment."""

import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.models.optimized.catalog import FORMS

# The fusions match how certain releases spell a model, and no one release suits them all. VAE's fails from numpy 2.4.
_HTTP = "requests==2.* urllib3==2.* certifi charset-normalizer"
_RELEASES = {
    f"transformers==4.36.2 tokenizers==0.15.2 huggingface-hub==0.20.3 {_HTTP}": ["gpt2"],
    "transformers==4.52.4 tokenizers==0.21.4 huggingface-hub==0.34.4 kernels==0.4.4 diffusers==0.33.1 numpy==2.3.* "
    f"importlib-metadata zipp {_HTTP}": [name for name in FORMS if name != "gpt2"],
}


def build_all(folder):
    for requirements, names in _RELEASES.items():
        with tempfile.TemporaryDirectory() as packages:
            install = [
                "pip",
                "install",
                "--quiet",
                "--no-compile",
                "--no-deps",
                "--target",
                packages,
                *requirements.split(),
            ]
            subprocess.run([sys.executable, "-m", *install], check=True)
            command = [sys.executable, "-W", "ignore", "-m", __name__, *(folder / name for name in names)]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # the optimiser reports each fusion
    from tests.models.optimized.architectures import EXPORTERS
    from tests.models.optimized.optimizers import write_forms

    for folder in map(Path, sys.argv[1:]):
        folder.mkdir()
        for number, feed in enumerate(EXPORTERS[folder.name](folder / "original.onnx")):
            np.savez(folder / f"inputs_{number}.npz", **feed)
        write_forms(folder)
