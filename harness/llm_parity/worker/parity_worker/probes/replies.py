"""Runs a probe so that nothing is raised: an exception from a rank would pass for the engine's."""

import traceback
from collections.abc import Callable

from ..errors import NotApplicableError, describe
from ..wire import Result
from .messages import Answer, Failed, NotApplicable, ProbeReply


def reply_of(probe: Callable[[], Result]) -> ProbeReply[Result]:
    try:
        return Answer(probe())
    except NotApplicableError as reason:
        return NotApplicable(str(reason))
    except Exception as error:
        traceback.print_exc()
        return Failed(describe(error))
