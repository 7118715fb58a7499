"""Lets vLLM's CPU build use the model runner of GPUs, whose Triton kernels then run in Triton's interpreter.

That build turns Triton off unless Triton lists a back end for CPUs. The interpreter needs none, so an idle one will do.
"""

from unittest import mock

import triton.backends

idle = mock.Mock(**{"is_active.return_value": False, "supports_target.return_value": False})
triton.backends.backends["cpu"] = triton.backends.Backend(compiler=idle, driver=idle)
