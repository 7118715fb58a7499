"""An error far over the noise floor is excused only where rounding alone gives one too."""

from dataclasses import replace

import pytest
import torch

from llm_parity.checkpoints.find import find
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.checks.limits import Limits
from llm_parity.checks.logits import check_logits
from llm_parity.measure.outliers import with_floors_redrawn
from llm_parity.records.measurements import Measurements, Position
from llm_parity.reference.models.batch import Batch, Sequence
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.spec import ReferenceSpec
from suites.variants import VISION

pytestmark = pytest.mark.slow

# "Hello", as a healthy vLLM goes on. Rounding moves token 3's logits by 0.3 to 12 nats, and token 4's by 0.1.
TOKENS = [19556, 49153, 49153, 49189, 43912, 28, 49189]
UNSTEADY, STEADY = 3, 4


@pytest.fixture(scope="module")
def verdict():
    model = find(VISION)
    weights = FileWeights(model)
    variant = Reference(ReferenceSpec(model, weights, weights, "bfloat16", VISION), (), same_dtype=False).variant(None)

    def judge(errors):
        healthy = Position(0, 0, 0, margin=0, error_floor=0.2, kl_floor=0.01, error=0.2, kl=0.01)
        positions = [replace(healthy, index=index, error=errors.get(index, 0.2)) for index in range(len(TOKENS))]
        with computing():
            positions = with_floors_redrawn(positions, variant, Batch([Sequence(0, TOKENS, 1)]), spread=1)
        return check_logits(Measurements(unit=torch.finfo(torch.bfloat16).eps / 2, positions=positions), Limits()).state

    return judge


def test_rounding_explains_an_outlier_at_an_unsteady_position(verdict):
    assert verdict({UNSTEADY: 10}) == "passed"


@pytest.mark.parametrize(
    "errors",
    [{STEADY: 10}, {UNSTEADY: 10, STEADY: 10}, {UNSTEADY: 1000}, {UNSTEADY: float("nan")}],
    ids=["at a steady position", "beside an unsteady one", "beyond any draw", "NaN"],
)
def test_and_no_other(verdict, errors):
    assert verdict(errors) == "failed"
