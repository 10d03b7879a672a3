"""`python -m tests.system.clients [NAME...]`. It downloads packages and models, and keeps them in `build/`."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[3]


class Client(NamedTuple):
    requirements: str
    cuda_extra: str | None = None  # for a client that can ask for CUDA. torch brings CUDA 13's libraries
    replacements: str = ""  # installed over the others


CLIENTS = {
    "magika": Client("magika==1.0.3"),
    "fastembed": Client("fastembed==0.10.0", "cuda12"),
    "piper": Client("piper-tts==1.8.0 huggingface_hub", "cuda12"),
    "rapidocr": Client("rapidocr==3.10.0 pillow", "cuda12", "opencv-python-headless"),  # a server has no libGL
    "silero_vad": Client("silero-vad==6.3 torch"),
    "optimum": Client("optimum-onnx==0.1.0 torch", "cuda13"),
}


def environment_of(name, client):
    """With the client and the checkout installed, and the real onnxruntime removed."""
    folder = REPOSITORY / "build" / "clients" / name
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != repr(client):
        venv.create(folder, clear=True, with_pip=True)
        checkout = f".[{client.cuda_extra}]" if client.cuda_extra else "."
        steps = [["install", "--editable", checkout, *client.requirements.split()]]
        steps += [["install", "--force-reinstall", "--no-deps", each] for each in client.replacements.split()]
        for step in (*steps, ["uninstall", "--yes", "onnxruntime"]):
            subprocess.run([python, "-m", "pip", "--quiet", *step], cwd=REPOSITORY, check=True)
        stamp.write_text(repr(client))
    return python


def main():
    parser = argparse.ArgumentParser("python -m tests.system.clients", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"one of {', '.join(CLIENTS)} (default: all)")
    names = parser.parse_args().names or list(CLIENTS)
    if not set(names) <= set(CLIENTS):
        parser.error(f"the clients are {', '.join(CLIENTS)}")
    outcomes = {}
    for name in names:
        python, script = environment_of(name, CLIENTS[name]), Path(__file__).with_name("programs") / f"{name}_client.py"
        for device in ("cpu", "cuda") if CLIENTS[name].cuda_extra else ("cpu",):
            print(f"== {name} on {device}", flush=True)
            hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
            command = [python, "-m", "tests.system.clients.inside", script, f"--{device}"]
            outcomes[name, device] = subprocess.run(command, cwd=REPOSITORY, env=os.environ | hidden).returncode
    for (name, device), status in outcomes.items():
        print(f"{name:12} {device:5} {'failed' if status else 'passed'}")
    return int(any(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
