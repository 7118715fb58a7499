"""The reference's code for CUDA, on a stand-in device. Its results must be those of the CPU."""

from dataclasses import replace

import pytest
import torch

from llm_parity.bisect.layers import prove
from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import find
from llm_parity.pipeline.planning.cases import plan
from llm_parity.pipeline.planning.options import Options
from llm_parity.reference import device
from suites.layouts import in_layout
from suites.variants import train_adapter
from tests import tiny
from tests.planted import fault, planted
from tests.reference.stand_in_cuda import CUDA, StandInCuda
from tests.reference.test_streaming import ADAPTERS, intended, ours

SHORT = {"prompts": ["Bread rises in a warm kitchen because", "17 + 26 ="], "max_tokens": 4}


@pytest.fixture(autouse=True)
def same_order_of_sums(monkeypatch):
    """The stand-in multiplies with torch's own kernel, so the CPU must too."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([here, there]),
        lambda there, here: there.numpy(),
        lambda there, here: here[there.long()],
        lambda there, here: there.gather(0, here.long()),
        lambda there, here: there.__setitem__([0, 1], here),
    ],
)
def test_the_stand_in_refuses_what_cuda_refuses(mix):
    with StandInCuda():
        there, here = torch.zeros(2, device=CUDA), torch.zeros(2)
        assert ((there[here.long()] * here[0]).device, there.cpu().device.type, here.device.type) == (
            CUDA,
            "cpu",
            "cpu",
        )
        with pytest.raises((RuntimeError, TypeError), match=r"device"):
            mix(there, here)


def assert_same_on_both(meant, adapter=None):
    with StandInCuda():
        there = ours(replace(meant, device="cuda:0"), adapter)
        assert [logits.device for logits in there] == [CUDA, CUDA]
        there = [logits.cpu() for logits in there]
    torch.testing.assert_close(there, ours(meant, adapter))


@pytest.mark.parametrize("model_type", tiny.TYPES)
def test_each_layout(tmp_path, model_type):
    assert_same_on_both(intended(tiny.write(model_type, tmp_path)))


@pytest.mark.parametrize("model_type", ["llama", "granite"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_each_kind_of_adapter(tmp_path, model_type, kind):
    model = tiny.write(model_type, tmp_path / "model")
    assert_same_on_both(intended(model), train_adapter(model, tmp_path / "adapter", **ADAPTERS[kind]))


@pytest.mark.parametrize("name", ["bnb-nf4", "bnb-int8"])
def test_quantised_weights(tiny_model, name):
    assert_same_on_both(intended(formats.derive(name, find(str(tiny_model)), print).folder))


@pytest.mark.engine
@pytest.mark.parametrize(
    "options",
    [
        planted(fault("weights_swapped", module="model.layers.1.mlp.down_proj", other="model.layers.2.mlp.down_proj")),
        pytest.param({"format": "lora"}, marks=pytest.mark.slow),
        pytest.param({"format": "bnb-inflight", "scenario": "sampled"}, marks=pytest.mark.slow),
        pytest.param({"layout": "mixtral"}, marks=pytest.mark.slow),
        pytest.param({"layout": "granite", "scenario": "prompt-logprobs"}, marks=pytest.mark.slow),
    ],
    ids=["a fault", "an adapter", "quantised and sampled", "experts", "whole"],
)
def test_a_real_engines_trace_is_measured_as_on_the_cpu(check, small, options):
    options = SHORT | options
    model = in_layout(options.pop("layout")) if "layout" in options else small
    here = check(model, **options)
    with StandInCuda() as stand_in:
        there = check(model, reference_device="cuda:0", **options)
    assert stand_in.operations > 100
    assert (there.verdict, there.findings, there.metrics) == (here.verdict, here.findings, here.metrics)


@pytest.mark.engine
@pytest.mark.slow
def test_blame_is_proved_and_narrowed(session, small):
    wrong = [fault("output_scale", module=f"model.layers.1.{block}", by=1.5) for block in ("self_attn", "mlp")]
    (case,) = plan(small, Options(reference_device="cuda:0", **SHORT, **planted(*wrong)))
    with StandInCuda():
        blames = prove(session, case, wrong[0]["module"], lambda: None)
    assert [(blame.module, blame.proved, bool(blame.parts)) for blame in blames] == [
        (planted_fault["module"], True, True) for planted_fault in wrong
    ]


@pytest.mark.parametrize(("free", "chosen"), [(2**40, "cuda:1"), (2**20, "cpu"), (None, "cpu")])
def test_the_reference_takes_the_cases_gpu_only_where_there_is_room(gpus, monkeypatch, tiny_model, free, chosen):
    def memory(name):
        if free is None:
            raise RuntimeError("CUDA error: out of memory")
        return free, 2**40

    gpus.set(80, 80)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    assert device.choose_device(find(str(tiny_model)), "bfloat16", ("1",)) == chosen
