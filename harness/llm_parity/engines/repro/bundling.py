"""Gathers the definitions that some code uses, whole, so that it runs where llm-parity is not installed."""

import ast
import functools
import importlib.util
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

_OWN_PACKAGE = "llm_parity."


@dataclass(frozen=True)
class _Definition:
    module: str
    node: ast.stmt
    source: str


class Bundle:
    """Each definition is given out once, after those that it uses. Nothing is imported to find them."""

    def __init__(self, *modules: str) -> None:
        """Code may use any name that these define or import."""
        self._modules = modules
        self._taken: dict[str, object] = {}
        self._imports: dict[str | None, set[str]] = defaultdict(set)
        self._sources: list[str] = []

    def needed_by(self, code: str) -> str:
        """Return the imports and definitions that `code` needs, beyond those that were returned already."""
        for module in self._modules:
            self._take_all(module, ast.parse(code))
        lines = [f"import {name}" for name in sorted(self._imports.pop(None, ()))]
        lines += sorted(f"from {module} import {', '.join(sorted(names))}" for module, names in self._imports.items())
        text = "\n\n\n".join(["\n".join(lines), *self._sources])
        self._imports.clear()
        self._sources.clear()
        return text

    def _take_all(self, module: str, code: ast.AST) -> None:
        for name in _names(code, ast.Load):
            if name in _top_level(module):
                self._take(module, name)

    def _take(self, module: str, name: str) -> None:
        definition = _top_level(module)[name]
        node = definition.node
        origin = node.module if isinstance(node, ast.ImportFrom) else None
        if origin and origin.startswith(_OWN_PACKAGE):
            self._take(origin, name)
            return
        is_import = isinstance(node, (ast.Import, ast.ImportFrom))
        meaning = origin if is_import else definition
        if name in self._taken:
            assert self._taken[name] == meaning, f"two modules give {name} different meanings"
            return
        self._taken[name] = meaning
        if is_import:
            self._imports[origin].add(name)
            return
        self._take_all(module, node)
        if definition.source not in self._sources:
            self._sources.append(definition.source)


def _names(node: ast.AST, context: type[ast.expr_context]) -> list[str]:
    return [inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name) and isinstance(inner.ctx, context)]


@functools.cache
def _top_level(module: str) -> dict[str, _Definition]:
    spec = importlib.util.find_spec(module)
    assert spec is not None and spec.origin is not None
    text = Path(spec.origin).read_text("utf-8")
    definitions, lines = {}, text.splitlines()
    for outer in ast.parse(text).body:
        for node in outer.body if isinstance(outer, ast.If) else [outer]:  # Imports for type checking are in an `if`.
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                names = [alias.name for alias in node.names]
            else:
                names = [node.name] if isinstance(node, (ast.FunctionDef, ast.ClassDef)) else _names(node, ast.Store)
            first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definition = _Definition(module, node, "\n".join(lines[first_line - 1 : node.end_lineno]))
            definitions.update(dict.fromkeys(names, definition))
    return definitions
