"""On the engine's PYTHONPATH, this makes vLLM take its AVX2 kernels, which cut bits off where the others round."""

import torch

vars(torch.cpu)["_is_avx512_supported"] = lambda: False
