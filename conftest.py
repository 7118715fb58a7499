"""What the tests and the suites of this repository share."""

import pytest

from llm_parity.pytest_plugin import OPTIONS

pytest_plugins = ["pytester"]


def pytest_addoption(parser):
    """The engine options also go by the names that `parity check` has for them."""
    for name in ("engine", "engine-python", "engine-arg", "engine-env", "served-model", "no-install", "require"):
        parser.getgroup("llm-parity").addoption(f"--{name}", dest=f"parity_{name.replace('-', '_')}", **OPTIONS[name])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, one process runs the engines, one at a time, and another all other tests."""
    for item in items:
        has_engine = item.get_closest_marker("engine") or item.path.is_relative_to(item.config.rootpath / "suites")
        item.add_marker(pytest.mark.xdist_group("engine" if has_engine else "plain"))
