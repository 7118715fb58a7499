"""What runs before torch and the engine are imported."""

import os
import sys
import traceback


def start_with(variables: dict[str, str], withheld: list[str]) -> None:
    """Run this script again with these variables, since some are read only as Python starts."""
    folders = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    missing = [f"the variable {name}" for name in withheld if name not in os.environ]
    missing += [f"the folder {folder}" for folder in folders if not os.path.exists(folder)]
    if missing:
        print("This script needs", ", ".join(missing))
        sys.exit(125)
    if not variables.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | variables)
    sys.excepthook = cannot_tell


def cannot_tell(kind: type[BaseException], error: BaseException, trace: object) -> None:
    traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(125)
