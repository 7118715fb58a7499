"""A checkpoint that brings its own modelling code, with a layout that transformers does not have."""

import shutil

from suites.architectures.seeded import seeded
from suites.variants import edit_json

_CODE = """
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama


class OwnConfig(LlamaConfig):
    model_type = "own"


class HalvedMLP(llama.LlamaMLP):
    def forward(self, rows):
        return super().forward(rows) / 2


class OwnModel(llama.LlamaModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers:
            layer.mlp = HalvedMLP(config)


class OwnForCausalLM(llama.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = OwnModel(config)
"""


def with_own_code(folder):
    shutil.copytree(seeded("llama"), folder)
    (folder / "own.py").write_text(_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder
