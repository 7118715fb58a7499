"""Which files an engine will read, and whether they agree with each other."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator

from llm_parity.checkpoints.checkpoint import Checkpoint, is_read_by_loaders
from llm_parity.checkpoints.inspection.codes import abridged, file_finding
from llm_parity.checkpoints.tensor_files import refuse_pointer
from llm_parity.records.finding import Finding, listing

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def inspect_files(model: Checkpoint) -> Iterator[Finding]:
    yield from _index(model)
    yield from _duplicates(model)
    used = set(model.weight_files)
    pickled = any(name.endswith(".bin") for name in used)
    others = [name for name in model.files if name not in used and not name.startswith("adapter_model")]
    second = [name for name in others if name.endswith(".safetensors")]
    spare = [name for name in others if re.match(r"(pytorch_model|consolidated).*\.(bin|pth|pt)$", name)]
    stray = [name for name in others if name.endswith((".bin", ".pt")) and name not in spare]
    if second:
        # vLLM takes a consolidated file for Mistral's own format even past an index, and then needs params.json.
        half_mistral = any(name.startswith("consolidated") for name in second) and "params.json" not in model.files
        skipped = model.index_file is not None and not pickled and not half_mistral
        yield file_finding(
            "spare-weight-set" if skipped else "two-weight-sets",
            f"There are two sets of weights: transformers reads {listing(model.weight_files, 2)}. An engine "
            f"{'may read' if skipped else 'reads'} {listing(second)} too or instead, and fails on its keys or takes "
            f"its values. Drop {listing(second)}: `parity repair` writes a copy without.",
            second[0],
        )
    if spare:
        yield file_finding(
            "spare-weight-set",
            f"{listing(spare)} is a second set of weights beside {listing(model.weight_files, 2)}. Engines differ in "
            "which they read, and the two may not be equal. Drop it: `parity repair` writes a copy without.",
            spare[0],
        )
    if stray:
        yield file_finding(
            "stray-bin",
            f"{listing(stray)} is not part of the weights, but an engine that reads every .bin file takes it for "
            "weights. Leave it out of the served folder: `parity repair` does.",
            stray[0],
        )
    if pickled:
        yield file_finding("pickled-weights", "The weights are pickled. `parity repair` converts them to safetensors.")


def inspect_encoding(checkpoint: Checkpoint) -> Iterator[Finding]:
    for name in (name for name in checkpoint.files if name.endswith(".json") and is_read_by_loaders(name)):
        if refuse_pointer(checkpoint.folder / name).startswith(_MARKS):
            text = f"{name} starts with a byte order mark, which transformers and engines cannot read."
            yield file_finding("config-encoding", f"{text} Save it as plain UTF-8.", name)


def _index(model: Checkpoint) -> Iterator[Finding]:
    index, way_out = model.index_file, "`parity repair` writes a copy with a true index."
    if index is None:
        if any("-of-" in name for name in model.weight_files):
            yield file_finding(
                "index-missing", f"The shards have no index, so transformers cannot load them. {way_out}"
            )
        return
    if absent := sorted(set(model.weight_map.values()) - set(model.files)):
        yield file_finding(
            "index-mismatch", f"{index} lists {listing(absent)}, which is not here. Download it again.", index
        ).but(mend=())
    held = {(key, file) for file in model.weight_files for key in model.tensors_in(file)}
    wrong = [key for key, file in model.weight_map.items() if file not in absent and (key, file) not in held]
    unlisted = sorted({key for key, _ in held} - set(model.weight_map))
    if model.has_data or held:
        if wrong:
            yield file_finding(
                "index-mismatch", f"{index} puts {listing(wrong)} in a file that lacks it. {way_out}", index
            )
        if unlisted:
            yield file_finding("index-mismatch", f"{index} does not list {listing(unlisted)}. {way_out}", index)


def duplicated(model: Checkpoint) -> dict[str, list[str]]:
    places = defaultdict(list)
    for file in model.weight_files:
        for key in model.tensors_in(file):
            places[key].append(file)
    return {key: files for key, files in places.items() if len(files) > 1}


def _duplicates(model: Checkpoint) -> list[Finding]:
    text = "{} is in {}, and the copy that is read last wins. Export the checkpoint into an empty folder."
    twice = duplicated(model).items()
    return abridged(
        [file_finding("tensor-duplicated", text.format(key, " and ".join(files)), key) for key, files in twice]
    )
