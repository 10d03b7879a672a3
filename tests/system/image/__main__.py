"""`python -m tests.system.image`. It downloads packages, and needs about 10 GB of disk while it runs."""

import argparse
import sys
import time
from pathlib import Path

import pytest

from tests.system.image.engines import find_engine


def main():
    parser = argparse.ArgumentParser(
        "python -m tests.system.image", description=__doc__, epilog="The rest goes to pytest."
    )
    parser.add_argument("--cuda", choices=["12", "13"], default="12")
    parser.add_argument("--base", help="the base image (default: the Dockerfile's, or with buildah a new Debian)")
    parser.add_argument("--keep", action="store_true", help="leave the image in place afterwards")
    parser.add_argument("--reuse", action="store_true", help="check the image that --keep left")
    options, for_pytest = parser.parse_known_args()
    engine = find_engine()
    try:
        if not options.reuse:
            started = time.monotonic()
            engine.build(options.cuda, options.base)
            print(f"{engine.name} built the image for CUDA {options.cuda} in {time.monotonic() - started:.0f} s.")
        return pytest.main([str(Path(__file__).with_name("checks.py")), "-v", "-rP", *for_pytest])
    finally:
        if not options.keep:
            engine.clean_up()


if __name__ == "__main__":
    sys.exit(main())
