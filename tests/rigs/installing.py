import os
import re
import subprocess
import sys

from uv import find_uv_bin

from llm_parity.system import cache
from tests.needs import program


def uv(*arguments):
    index = {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    command = [find_uv_bin(), *map(str, arguments)]
    ran = subprocess.run(command, env=index | os.environ, cwd="/", capture_output=True, text=True, timeout=1800)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def packages_in(environment):
    return next(environment.glob("lib/python3*/site-packages"))


def newest_release():
    return re.match(r"vllm \((.+)\)", uv("tool", "run", "pip", "index", "versions", "vllm"))[1]


def install_wheel(version, folder):
    """The makers' wheel for GPUs, without what it depends on."""
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", folder, f"vllm=={version}")


def source_of(version):
    return cache.entry("engines", f"source-vllm-{version}", lambda folder: install_wheel(version, folder))


def conda_environment(name, *packages):
    """From conda-forge. It is built in its place, since conda's files hold their own path."""
    folder = cache.area("engines") / name
    if not (folder / "ready").exists():
        create = [program("micromamba"), "create", "--yes", "--quiet", "--override-channels", "-c", "conda-forge"]
        subprocess.run([*create, "--prefix", folder, *packages], check=True, timeout=1800, stdout=subprocess.DEVNULL)
        (folder / "ready").touch()
    return folder
