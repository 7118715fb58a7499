import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_parity.errors import SetupError
from llm_parity.system import hardware, nvidia
from llm_parity.system.hardware import GpuNeed

GIB = 2**30


def taken(need, *preferred):
    with hardware.reserve_gpus(need, preferred) as devices:
        return devices


@pytest.mark.parametrize(
    ("visible", "ids"),
    [(None, ["0", "1"]), ("1", ["1"]), ("", []), ("-1", []), ("GPU-1a, 7, 0", ["GPU-1a"]), ("MIG-x", ["MIG-x"])],
)
def test_the_gpus_are_those_that_cuda_would_see(gpus, monkeypatch, visible, ids):
    gpus.set(80, 80)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list(hardware.gpus()) == ids


def test_a_failing_nvidia_smi_means_no_gpu(gpus):
    gpus.set(80, fails=True)
    assert hardware.gpus() == {}


def test_a_gpu_that_another_job_has_filled_is_passed_over(gpus):
    gpus.set(1, 40, 70)
    assert taken(GpuNeed(1, 20 * GIB)) == ["2"]
    assert taken(GpuNeed(1, 20 * GIB), "1") == ["1"]
    assert taken(GpuNeed(2, 20 * GIB), "0") == ["1", "2"]


@pytest.mark.parametrize("need", [GpuNeed(1, 20 * GIB), GpuNeed(1, share=0.2)], ids=["weights", "share"])
def test_where_all_are_full_the_error_says_how_full(gpus, need):
    gpus.set(1, 3)
    with pytest.raises(SetupError, match=r"GPU 1 has 3\.0 GiB free, and the case needs (20|16)\.0 GiB"):
        taken(need)


def test_a_gpu_that_tells_no_memory_is_tried(gpus):
    gpus.set(None)
    assert taken(GpuNeed(1, 20 * GIB)) == ["0"]


def test_a_need_that_no_wait_could_meet_is_told_apart(gpus):
    gpus.set(1, total_gib=24)
    assert hardware.too_few_gpus(GpuNeed(1, 20 * GIB)) is None
    assert "needs 2 GPUs" in hardware.too_few_gpus(GpuNeed(2))
    assert "larger GPU" in hardware.too_few_gpus(GpuNeed(1, 30 * GIB))


def test_no_two_cases_get_one_gpu(gpus):
    gpus.set(80, 80, 80)
    busy, clashes = set(), []

    def use(count):
        with hardware.reserve_gpus(GpuNeed(count)) as devices:
            clashes.extend(busy & set(devices))
            busy.update(devices)
            time.sleep(0.05)
            busy.difference_update(devices)
            return len(devices)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(use, [2, 2, 1, 3])) == [2, 2, 1, 3]
    assert not clashes


def test_a_gpu_is_the_same_by_its_index_and_by_its_uuid(gpus):
    gpus.set(80, 40)
    with hardware.reserve_gpus(GpuNeed(1, among=("GPU-0abc",))):
        assert taken(GpuNeed(1)) == ["1"]


@pytest.mark.parametrize(
    ("driver", "banner", "cuda", "fits"),
    [
        ("580.65", "13.0", 13, True),
        ("570.1", "12.8", 13, False),
        ("570.1", "12.8", 12, True),
        ("535.2", "13.0", 13, True),
    ],
)
def test_a_driver_fits_the_cuda_that_it_supports(gpus, driver, banner, cuda, fits):
    gpus.set(80, driver=driver, cuda=banner)
    assert (nvidia.driver_problem(cuda) is None) == fits
