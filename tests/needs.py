"""Programs that some tests need. Without one a test skips, and in CI it fails."""

import os
import shutil

import pytest


def lacking(what):
    message = f"{what} is not installed. `make tools` gets it, or says how."
    pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


def program(name):
    return shutil.which(name) or lacking(name)
