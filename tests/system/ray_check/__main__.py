"""`python -m tests.system.ray_check [PYTEST'S ARGUMENTS]`. It downloads packages, and keeps them in `build/`."""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
REQUIREMENTS = "--editable", ".[cuda12,ray]", "httpx", "psutil", "pytest"

# A network that has only loopback, and a process tree that ends with the check.
_NAMESPACES = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
_WITH_LOOPBACK = "sh", "-c", 'ip link set lo up && "$@"', "sh"


def make_environment():
    folder = REPOSITORY / "build" / "ray-check"
    python, stamp = folder / "bin" / "python", folder / "installed"
    wanted = repr((REQUIREMENTS, tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]))
    if not python.exists():
        venv.create(folder, with_pip=True)
    if not stamp.exists() or stamp.read_text() != wanted:
        subprocess.run([python, "-m", "pip", "--quiet", "install", *REQUIREMENTS], cwd=REPOSITORY, check=True)
        stamp.write_text(wanted)
    return python


def isolation():
    """What to put before a command. Ray's settings keep it on loopback too, but a new Ray may need new ones."""
    prefix = [*_NAMESPACES, *(["--map-root-user"] if os.geteuid() else []), *_WITH_LOOPBACK]
    try:
        subprocess.run([*prefix, "true"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        print("No network namespace can be made here, so only its settings keep Ray on loopback.", flush=True)
        return []
    return prefix


def main():
    checks = Path(__file__).with_name("checks.py")
    pytest = make_environment(), "-m", "pytest", checks, "-v", "-Wignore::DeprecationWarning", *sys.argv[1:]
    return subprocess.run([*isolation(), *pytest], cwd=REPOSITORY).returncode


if __name__ == "__main__":
    sys.exit(main())
