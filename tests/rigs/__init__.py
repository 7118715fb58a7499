"""Environments in which releases of vLLM run on a CPU, though the package index has no CPU build that installs.

`python -m tests.rigs VERSION` builds one in the cache, and prints the interpreter to give to --engine-python.
"""

from tests.rigs.newer import newer_release
from tests.rigs.older import OLD_RELEASES, older_release


def python_of(version):
    return str((older_release if version in OLD_RELEASES else newer_release)(version) / "bin" / "python")
