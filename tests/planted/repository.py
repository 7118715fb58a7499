"""A small git repository whose commits change a vLLM plugin."""

import shutil
import subprocess
import sys

from tests.planted import SITE


class Repository:
    build = f"{sys.executable} -c 'import planted_faults'"

    def __init__(self, folder):
        self.folder = shutil.copytree(SITE, folder, ignore=shutil.ignore_patterns("__pycache__"))
        (folder / ".gitignore").write_text("__pycache__\n")
        self.git("init")

    def git(self, *arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", self.folder, *author, *arguments], text=True).strip()

    def commit(self, *faults, builds=True):
        source = (SITE / "planted_faults.py").read_text().replace("DEFAULT = []", f"DEFAULT = {list(faults)!r}")
        (self.folder / "planted_faults.py").write_text(source if builds else "this is not Python")
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message", "Change the plugin")
        return self.git("rev-parse", "HEAD")
