"""The list. It was committed before the harness ran on any of its bugs, and misses stay in it."""

from benchmarks.blind import images, llama_cpp_bugs, parsers, pooling, sglang_bugs, vllm_text

BUGS = (*vllm_text.BUGS, *images.BUGS, *pooling.BUGS, *sglang_bugs.BUGS, *llama_cpp_bugs.BUGS, *parsers.BUGS)
