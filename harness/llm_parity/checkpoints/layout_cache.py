"""Keeps layouts on disk, since importing transformers to work one out takes seconds."""

import contextlib
from importlib.metadata import version
from pathlib import Path

from llm_parity.checkpoints.config_source import ConfigSource
from llm_parity.checkpoints.layout import Layout, Shapes
from llm_parity.errors import InputError
from llm_parity.system import cache
from llm_parity.system.files import write_whole

_CODE = [
    Path(__file__).with_name(f"{name}.py")
    for name in ("anatomy", "stages", "context", "conversions", "layout", "skeleton")
]


def cached_layout(model: ConfigSource, stored: Shapes) -> Layout | None:
    has_own_code = model.trusted and "auto_map" in model.config
    code = [cache.file_sha256(path) for path in _CODE]
    path = cache.area("layouts") / cache.digest(model.config, model.task, stored, version("transformers"), code)
    with contextlib.suppress(OSError, ValueError):
        if not has_own_code:
            return Layout.model_validate_json(path.read_bytes())
    from llm_parity.checkpoints.anatomy import layout_of

    layout = layout_of(model, stored)
    if layout and not has_own_code:
        with contextlib.suppress(InputError, OSError):
            write_whole(path, layout.model_dump_json())
    return layout
