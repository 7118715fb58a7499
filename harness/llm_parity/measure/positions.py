"""Compares the logits from which each token was chosen."""

import math
from dataclasses import replace

import numpy as np
import torch

from llm_parity.measure.scoring import TOP, kl_divergence, log_probabilities, rms_error
from llm_parity.records.measurements import Draw, Position, Top
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Request

_SHOWN = 5
_SAME_NUMBER = 1e-2


def compare_positions(
    places: list[tuple[int, int]],
    requests: tuple[Request, ...],
    completions: list[Generated],
    reference: list[torch.Tensor],
    engine: torch.Tensor | None,
) -> list[Position]:
    """Compare each position. `places` has the request and the token's index for each row of the logits."""
    fp32_finite = reference[0].amax(1).isfinite().tolist()
    fp32 = reference[0].nan_to_num(0, 1e4, -1e4).log_softmax(-1)
    same_dtype, probabilities, top = log_probabilities(reference[1], fp32), fp32.exp(), fp32.topk(TOP)
    floors = rms_error(fp32, same_dtype, top.indices).tolist(), kl_divergence(fp32, same_dtype, probabilities).tolist()
    same_dtype_finite = reference[1].amax(1).isfinite().tolist()
    if engine is not None:
        served = log_probabilities(engine, fp32)
        errors = rms_error(fp32, served, top.indices).tolist(), kl_divergence(fp32, served, probabilities).tolist()
        finite, own_top = engine.amax(1).isfinite().tolist(), served.topk(_SHOWN)
    positions = []
    for row, (request, index) in enumerate(places):
        completion = completions[request]
        token = completion.token_ids[index]
        logprob = float(fp32[row, token]) if token < fp32.shape[1] else -1e4
        position = Position(
            request,
            index,
            token,
            margin=float(top.values[row, 0]) - logprob,
            error_floor=floors[0][row],
            kl_floor=floors[1][row],
            fp32_finite=fp32_finite[row],
            same_dtype_finite=same_dtype_finite[row],
            fp32_logprob=logprob,
            truth_top=_pairs(top, row),
            draw=_draw(fp32[row], token, requests[request]) if requests[request].sampling.temperature else None,
        )
        reported = completion.top[index] if index < len(completion.top) else {}
        known = {key: value for key, value in reported.items() if 0 <= key < fp32.shape[1]}
        if engine is not None and (not finite[row] or _agree(served[row], known)):
            own_margin = float(own_top.values[row, 0] - served[row, min(token, fp32.shape[1] - 1)])
            shown = _pairs(own_top, row)
            position = replace(position, error=errors[0][row], kl=errors[1][row], finite=finite[row])
            position = replace(position, engine_top=shown, own_margin=own_margin)
        elif reported and not known:  # Only tokens that the model does not have.
            position = replace(position, error=1e4, kl=1e4)
        elif known:
            position = _from_api(position, fp32[row], same_dtype[row], known)
        positions.append(position)
    return positions


def _pairs(top: torch.return_types.topk, row: int) -> Top:
    return list(zip(top.indices[row, :_SHOWN].tolist(), top.values[row, :_SHOWN].tolist(), strict=True))


def _agree(served: torch.Tensor, reported: dict[int, float]) -> bool:
    """Return whether the recorded logits match the API's.

    What a user gets is what the API reports, so the recorded logits count only where they say the same.
    """
    recorded = served[list(reported)].tolist()
    return all(abs(first - second) <= _SAME_NUMBER for first, second in zip(recorded, reported.values(), strict=True))


def _from_api(position: Position, fp32: torch.Tensor, same_dtype: torch.Tensor, reported: dict[int, float]) -> Position:
    """Compare the log-probabilities that the API gave. With the top tokens alone, all others count as one."""
    if any(math.isnan(value) or value == math.inf for value in reported.values()):
        return replace(position, finite=False)
    tokens = list(reported)
    served = torch.tensor(list(reported.values()), dtype=torch.float64).clamp_min(-1e4)
    wanted, same_dtype_values = fp32[tokens].double().cpu(), same_dtype[tokens].double().cpu()

    def with_rest(values: torch.Tensor) -> torch.Tensor:
        return torch.cat([values, (1 - values.exp().sum()).clamp_min(1e-3).log()[None]]).log_softmax(0)[None]

    ranked = sorted(reported.items(), key=lambda item: -item[1])
    return replace(
        position,
        error=float((served - wanted).square().mean().sqrt()),
        error_floor=max(
            float((same_dtype_values - wanted).square().mean().sqrt()), position.error_floor if len(tokens) < 5 else 0
        ),
        kl=float(kl_divergence(with_rest(wanted), with_rest(served))),
        engine_top=[(token, max(value, -1e4)) for token, value in ranked[:_SHOWN]],
        own_margin=min(ranked[0][1] - reported.get(position.token, ranked[-1][1]), 1e4),
    )


def _draw(fp32: torch.Tensor, token: int, request: Request) -> Draw:
    tempered = (fp32 / request.sampling.temperature).log_softmax(0)
    ranked = torch.from_numpy(np.sort(tempered.cpu().numpy())).flip(0).to(fp32.device)  # Ten times as fast as torch.
    top_k = request.sampling.top_k
    ranked = ranked[:top_k]
    mass = ranked.softmax(0) if top_k else ranked.exp()
    kept = mass.cumsum(0) - mass < request.sampling.top_p
    values, weights = ranked[kept], mass[kept] / mass[kept].sum()
    mean = (weights * values).sum()
    drawn = tempered[token] if token < len(tempered) else tempered.min()
    is_cut_off = top_k and drawn < ranked[-1]
    return Draw(
        excess_mass=1.0 if is_cut_off else float(mass[ranked > drawn].sum()) - request.sampling.top_p,
        deviation=float(drawn - mean),
        variance=float((weights * (values - mean) ** 2).sum()),
        below_edge=max(0.0, float(values[-1] - drawn)) * request.sampling.temperature,
    )
