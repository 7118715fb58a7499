"""Tells from an engine's errors that the machine lacks something. That is no fault of the engine's."""

import re

COMPILER = "Install gcc and g++ (on Debian and Ubuntu: build-essential), or name a compiler in CC and CXX."
PYTHON_HEADERS = "Install the headers of the engine's Python (on Debian and Ubuntu: python3-dev)."
NVCC = (
    "Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME. "
    "Or sample without FlashInfer: --engine-env VLLM_USE_FLASHINFER_SAMPLER=0."
)
NINJA = "Install the package ninja in the engine's environment."
NO_4_BIT_KERNEL = "vLLM's CPU kernel for 4-bit weights needs AVX-512. Use a CPU that has it, or a GPU."
_ROOM = "Free some memory, or use fewer or shorter prompts."

# The engine's own modules are left out: if one of those is missing, the build is broken.
_PACKAGE = re.compile(
    r"No module named '(?!(?:vllm|sglang)\b)(\w+)|requires the (\w+) library but it was not found|"
    r"PackageNotFoundError: No package metadata was found for ([\w-]+)"
)
_SIGNS = {
    r"Unknown quantization method: bitsandbytes": "Install vllm-bnb-plugin in the engine's environment.",
    r"operator torchvision::\w+ does not exist": "Install the torchvision that was built for the engine's torch.",
    r"Failed to find C compiler|InvalidCxxCompiler|No such file or directory: '(gcc|g\+\+|cc|c\+\+)'": COMPILER,
    r"requires Triton \(triton-cpu\)": "This release of vLLM needs triton-cpu on a CPU. Install it beside the engine.",
    r"Python\.h: No such file": PYTHON_HEADERS,
    r"Could not find nvcc|nvcc: (command )?not found|No such file or directory: '\S*nvcc'": NVCC,
    r"No such file or directory: 'ninja'|Ninja is required": NINJA,
    r"driver on your system is too old|CUDA driver version is insufficient": "Upgrade the NVIDIA driver.",
    r"lib(cu|nv|nccl)\w*\.so[.\d]*: cannot open shared object": "Install a build of the engine for this driver's CUDA.",
    r"Failed to infer device type|Device string must not be empty|No CUDA GPUs are available": (
        "This build of the engine needs a GPU, and finds none. Check `nvidia-smi`, or use a build for CPUs."
    ),
    r"is a compiled kernel, of which|Could not run 'sglang::|'_OpNamespace' 'sgl_kernel' object has no attribute": (
        "SGLang has no PyTorch fallback for this. Use a GPU, or name a build with its kernels in --engine-python."
    ),
    r"Torch not compiled with CUDA enabled|0 active drivers|requires platform support for Mamba|"
    r"attention backend.* but got.* torch_native|TorchNativeAttnBackend\.\w+\(\) got an unexpected": (
        "The engine runs this model only with its kernels for GPUs. Use a GPU."
    ),
    r"has no attribute 'cpu_gemm_wna16'": NO_4_BIT_KERNEL,
    r"FP8 KV cache on CPU requires": "vLLM's FP8 KV cache needs AVX-512. Use a CPU that has it, or a GPU.",
    r"has no attribute '(static|dynamic)_scaled_fp8_quant'": (
        "This build of the engine has no kernel for FP8 with one scale for a tensor. Use a GPU, or scale by channel."
    ),
    r"(?i)out of memory|OutOfMemory|Cannot allocate memory|Free memory on device": _ROOM,
    r"less than desired CPU memory utilization": "Free some memory, or lower --gpu-memory-utilization.",
    r"No space left|Disk quota exceeded": "Free some space (`parity cache prune`), or use another disk (PARITY_CACHE).",
    r"Download the kernel while online": (
        "transformers cannot get its kernels from the hub. Go online, or add --engine-arg use_kernels=false."
    ),
    r"429 (Client Error|Too Many Requests)|LocalEntryNotFoundError|couldn't connect to 'http|GatedRepoError": (
        "The engine could not read the model from the hub. Try again, or set HF_HUB_OFFLINE=1 to use the download."
    ),
}


def remedy_for(errors: str) -> str | None:
    """Return what to install or free, where `errors` show that something is lacking."""
    if package := _PACKAGE.search(errors):
        name = next(filter(None, package.groups())).lower()
        return f"The engine's environment lacks the package {name}. Install it there."
    return next((remedy for sign, remedy in _SIGNS.items() if re.search(sign, errors)), None)
