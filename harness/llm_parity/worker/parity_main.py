"""Starts the worker for the engine that the first argument names."""

import sys

from parity_toolchain import put_own_programs_on_path
from parity_worker.main import main

if __name__ == "__main__":
    put_own_programs_on_path()
    main(sys.argv[1])
