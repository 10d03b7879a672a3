"""Builds and runs the image with Docker, or with buildah where there is no Docker engine."""

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[3]
FOLDER = REPOSITORY / "build" / "image-check"
IMAGE = "onnx-gpu-check"
BUILT_IMAGE = f"{IMAGE}-built"  # with a model, and its plans and kernels

_PIP_SETTINGS = {"PIP_INDEX_URL": "index-url", "PIP_EXTRA_INDEX_URL": "extra-index-url", "PIP_PROXY": "proxy"}


def find_engine():
    if shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True).returncode == 0:
        return Docker()
    if shutil.which("buildah") and shutil.which("debootstrap") and os.geteuid() == 0:
        return Buildah()
    raise SystemExit("This needs a Docker engine; or else root, buildah and debootstrap.")


class Docker:
    name = "Docker"
    _cache_volume = f"{IMAGE}-cache"

    def build(self, cuda, base):
        with _build_arguments(cuda, base) as arguments:
            subprocess.run(["docker", "build", *arguments], check=True)

    def build_with_model(self, folder, shapes):
        subprocess.run(["docker", "build", *_arguments_with_model(IMAGE, folder, shapes)], check=True)

    def command_read_only(self, *arguments, variables, mounts):
        """Python, in the image that has a model."""
        options = "--read-only", "--tmpfs=/tmp", "--entrypoint=python", *_run_options(None, variables, mounts)
        return ["docker", "run", "--rm", *options, BUILT_IMAGE, *arguments]

    def config(self):
        return json.loads(_output("docker", "image", "inspect", IMAGE))[0]["Config"]

    def command(self, *arguments, entrypoint=None, user=None, variables=None, mounts=None, port=None):
        """What `docker run` would do. `port` is one that the container listens on, to be reached on loopback."""
        options = _run_options(user, variables, {"/cache": self._cache_volume, **(mounts or {})})
        if entrypoint:
            options += ["--entrypoint", entrypoint]
        if port:
            options += ["--name", f"{IMAGE}-{port}", "--publish", f"127.0.0.1:{port}:{port}"]
        return ["docker", "run", "--rm", *options, IMAGE, *arguments]

    def command_beside(self, port, arguments, variables):
        """Runs where the container that has `port` is, as its health check does."""
        return ["docker", "exec", f"{IMAGE}-{port}", *arguments]

    def terminate(self, process):
        """Sends SIGTERM to the program that `process`, which runs a `command`, has started."""
        process.terminate()

    def clean_up(self):
        subprocess.run(["docker", "image", "rm", "--force", BUILT_IMAGE, IMAGE], capture_output=True)
        subprocess.run(["docker", "volume", "rm", "--force", self._cache_volume], capture_output=True)


