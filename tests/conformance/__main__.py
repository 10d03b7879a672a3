"""Maintains a provider's expected failures for the installed onnx.

python -m tests.conformance prune cpu     drop the lines whose cases now pass, or no longer exist
python -m tests.conformance write cuda    write the first list; then fill in the reasons that it lacks
"""

import argparse
import os
import sys

from tests.conformance.failure_lists import PROVIDERS, describe, exact_path, listed_name, nearest_path, read_expected
from tests.conformance.suites import LIGHT_MODELS, case_names, run_case
from tests.emulator import install
from tests.emulator.cache import TEST_CACHE


def prune(provider: str) -> None:
    path = exact_path(provider)
    if not path.exists():
        sys.exit(f"there is no {path.name} to prune; use `write`")
    known = set(case_names())
    dropped = {name for name in read_expected(path) if name not in known or _failure(name, provider) is None}
    path.write_text("".join(line for line in path.read_text().splitlines(True) if listed_name(line) not in dropped))
    print(*sorted(dropped), f"dropped {len(dropped)} lines from {path.name}", sep="\n")


def write(provider: str) -> None:
    path = exact_path(provider)
    if path.exists():
        sys.exit(f"{path.name} exists, and may only shrink; use `prune`")
    known = read_expected(nearest_path("cpu")) | read_expected(nearest_path(provider))
    names = [name for name in case_names() if not name.startswith(f"{LIGHT_MODELS}/")]
    lines = []
    for name in names:
        if failure := _failure(name, provider):
            lines.append(f"{name} | {failure} | {known[name].reason if name in known else ''}\n")
            print(name, failure, flush=True)
    path.write_text("".join(lines))
    print(f"{len(names) - len(lines)} of {len(names)} cases pass; the rest are in {path.name}")


def _failure(name: str, provider: str) -> str | None:
    try:
        run_case(name, PROVIDERS[provider])
    except Exception as error:
        return describe(error)
    return None


def _use_a_gpu() -> None:
    from onnx_gpu.device.device import why_cuda_is_unusable

    os.environ.setdefault("ONNX_GPU_CACHE_DIR", str(TEST_CACHE))
    if why_cuda_is_unusable() is not None:
        install()


def main() -> None:
    commands = {"prune": prune, "write": write}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("provider", choices=PROVIDERS)
    arguments = parser.parse_args()
    if arguments.provider == "cuda":
        _use_a_gpu()
    commands[arguments.command](arguments.provider)


if __name__ == "__main__":
    main()
