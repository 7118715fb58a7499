"""The calls into PEFT that both ways of running the reference share."""

import torch

from llm_parity.checkpoints import adapter_keys
from llm_parity.checkpoints.checkpoint import Checkpoint


def attach_adapter(model: torch.nn.Module, adapter: Checkpoint) -> tuple[torch.nn.Module, list[str]]:
    """Let PEFT load the adapter into the model. Also returns the LoRA keys that it skipped in silence."""
    from peft import PeftModel, get_peft_model_state_dict

    # Seeded, so that whatever the file lacks is filled alike in the two references.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        wrapped = PeftModel.from_pretrained(
            model, str(adapter.folder), autocast_adapter_dtype=False, torch_device="cpu"
        )
    loaded = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    pairs = [key.key for key in adapter_keys.keys_of(adapter) if key.kind in ("A", "B")]
    return wrapped.eval().requires_grad_(False), [key for key in pairs if key not in loaded]


def grown(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Return an embedding with room for new tokens. Their rows are the mean, until an adapter supplies them."""
    mean = rows.float().mean(0, keepdim=True).to(rows.dtype)
    return torch.cat([rows, mean.expand(size - len(rows), -1)])
