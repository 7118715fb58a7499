"""Keeps a large embedding in a file, so that it takes memory only while rows are looked up."""

import mmap
import tempfile

import torch
from torch import nn

from llm_parity.system import cache

LEAST_BYTES = 2**28


def page_out_if_large(embedding: nn.Embedding) -> None:
    """Its weight keeps its values. Without room on the disk, it stays in memory."""
    table = embedding.weight.data
    if table.device.type != "cpu" or table.nbytes < LEAST_BYTES:
        return
    try:
        with tempfile.TemporaryFile(dir=cache.area("tmp")) as file:
            file.write(table.contiguous().view(torch.uint8).numpy().data)
            file.flush()
            pages = mmap.mmap(file.fileno(), 0)
    except OSError:
        return
    embedding.weight.data = torch.frombuffer(pages, dtype=table.dtype).view(table.shape)
    # The kernel maps far more than the rows that are read.
    embedding.register_forward_hook(lambda *call: pages.madvise(mmap.MADV_DONTNEED))
