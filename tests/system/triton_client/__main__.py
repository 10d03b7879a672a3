"""`python -m tests.system.triton_client [cpu|cuda]`, in the test environment, after `make test-models`.

tritonclient pins ml_dtypes, so it is installed in an environment of its own, under `build/`.
"""

import argparse
import secrets
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.processes import REPOSITORY
from benchmarks.serve.server_process import running
from tests.models.catalog import MODELS, model_path, read_feeds
from tests.support import CPU, parse_model

REQUIREMENT = "tritonclient[http]==2.75.0"
REAL_MODELS = "minilm", "resnet50_dynamo"
SERVERS = {"cpu": "onnx_gpu", "cuda": "tests.system.triton_client.cuda_server"}
SMALL_MODELS = {
    "strings": "g (string[n, m] x) => (string[n, m] y) { y = Identity(x) }",
    "bfloat16": "g (bfloat16[n,m] x) => (bfloat16[n,m] y, bfloat16[n,m] twice) { y = Identity(x) twice = Add(x, x) }",
}
SECONDS = 1800  # the emulator is slow


def client_python():
    folder = REPOSITORY / "build" / "triton-client"
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != REQUIREMENT:
        venv.create(folder, clear=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "--quiet", "install", REQUIREMENT], check=True)
        stamp.write_text(REQUIREMENT)
    return python


def write_repository(root):
    for name in REAL_MODELS:
        (root / name).mkdir(parents=True)
        (root / name / "1").symlink_to(model_path(name).parent.absolute())
    for name, graph in SMALL_MODELS.items():
        (root / name / "1").mkdir(parents=True)
        onnx.save(parse_model(graph), root / name / "1" / "model.onnx")
        (root / name / "config.pbtxt").write_text("max_batch_size: 8 dynamic_batching {}")


def write_expectations(folder):
    """onnxruntime's answers, for the client to compare with."""
    for name in REAL_MODELS:
        oracle, feed = onnxruntime.InferenceSession(model_path(name), providers=[CPU]), read_feeds(name)[0]
        outputs = dict(zip([each.name for each in oracle.get_outputs()], oracle.run(None, feed), strict=True))
        np.savez(folder / f"{name}.inputs.npz", **feed)
        np.savez(folder / f"{name}.outputs.npz", **outputs)
        (folder / f"{name}.tolerance").write_text(str(MODELS[name].tolerance))


def check(provider, python, folder):
    flags = ["--host", "127.0.0.1", "--port", 0, "--provider", provider, "--model-control"]
    flags += ["--timeout-seconds", SECONDS, *(["--option", "use_tf32=0", "--no-warm-up"] if provider == "cuda" else [])]
    (token := folder / "token").write_text(secrets.token_hex())
    with running(SERVERS[provider], "serve", folder / "models", *flags, "--token-file", token) as server:
        command = [python, Path(__file__).with_name("client.py"), str(server.port), folder]
        status = subprocess.run(command, timeout=SECONDS).returncode
        print(server.log_path.read_text(), flush=True)
    return status


def main():
    parser = argparse.ArgumentParser("python -m tests.system.triton_client", description=__doc__)
    parser.add_argument("provider", nargs="?", choices=SERVERS, help="default: both")
    chosen = parser.parse_args().provider
    python, statuses = client_python(), {}
    with tempfile.TemporaryDirectory() as folder:
        write_repository(Path(folder, "models"))
        write_expectations(Path(folder))
        for provider in [chosen] if chosen else SERVERS:
            print(f"== {provider}", flush=True)
            statuses[provider] = check(provider, python, Path(folder))
    for provider, status in statuses.items():
        print(f"{provider:5} {'failed' if status else 'passed'}")
    return int(any(statuses.values()))


if __name__ == "__main__":
    sys.exit(main())
