"""A small Ray instance that talks to nothing but loopback, with two GPUs that exist only in Ray's books."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

import psutil

GPUS = 2
# For an actor's `runtime_env`.
EMULATED = {"env_vars": {"EMULATE_GPU": "1"}}


def prepare_worker():
    if os.environ.get("EMULATE_GPU"):
        import tests.emulator

        tests.emulator.install()


@contextlib.contextmanager
def local_ray():
    """Enter this before anything imports Ray, which reads some of the variables as it is imported."""
    with tempfile.TemporaryDirectory(prefix="ray") as home, mock.patch.dict(os.environ, _variables(home)):
        # Without this file Ray asks three clouds' metadata services where it is, even with usage reporting off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        import ray

        try:
            ray.init(
                "local",
                num_cpus=4,
                num_gpus=GPUS,
                object_store_memory=200 << 20,
                include_dashboard=False,
                runtime_env={"worker_process_setup_hook": f"{__name__}.prepare_worker"},
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
            )
            yield
        finally:
            started = psutil.Process().children(recursive=True)
            ray.shutdown()
            for process in psutil.wait_procs(started, timeout=20)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _variables(home):
    return {
        "HOME": home,
        "PYTHONPATH": str(Path(__file__).resolve().parents[3]),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(GPUS))),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name this holds on Linux, where Ray would swap 127.0.0.1 for the address that routes outside.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_worker_prestart": "0",
        # On a busy machine Ray's workers would starve at their low priority, and its proxy would start too late.
        "RAY_worker_niceness": "0",
        "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
        "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
    }
