"""Imports bitsandbytes."""

import functools
import logging
import os
from typing import Any
from unittest import mock


@functools.cache
def functional() -> Any:
    """Import bitsandbytes without torch.compile.

    On import it sets up torch.compile, which takes 2 s, for fallbacks that are quicker run than compiled.
    """
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It asks for packages that only its products need.
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        import bitsandbytes.functional

    return bitsandbytes.functional
