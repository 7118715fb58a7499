"""In this repository, the engine options also go by the names that `parity check` has for them."""

from llm_parity.pytest_plugin import OPTIONS

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    for name in ("engine", "engine-python", "engine-arg", "engine-env", "served-model", "no-install", "require"):
        parser.getgroup("llm-parity").addoption(f"--{name}", dest=f"parity_{name.replace('-', '_')}", **OPTIONS[name])
