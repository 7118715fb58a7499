"""The list of real faults. It was fixed before the harness's results on it were known, and misses stay in it.

A fault is admitted where a greedy or plainly sampled request to a text model, on one device, silently gets other
logits, tokens or text than transformers gives, and where that can be re-made in Python on the CPU build. How easy it
is to see plays no part. The exceptions are those from suites/known-faults.toml: their results were known, and one of
them is a crash.
"""

from benchmarks.real.fault import RealFault, switched_off, switched_on
from benchmarks.real.live import LIVE
from benchmarks.real.remade import REMADE

__all__ = ["FAULTS", "RealFault", "switched_off", "switched_on"]

FAULTS = (*REMADE, *LIVE)
