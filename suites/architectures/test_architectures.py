"""Every architecture that the engine and transformers share, on a small seeded model."""

import pytest

from suites.architectures.obstacles import NOT_CHECKED, ONE_IMAGE, WORKAROUNDS
from suites.architectures.seeded import seeded
from suites.architectures.shared import shared_architectures
from suites.architectures.with_images import PROCESSORS, with_images


def pytest_generate_tests(metafunc):
    shared = shared_architectures(metafunc.config.getoption("parity_engine_python"))
    if "architecture" in metafunc.fixturenames:
        metafunc.parametrize("architecture", shared)
    if "hindered" in metafunc.fixturenames:
        metafunc.parametrize("hindered", [name for name in shared if name in WORKAROUNDS])


def test_as_it_is(parity, architecture):
    if architecture in NOT_CHECKED:
        pytest.skip(NOT_CHECKED[architecture])
    parity.check(seeded(architecture), name=architecture, max_tokens=8)


@pytest.mark.parametrize("name", PROCESSORS)
def test_with_images(parity, name):
    options = ONE_IMAGE if name == "llava_onevision" else {}
    parity.check(with_images(name), name=f"{name}+images", scenario="images", max_tokens=8, **options)


def test_with_its_known_fault_avoided(parity, hindered):
    parity.check(seeded(hindered), name=f"{hindered}+workaround", max_tokens=8, **WORKAROUNDS[hindered])


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "float32") for name in ("apertus", "bloom", "glm4_moe_lite", "minicpm3", "zamba2")),
        *((name, "float16") for name in ("axk1", "glm4_moe_lite")),
    ],
)
def test_in_a_dtype_that_shows_a_known_fault(parity, name, dtype):
    parity.check(seeded(name), name=name, dtype=dtype, scenario="plain", max_tokens=8, **WORKAROUNDS.get(name, {}))