class Buildah:
    """Needs no daemon and no overlay file system. Its containers share the host's network, and their files too."""

    name = "buildah"
    _storage = FOLDER / "storage"
    _buildah = "buildah", "--storage-driver=vfs", f"--root={_storage}/root", f"--runroot={_storage}/run"
    _container = f"{IMAGE}-container"

    def build(self, cuda, base):
        self.clean_up()
        with _build_arguments(cuda, base or self._make_base()) as arguments:
            # The OCI format has no health check.
            subprocess.run([*self._buildah, "bud", "--isolation=chroot", "--format=docker", *arguments], check=True)
        _output(*self._buildah, "from", "--pull-never", "--name", self._container, IMAGE)
        self._restore_volume_mode()

    def build_with_model(self, folder, shapes):
        arguments = _arguments_with_model(f"localhost/{IMAGE}", folder, shapes)
        subprocess.run([*self._buildah, "bud", "--isolation=chroot", "--format=docker", *arguments], check=True)

    def command_read_only(self, *arguments, variables, mounts):
        """buildah cannot make the root read-only, so the user's home is mounted over itself."""
        container = _output(*self._buildah, "from", "--pull-never", BUILT_IMAGE).strip()
        home = Path(_output(*self._buildah, "mount", container).strip(), "home/onnx")
        options = _run_options(None, variables, {"/home/onnx:ro": home, **mounts})
        return [*self._buildah, "run", "--isolation=chroot", *options, container, "--", "python", *arguments]

    def config(self):
        return json.loads(_output(*self._buildah, "inspect", "--type=image", IMAGE))["Docker"]["config"]

    def command(self, *arguments, entrypoint=None, user=None, variables=None, mounts=None, port=None):
        if port:
            variables = {**variables, "ONNX_GPU_HTTP_HOST": "127.0.0.1"}
        if entrypoint:
            program = [entrypoint, *arguments]
        else:  # `buildah run` ignores the image's own
            config = self.config()
            program = [*config["Entrypoint"], *(arguments or config["Cmd"])]
        options = _run_options(user, variables, mounts)
        return [*self._buildah, "run", "--isolation=chroot", *options, self._container, "--", *program]

    def command_beside(self, port, arguments, variables):
        return self.command(*arguments[1:], entrypoint=arguments[0], variables=variables)

    def terminate(self, process):
        """buildah would turn the signal into SIGKILL, so it goes past buildah's own processes."""
        pid = process.pid
        while children := subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True).stdout.split():
            pid = int(children[0])
        os.kill(pid, signal.SIGTERM)

    def clean_up(self):
        if self._storage.exists():
            shutil.rmtree(self._storage)

    def _restore_volume_mode(self):
        """Docker gives a new volume the mode of the image's folder. buildah drops the sticky bit."""
        folder = Path(_output(*self._buildah, "mount", self._container).strip(), "cache")
        _output(*self.command(f"{stat.S_IMODE(folder.stat().st_mode):o}", "/cache", entrypoint="chmod", user="0"))

    def _make_base(self):
        """Debian with Python, for machines that reach a package mirror but no image registry."""
        root = FOLDER / "debian"
        if not root.exists():
            unfinished = FOLDER / "debian.partial"
            shutil.rmtree(unfinished, ignore_errors=True)
            FOLDER.mkdir(parents=True, exist_ok=True)
            packages, mirror = "--include=python3,python3-venv,ca-certificates", os.environ.get("DEBIAN_MIRROR", "")
            _output("debootstrap", "--variant=minbase", packages, "bookworm", unfinished, *mirror.split())
            for leftover in "var/cache/apt/archives", "var/lib/apt/lists":
                shutil.rmtree(unfinished / leftover)
            (unfinished / "etc/apt/sources.list").write_text("")  # it names the mirror
            unfinished.rename(root)
        container = _output(*self._buildah, "from", "scratch").strip()
        _output(*self._buildah, "add", container, root, "/")
        _output(*self._buildah, "config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        _output(*self._buildah, "commit", "--rm", "--format=docker", container, f"{IMAGE}-base")
        return f"localhost/{IMAGE}-base"


@contextlib.contextmanager
def _build_arguments(cuda, base):
    """The build uses the index and the certificates that pip's variables name here."""
    arguments = ["--file", REPOSITORY / "docker" / "Dockerfile", "--tag", IMAGE, "--build-arg", f"CUDA={cuda}"]
    if base:
        arguments += ["--build-arg", f"BASE={base}"]
    if certificates := os.environ.get("PIP_CERT"):
        arguments += ["--secret", f"id=certificates,src={certificates}"]
    settings = [f"{key} = {os.environ[name]}" for name, key in _PIP_SETTINGS.items() if name in os.environ]
    with tempfile.NamedTemporaryFile("w") as pip_conf:
        print("[global]", *settings, sep="\n", file=pip_conf, flush=True)
        yield [*arguments, "--secret", f"id=pip.conf,src={pip_conf.name}", REPOSITORY]


def _arguments_with_model(image, folder, shapes):
    settings = f"--build-arg=IMAGE={image}", f"--build-arg=SHAPES={shapes}"
    return "--file", REPOSITORY / "docker" / "built.Dockerfile", "--tag", BUILT_IMAGE, *settings, folder


def _run_options(user, variables, mounts):
    options = [f"--user={user}"] if user else []
    options += [f"--env={name}={value}" for name, value in (variables or {}).items()]
    return options + [f"--volume={source}:{target}" for target, source in (mounts or {}).items()]


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
