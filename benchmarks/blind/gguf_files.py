"""GGUF files as another converter would have written them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import gguf
import numpy as np

from suites.variants import built


def rewritten(
    file: Path,
    name: str,
    without: Collection[str] = (),
    floats: Mapping[str, float] | None = None,
    vectors: Mapping[str, list[float]] | None = None,
) -> Path:
    """A copy that lacks the keys in `without`, and has `floats` as further keys and `vectors` as further tensors."""

    def build(folder: Path) -> None:
        reader = gguf.GGUFReader(file)
        writer = gguf.GGUFWriter(folder / file.name, reader.fields["general.architecture"].contents())
        for key, field in reader.fields.items():
            if key not in ("general.architecture", *without) and not key.startswith("GGUF."):
                writer.add_key_value(key, field.contents(), *field.types)
        for key, value in (floats or {}).items():
            writer.add_float32(key, value)
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        for tensor_name, values in (vectors or {}).items():
            writer.add_tensor(tensor_name, np.array(values, dtype=np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return built(name, build, str(file), sorted(without), floats, vectors) / file.name
