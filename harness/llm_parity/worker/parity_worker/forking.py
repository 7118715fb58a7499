"""Whether a fork of this process could use the GPU."""

import ctypes
import os
import platform

_NOT_INITIALISED = 3  # CUDA_ERROR_NOT_INITIALIZED


def _driver_has_started() -> bool:
    """Ask the driver, since torch knows only of its own calls. Under MIG, counting the devices starts it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _NOT_INITIALISED)


def may_fork() -> bool:
    """CUDA does not survive a fork. Under WSL, nor does NVML, which vLLM starts as it is imported."""
    under_wsl = "microsoft" in platform.release().lower() and bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return not under_wsl and not _driver_has_started()
