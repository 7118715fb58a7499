"""Finds the release or the commit at which a fault came or went."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from llm_parity.bisect.search import boundary
from llm_parity.bisect.trials import Trials
from llm_parity.engines.registry import at_release, releases_of
from llm_parity.engines.servers.command import words_of
from llm_parity.errors import InputError, SetupError
from llm_parity.records.bisection import Boundary, TrialOutcome
from llm_parity.records.case import Case
from llm_parity.system import cache, processes

_BUILD_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Versions:
    names: list[str]

    @classmethod
    def between(cls, span: str, case: Case) -> "Versions":
        try:
            first, last = sorted(Version(part.strip()) for part in span.split(".."))
        except (ValueError, InvalidVersion):
            raise InputError(f"--versions {span} is not a range. Write it as 0.27.1..0.32.0.") from None
        names = [str(release) for release in releases_of(case) if first <= release <= last]
        if len(names) < 2:
            raise InputError(f"The package index has {len(names)} releases from {first} to {last}. Widen the range.")
        return cls(names)

    @contextlib.contextmanager
    def trying(self, trials: Trials, case: Case) -> Iterator[Callable[[str], TrialOutcome]]:
        yield lambda name: trials.run("versions", name, at_release(case, name))


def _git(repo: Path, *arguments: str) -> str:
    code, output = processes.run(["git", "-C", str(repo), *arguments], timeout=3600)
    if code:
        raise InputError(f"git {arguments[0]} failed in {repo}: {output.strip()[-300:]}")
    return output.strip()


@dataclass(frozen=True)
class Commits:
    names: list[str]
    repo: Path
    build: str | None

    @classmethod
    def between(cls, repo: Path, good: str, bad: str, build: str | None) -> "Commits":
        """List the commits along first parents, so that a merged branch counts as one step.

        Either end may be the older.
        """
        repo = Path(_git(repo, "rev-parse", "--show-toplevel"))
        ends = [_git(repo, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}") for name in (good, bad)]
        for old, new in (ends, ends[::-1]):
            if later := _git(
                repo, "rev-list", "--reverse", "--first-parent", "--ancestry-path", f"{old}..{new}"
            ).split():
                return cls([old, *later], repo, build)
        raise InputError(f"Neither of {good} and {bad} descends from the other. Name two commits of one branch.")

    @contextlib.contextmanager
    def trying(self, trials: Trials, case: Case) -> Iterator[Callable[[str], TrialOutcome]]:
        with cache.scratch() as folder:
            tree = folder / "worktree"
            _git(self.repo, "worktree", "add", "--detach", str(tree), self.names[0])

            def check_out(commit: str) -> str | None:
                trials.session.engines.close()  # The engine has the last commit's code imported.
                _git(tree, "checkout", "--force", "--detach", commit)
                if self.build is None:
                    return None
                trials.session.say(f"Building {commit[:12]}")
                try:
                    code, output = processes.run(["/bin/sh", "-c", self.build], _BUILD_SECONDS, cwd=tree)
                except SetupError as error:
                    return str(error)
                return f"The build failed: {output.strip()[-300:]}" if code else None

            def attempt(commit: str) -> TrialOutcome:
                key = (case.model_dump(), commit, self.build)
                return trials.run("commits", commit, self._in_tree(case, tree), key, lambda: check_out(commit))

            try:
                yield attempt
            finally:
                trials.session.engines.close()
                _git(self.repo, "worktree", "remove", "--force", str(tree))

    def _in_tree(self, case: Case, tree: Path) -> Case:
        """Return the case on the worktree.

        The worktree comes first on the engine's path, and takes the checkout's place in its other settings.
        """

        def moved(path: str) -> str:
            inside = Path(path).is_absolute() and Path(path).is_relative_to(self.repo)
            return str(tree / Path(path).relative_to(self.repo)) if inside else path

        variables = {
            key: os.pathsep.join(map(moved, value.split(os.pathsep))) for key, value in case.engine_env.items()
        }
        for name in ("PYTHONPATH", *(["PATH"] if case.launch else [])):
            variables[name] = os.pathsep.join(filter(None, [str(tree), variables.get(name, os.environ.get(name))]))
        launch = case.launch and shlex.join(map(moved, words_of(case.launch)))
        return case.but(engine_env=variables | {"PYTHONDONTWRITEBYTECODE": "1"}, launch=launch)


@dataclass(frozen=True)
class NoBoundary:
    reason: str
    is_an_answer: bool


def search(
    points: Versions | Commits, trials: Trials, case: Case, on_boundary: Callable[[Boundary], None]
) -> NoBoundary | None:
    """Tell `on_boundary` each better answer."""
    names = points.names
    with points.trying(trials, case) as attempt:

        def has_fault(index: int) -> bool | None:
            outcome = attempt(names[index])
            return None if outcome == "skipped" else outcome == "hit"

        def first_that_runs(indexes: range) -> tuple[int, bool] | None:
            return next(((index, answer) for index in indexes if (answer := has_fault(index)) is not None), None)

        oldest = first_that_runs(range(len(names) - 1))
        newest = oldest and first_that_runs(range(len(names) - 1, oldest[0], -1))
        if not oldest or not newest:
            return NoBoundary(f"Fewer than two of the {len(names)} could be run, so there is no boundary.", False)
        (low, old_fault), (high, new_fault) = oldest, newest
        if old_fault == new_fault:
            which = "both" if old_fault else "neither of"
            return NoBoundary(f"The fault is in {which} {names[low]} and {names[high]}.", True)

        def narrowed(before: int, after: int) -> None:
            between = tuple(names[before + 1 : after])
            on_boundary(
                Boundary(
                    before=names[before], after=names[after], change="fixed" if old_fault else "broke", untested=between
                )
            )

        narrowed(low, high)
        boundary(low, high, lambda index: None if (has := has_fault(index)) is None else has == old_fault, narrowed)
    return None
