"""Answers the calls that reach one rank."""

from collections.abc import Callable
from typing import Any

import torch

from .host import Host
from .messages import (
    CheckReaders,
    CheckWeightProbes,
    DescribeModules,
    ExpectRequests,
    Finish,
    ProbeCall,
    ProbeReply,
    ProbeWeights,
    StartRecording,
    StartSurvey,
)
from .recorder import Recorder
from .replies import reply_of
from .survey import Surveyor, check_readers, describe_modules
from .weights import check_weight_probes, probe_weights


class RankProbes:
    def __init__(self, host: Callable[[], Host]) -> None:
        """The host is made for each call, since the engine's owner may replace its model."""
        self._host = host
        self._sink: Recorder | Surveyor | None = None

    def reply_to(self, call: ProbeCall[Any]) -> ProbeReply[Any]:
        with torch.inference_mode():
            return reply_of(lambda: self._answer(call))

    def _answer(self, call: ProbeCall[Any]) -> Any:
        match call:
            case DescribeModules():
                return describe_modules(self._host(), call.tensors)
            case CheckReaders():
                return check_readers(self._host(), call.taps)
            case CheckWeightProbes():
                return check_weight_probes(self._host(), call)
            case ProbeWeights():
                return probe_weights(self._host(), call)
            case StartSurvey():
                self._sink = Surveyor(self._host(), call.taps)
            case StartRecording():
                self._sink = Recorder(self._host(), call)
            case ExpectRequests():
                if isinstance(self._sink, Recorder):
                    self._sink.request_indexes = call.indexes
            case Finish():
                sink, self._sink = self._sink, None
                return sink and sink.finish()
            case _:
                raise TypeError(f"the probes take no {type(call).__name__}")
        return None
