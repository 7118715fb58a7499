"""The reference where only transformers or PEFT can load the model, and only whole. Its logits alone are seen."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import init_empty_weights

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.schemes.keys import is_state
from llm_parity.checkpoints.skeleton import auto_class, load_config
from llm_parity.checkpoints.weights import FileWeights
from llm_parity.reference.models import arithmetic
from llm_parity.reference.models.batch import Batch
from llm_parity.reference.models.blockwise import in_blocks
from llm_parity.reference.models.loading import attach_adapter
from llm_parity.reference.spec import ReferenceSpec


class WholeReference:
    def __init__(self, spec: ReferenceSpec, adapter: Checkpoint | None, same_dtype: bool = True) -> None:
        self._spec = spec
        self.skipped_keys: list[str] = []
        self.missing_tensors: list[str] = []
        dtype = getattr(torch, spec.dtype)
        self._models = [self._load(adapter, arithmetic.fp32_dtype(dtype))]
        if dtype == torch.float32:
            arithmetic.keep_scores_in_float64(self._models[0])
        if same_dtype:
            self._models.append(self._load(adapter, dtype))
            for path, module in self._models[1].named_modules():
                if arithmetic.is_projection(module):
                    name = path.removeprefix(adapter_keys.PREFIX).removesuffix(".base_layer") + ".weight"
                    arithmetic.imitate(module, dtype, spec.engine_weights.quantisation(name))
        self.vocab_size = int(self._models[0].get_input_embeddings().weight.shape[0])

    def _load(self, adapter: Checkpoint | None, dtype: torch.dtype) -> torch.nn.Module:
        spec, trust = self._spec, self._spec.trust_remote_code
        config = load_config(spec.model, trust)
        options = {"config": config, "dtype": dtype, "output_loading_info": True}
        options["use_kernels"] = False  # Kernels from the hub are what is checked, and never the reference.
        # Eager attention overflows in float16, as an engine's kernel does not. But SDPA would ignore a soft-cap.
        has_soft_cap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        if dtype.itemsize > 2 or has_soft_cap or spec.eager_attention:
            options["attn_implementation"] = "eager"
        files = spec.weights.checkpoint if isinstance(spec.weights, FileWeights) else None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            if files is spec.model and not spec.model.bnb_bits and not spec.model.declared:
                model, loading = auto_class(config).from_pretrained(spec.folder, trust_remote_code=trust, **options)
            else:
                with init_empty_weights():
                    kind = type(auto_class(config).from_config(config, trust_remote_code=trust))
                names = [name for name in (files or spec.model).tensors if not is_state(name)]
                values = {name: stored for name in names if (stored := spec.weights.get(name)) is not None}
                model, loading = kind.from_pretrained(None, state_dict=values, **options)
        self.missing_tensors = sorted(loading["missing_keys"])
        model = model.to(spec.device).eval()
        if adapter is not None:
            if (size := adapter_keys.vocabulary_size(adapter, spec.model)) > spec.model.vocab_size:
                model.resize_token_embeddings(size)
            model, self.skipped_keys = attach_adapter(model, adapter)
        return model

    def merged(self) -> torch.nn.Module:
        return self._models[0].merge_and_unload()

    def run(self, batch: Batch, same_dtype: bool = True) -> Callable[[np.ndarray], list[torch.Tensor]]:
        def logits_of(model: torch.nn.Module) -> torch.Tensor:
            inputs = (torch.tensor([sequence.tokens], device=self._spec.device) for sequence in batch.sequences)
            # Prompt tuning puts rows of its own in front.
            with in_blocks(model, max(len(sequence.tokens) for sequence in batch.sequences)):
                return torch.cat([model(input_ids=ids, use_cache=False).logits[0, -ids.shape[1] :] for ids in inputs])

        every = [logits_of(model) for model in self._models[: 2 if same_dtype else 1]]

        def at(rows: np.ndarray) -> list[torch.Tensor]:
            return [logits[rows] for logits in every]

        return at
