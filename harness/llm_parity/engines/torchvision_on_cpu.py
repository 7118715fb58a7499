"""Lets PyPI's torchvision import beside a CPU build of torch. Multimodal models import it, also to serve text.

PyTorch's own index has a CPU build of torchvision, which needs none of this. PyPI's operators do not load without CUDA,
and importing it fails on two that it takes for granted. Run by an environment's Python, this file installs itself there
if the import fails in that way. It then declares those two, and nothing that computes is changed.
"""

import sys

_NAME = "parity_torchvision_on_cpu"
_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


class DeclareOperators:
    """An import hook, so that a process that needs no torchvision does not import torch for it."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torchvision._meta_registrations":
            import torch

            for operator in ("nms", "qnms"):
                if not hasattr(torch.ops.torchvision, operator):
                    torch.library.define(f"torchvision::{operator}", _SCHEMA)


def install_if_needed() -> None:
    import shutil
    import sysconfig
    from pathlib import Path

    try:
        import torchvision  # noqa: F401
    except ModuleNotFoundError:
        return
    except RuntimeError as error:
        if "torchvision::nms" not in str(error):
            raise
        packages = Path(sysconfig.get_path("purelib"))
        shutil.copyfile(__file__, packages / f"{_NAME}.py")
        (packages / f"{_NAME}.pth").write_text(f"import {_NAME}\n")


if __name__ == "__main__":
    install_if_needed()
elif __name__ == _NAME:
    sys.meta_path.insert(0, DeclareOperators())
