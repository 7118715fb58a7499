"""Runs one of transformers' modules on the input that the engine's got."""

from typing import Any

import torch

from llm_parity.engines.repro.parts.judging import Reference, Request, is_fault, logprobs_of


class Recording:
    """What goes into one of the engine's modules, and what comes out."""

    def __init__(self, model: Any, name: str) -> None:
        self.positions: list[torch.Tensor] = []
        self.inputs: list[Any] = []
        self.outputs: list[torch.Tensor] = []
        model.register_forward_pre_hook(self.note_positions, with_kwargs=True)
        model.get_submodule(name).register_forward_pre_hook(self.note_input, with_kwargs=True)
        model.get_submodule(name).register_forward_hook(self.note_output)

    def note_positions(self, model: Any, args: Any, kwargs: Any) -> None:
        self.positions.append(torch.atleast_2d(kwargs["positions"])[0].cpu().clone())

    def note_input(self, module: Any, args: Any, kwargs: Any) -> None:
        """A norm also gets the residual, and adds it."""
        tensors = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value) and value.is_floating_point()]
        self.inputs.append(sum(tensor.float().cpu().flatten(0, -2) for tensor in tensors))

    def note_output(self, module: Any, args: Any, output: Any) -> None:
        self.outputs.append((output[0] if isinstance(output, tuple) else output).float().cpu().flatten(0, -2).clone())


def replay(model: Any, name: str, recording: Recording, request: Request, output: Any) -> list[torch.Tensor]:
    """Return transformers' output and the engine's, for the engine's input: its nearest row at each position."""
    outputs: list[torch.Tensor] = []

    def run_again(module: Any, args: Any, kwargs: Any, _: Any) -> None:
        rows, inputs = (args[0] if args else kwargs.pop("hidden_states"))[0], torch.cat(recording.inputs)
        elsewhere = torch.cat(recording.positions) != torch.arange(len(rows))[:, None]
        nearest = (torch.cdist(rows.float().cpu(), inputs) + 1e9 * elsewhere).argmin(1)
        again = module.forward(inputs[nearest].to(rows)[None], *args[1:], **kwargs)
        outputs.append((again[0] if isinstance(again, tuple) else again)[0].double().cpu())
        outputs.append(torch.cat(recording.outputs)[nearest])

    model.get_submodule(name).register_forward_hook(run_again, with_kwargs=True)
    logprobs_of(model, request, output)
    return outputs


def module_faults(
    request: Request, output: Any, reference: Reference, name: str, recording: Recording, limit: float, row_limit: float
) -> int:
    right, served = replay(reference.exact(request), name, recording, request, output)
    rounded, _ = replay(reference.rounded(request), name, recording, request, output)
    noise = (reference.spread * (rounded - right).norm(dim=1) / right.norm(dim=1)).clamp_min(reference.unit)
    ratios = (served - right).norm(dim=1) / right.norm(dim=1) / noise.clamp_min(noise.median())
    return is_fault(name, ratios.square().mean().sqrt(), limit) + is_fault("its worst row", ratios.max(), row_limit)
