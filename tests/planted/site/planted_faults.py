"""A vLLM plugin that changes a loaded model's arithmetic.

Faults come from `additional_config["planted"]`, from DEFAULT, and from the JSON file that PLANTED_FILE names. That is
read again at every step, so that a benchmark can try many faults on one engine.
"""

import copy
import dataclasses
import inspect
import json
import operator
import os
import re
import signal
import sys
import time
from pathlib import Path
from unittest import mock

from planted_api import plant_on_api
from planted_backend import OnTransformersBackend, is_transformers_backend
from planted_dials import add_dials, turn_dials
from planted_kernels import offer_triton_kernels
from planted_names import SHARED_EXPERT
from planted_paths import ON_PATHS, plant_on_paths

DEFAULT = []


def register():
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if getattr(BaseModelLoader, "planted", False):
        return
    BaseModelLoader.planted = True
    load = BaseModelLoader.load_model

    def load_model(loader, vllm_config, *args, **options):
        if any(fault["kind"] == "load_error" for fault in _asked(vllm_config)):
            raise KeyError("planted.weight")
        # Importing a runner takes seconds, and vLLM has by now imported the one that it uses.
        if first := sys.modules.get("vllm.v1.worker.gpu_model_runner"):
            _watch_steps(first.GPUModelRunner, "_prepare_inputs", _rows_of_first_runner)
        if second := sys.modules.get("vllm.v1.worker.gpu.model_runner"):
            _watch_steps(second.GPUModelRunner, "prepare_inputs", _rows_of_second_runner)
        if standalone := sys.modules.get("vllm.v1.worker.cpu.standalone_model_runner"):
            _watch_steps(standalone.StandaloneCPUModelRunner, "prepare_inputs", _rows_of_second_runner)
        plant_on_paths({fault["kind"]: fault for fault in _asked(vllm_config)})
        model = load(loader, vllm_config, *args, **options)
        if os.environ.get("PLANTED_DIALS"):
            add_dials(model, vllm_config)
        return model

    BaseModelLoader.load_model = load_model
    _honour_async_scheduling()
    if os.environ.get("PLANTED_KERNELS"):
        offer_triton_kernels()
    if os.environ.get("PLANTED_API"):
        plant_on_api()


def _honour_async_scheduling():
    """GPUs have it on by default. The CPU platform turns it off even where it is asked for, as of no use there."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    update = platform.check_and_update_config

    def update_config(cls, config):
        update(config)
        if config.additional_config.get("async_scheduling"):
            config.scheduler_config.async_scheduling = True

    platform.check_and_update_config = classmethod(update_config)


def _watch_steps(runner_class, name, rows_of):
    prepare = getattr(runner_class, name)
    if getattr(prepare, "planted", False):
        return

    def prepare_inputs(runner, scheduled, *args, **options):
        prepared = prepare(runner, scheduled, *args, **options)
        if not hasattr(runner, "plants"):
            runner.plants = (BackendPlants if is_transformers_backend(runner.get_model()) else Plants)(runner)
        runner.plants.begin_step(rows_of(runner, scheduled, prepared))
        return prepared

    prepare_inputs.planted = True
    setattr(runner_class, name, prepare_inputs)


def _rows_of_first_runner(runner, scheduled, prepared):
    batch, rows = runner.input_batch, []
    for slot, name in enumerate(batch.req_ids):
        start = int(batch.num_computed_tokens_cpu[slot])
        span = range(start, start + scheduled.num_scheduled_tokens[name])
        rows += [(slot, position, int(batch.num_prompt_tokens[slot])) for position in span]
    return rows


def _rows_of_second_runner(runner, scheduled, batch):
    rows = []
    for slot in range(len(batch.req_ids)):
        span = batch.positions[batch.query_start_loc_np[slot] : batch.query_start_loc_np[slot + 1]]
        rows += [(slot, position, int(batch.prefill_len_np[slot])) for position in span.tolist()]
    return rows


def _asked(config):
    file = Path(os.environ.get("PLANTED_FILE", ""))
    faults = [
        *DEFAULT,
        *config.additional_config.get("planted", []),
        *(json.loads(file.read_text()) if file.is_file() else []),
    ]
    return [fault for fault in faults if _has_settings(config, fault.get("when", {}))]


def _has_settings(config, wanted):
    """Each is named by its path in vLLM's config. A list must hold the value."""
    values = {path: operator.attrgetter(path)(config) for path in wanted}
    return all(wanted[path] in (value if isinstance(value, list) else [value]) for path, value in values.items())


def _scales_of(layer):
    return layer.weight_scale if hasattr(layer, "weight_scale") else layer.scales


class Plants:
    def __init__(self, runner):
        self.runner, self.model, self.faults, self.undo = runner, runner.get_model(), [], []

    def begin_step(self, rows):
        """Each row has its request's place in the batch, its position, and the length of its prompt."""
        import torch
        from vllm.distributed import get_tensor_model_parallel_rank

        self.slot, self.position, self.prompt_length = torch.tensor(rows).T
        if (faults := _asked(self.runner.vllm_config)) != self.faults:
            while self.undo:
                self.undo.pop()()
            self.faults = faults
            for fault in faults:
                is_mine = fault.get("rank") in (None, get_tensor_model_parallel_rank())
                if fault["kind"] not in (*ON_PATHS, "dial") and is_mine:
                    getattr(self, fault["kind"])(fault)
        if os.environ.get("PLANTED_DIALS"):
            turn_dials(self, [fault for fault in faults if fault["kind"] == "dial"])

    def rows(self, fault):
        """Those of this step that the fault acts on."""
        chosen = self.position >= fault.get("from_position", 0)
        decode = self.position >= self.prompt_length
        if "phase" in fault:
            chosen &= decode if fault["phase"] == "decode" else ~decode
        if "slot" in fault:
            chosen &= self.slot == fault["slot"]
        if "prompt_length" in fault:
            chosen &= self.prompt_length == fault["prompt_length"]
        if "position" in fault:
            chosen &= self.position == fault["position"]
        return chosen

    def module(self, fault):
        return self.model.get_submodule(fault["module"])

    def kernel_of(self, fault):
        return self.module(fault).attn

    def put(self, owner, name, value):
        if name in vars(owner) or not callable(value):
            old = getattr(owner, name)
            self.undo.append(lambda: setattr(owner, name, old))
        else:
            self.undo.append(lambda: delattr(owner, name))
        setattr(owner, name, value)

    def after(self, module, change):
        """In front of other hooks, as if the module itself computed this."""

        def hook(module, args, options, output):
            if output is None:  # It fills a tensor that it is given.
                output = inspect.signature(module.forward).bind(*args, **options).arguments["output"]
            rows = output[0] if isinstance(output, tuple) else output
            change(rows[0] if rows.ndim == 3 else rows)

        self.undo.append(module.register_forward_hook(hook, prepend=True, with_kwargs=True).remove)

    def before(self, module, change):
        self.undo.append(module.register_forward_pre_hook(lambda module, args: change(*args), prepend=True).remove)

    def edit(self, tensor, change):
        old = tensor.data.clone()
        change(tensor.data)
        self.undo.append(lambda: tensor.data.copy_(old))

    def linear_as(self, layer, apply):
        """Changes what the layer computes with, whether or not its weights are packed."""
        layer = getattr(layer, "base_layer", layer)
        method, original = copy.copy(layer.quant_method), layer.quant_method.apply
        method.apply = lambda layer, x, bias=None: apply(lambda rows=x, bias=bias: original(layer, rows, bias), x)
        self.put(layer, "quant_method", method)

    # Faults of arithmetic: the weights stay as they are.

    def output_scale(self, fault):
        def change(rows):
            chosen = self.rows(fault)
            rows = rows[: len(chosen)]
            rows[chosen] = (rows[chosen].float() * fault["by"]).to(rows.dtype)

        self.after(self.module(fault), change)

    def scale_in_tower(self, fault):
        """A tower's rows are not those of the step."""
        self.undo.append(
            self.module(fault)
            .register_forward_hook(lambda module, args, output: (output[0] * fault["by"], None))
            .remove
        )

    def output_noise(self, fault):
        import torch

        def change(rows):
            noise = torch.randn(rows.shape, generator=torch.Generator().manual_seed(len(rows)))
            noise *= fault["by"] * rows.float().square().mean(1, keepdim=True).sqrt() * self.rows(fault)[:, None]
            rows.copy_(rows.float() + noise)

        self.after(self.module(fault), change)

    def attention_never_called(self, fault):
        layer = self.module(fault)

        def forward(positions, hidden, residual):
            hidden, residual = layer.post_attention_layernorm(hidden, residual)
            return layer.mlp(hidden), residual

        self.put(layer, "forward", forward)

    def attention_scale(self, fault):
        attention = self.kernel_of(fault).impl
        self.put(attention, "scale", attention.scale * fault["by"])

    def zero_query_head(self, fault):
        size = self.module(fault).head_dim

        def change(query, *rest):
            query[:, fault["head"] * size : (fault["head"] + 1) * size] = 0

        self.before(self.kernel_of(fault), change)

    def activation(self, fault):
        import torch.nn.functional as functional

        function, mlp = getattr(functional, fault["name"]), self.module(fault)
        if hasattr(mlp, "act_fn"):
            self.put(mlp.act_fn, "forward", lambda x, *rest: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1])
        else:
            shared, mlp.act = mlp.act, copy.copy(mlp.act)  # vLLM gives every layer the same one.
            mlp.act.forward = function
            self.undo.append(lambda: setattr(mlp, "act", shared))

    def rope_base(self, fault):
        rotary = next(module.rotary_emb for module in self.model.modules() if hasattr(module, "rotary_emb"))
        self.put(rotary, "base", float(fault["base"]))
        self.edit(rotary.cos_sin_cache, lambda table: table.copy_(rotary._compute_cos_sin_cache()))

    def rope_last_position(self, fault):
        """Every later position gets the angles of this one."""
        rotary = next(module.rotary_emb for module in self.model.modules() if hasattr(module, "rotary_emb"))
        self.edit(rotary.cos_sin_cache, lambda table: table[fault["last"] :].copy_(table[fault["last"]].clone()))

    def lookup_zeros(self, fault):
        """The table is right, and the lookup gives zeros from this id on."""

        def hook(module, args, rows):
            rows[args[0] >= fault["from_id"]] = 0

        self.undo.append(self.module(fault).register_forward_hook(hook, prepend=True).remove)

    def rope_shift(self, fault):
        """Decode steps rotate by the wrong position."""
        attention = self.module(fault)
        forward = attention.forward
        self.put(
            attention,
            "forward",
            lambda positions, hidden_states: forward(positions + fault["by"] * self.rows(fault), hidden_states),
        )

    def norm_epsilon(self, fault):
        norm = self.module(fault)
        self.put(norm, "variance_epsilon" if hasattr(norm, "variance_epsilon") else "eps", fault["epsilon"])

    def mask(self, fault):
        """A prompt's rows see only a window, or see the future."""
        import torch

        attention, held = self.kernel_of(fault), []

        def change(output):
            query, key, value = (part.float().unflatten(1, (-1, attention.head_size)).transpose(0, 1) for part in held)
            back = self.position[:, None] - self.position
            seen = (
                (self.slot[:, None] == self.slot) & (back >= -fault.get("ahead", 0)) & (back < fault.get("window", 1e9))
            )
            mixed = torch.nn.functional.scaled_dot_product_attention(
                query[None], key[None], value[None], seen, scale=attention.impl.scale, enable_gqa=True
            )
            whole = torch.isin(self.slot, self.slot[self.position == 0])
            output[whole] = mixed[0].transpose(0, 1).flatten(1)[whole].to(output.dtype)

        self.before(attention, lambda *parts: held.__setitem__(slice(None), parts))
        self.after(attention, change)

    def cache_precision(self, fault):
        import torch

        def change(query, key, value):
            for part in (key, value):
                part.copy_(part.to(getattr(torch, fault["dtype"])).to(part.dtype))

        self.before(self.kernel_of(fault), change)

    def cache_write_lost(self, fault):
        def change(query, key, value):
            value[self.rows(fault)] = 0

        self.before(self.kernel_of(fault), change)

    def residual_scale(self, fault):
        def change(hidden, residual):
            residual.mul_(fault["by"])

        self.before(self.module(fault), change)

    def logits_scale(self, fault):
        self.after(self.model.logits_processor, lambda logits: logits.copy_(logits.float() * fault["by"]))

    def sampler_temperature(self, fault):
        """The reported log-probabilities stay right, and the draws do not."""
        sampler = self.runner.sampler
        sample = sampler.sample
        self.put(sampler, "sample", lambda logits, *rest, **options: sample(logits / fault["by"], *rest, **options))

    def sampler_ignores_top_k(self, fault):
        sampler = self.runner.sampler
        sample = sampler.sample

        def without_top_k(logits, settings, *rest, **options):
            return sample(logits, dataclasses.replace(settings, top_k=None), *rest, **options)

        self.put(sampler, "sample", without_top_k)

    def adapter_scale(self, fault):
        """With a phase, it acts on steps that hold no row of the other phase."""
        layer = self.module(fault)
        apply = layer._apply_lora_to_output

        def scaled(x, output):
            base = output.clone()
            change = apply(x, output).float() - base.float()
            change[self.rows(fault)] *= fault["by"]
            return (base.float() + change).to(base.dtype)

        self.put(layer, "_apply_lora_to_output", scaled)

    # Faults of experts and of recurrent layers. The module is the block.

    def inner(self, fault, attribute):
        return next(module for module in self.module(fault).modules() if hasattr(module, attribute))

    def routing_as(self, fault, change):
        """`change` gets the weights, the chosen experts and the number of experts, and gives the first two anew."""
        router = self.inner(fault, "routed_experts").router
        route = router._compute_routing

        def changed(hidden, logits, *rest, **options):
            return change(*route(hidden, logits, *rest, **options), logits.shape[1])

        self.put(router, "_compute_routing", changed)

    def router_wrong(self, fault):
        """Each token goes to the neighbours of the experts that its scores call for."""
        self.routing_as(fault, lambda weights, chosen, count: (weights, (chosen + 1) % count))

    def routing_scale(self, fault):
        self.routing_as(fault, lambda weights, chosen, count: (weights * fault["by"], chosen))

    def last_choice_dropped(self, fault):
        def without_least(weights, chosen, count):
            is_least = weights == weights.amin(1, keepdim=True)
            return weights.masked_fill(is_least & self.rows(fault)[:, None], 0), chosen

        self.routing_as(fault, without_least)

    def expert_scale(self, fault):
        experts = self.inner(fault, "routed_experts").routed_experts
        self.edit(experts.w2_weight, lambda values: values[fault["expert"]].mul_(fault["by"]))

    def experts_swapped(self, fault):
        experts = self.inner(fault, "routed_experts").routed_experts
        for weight in (experts.w13_weight, experts.w2_weight):
            self.edit(weight, lambda values: values[:2].copy_(values[[1, 0]]))

    def shared_expert_dropped(self, fault):
        inner = self.module(fault).named_modules()
        self.after(next(module for name, module in inner if re.search(SHARED_EXPERT, name)), lambda rows: rows.zero_())

    def state_leaks(self, fault):
        """A new request begins with the state that the last one left."""
        from vllm.forward_context import get_forward_context

        mixer, left = self.inner(fault, "get_state_shape"), []

        def new_slots(step):
            if hasattr(step, "non_spec_state_indices_tensor"):
                return step.non_spec_state_indices_tensor[step.num_decodes :].long()
            return step.state_indices_tensor_p.reshape(step.num_prefills, -1)[:, 0].long()

        def leak(*args):
            steps = get_forward_context().attn_metadata
            step = steps[mixer.prefix] = copy.copy(steps[mixer.prefix])
            if not step.num_prefills or not left:
                return
            for cache, state in zip(mixer.kv_cache, left, strict=True):
                cache[new_slots(step)] = state
            for flag in ("has_initial_state", "prefill_has_initial_state", "has_initial_states_p"):
                if getattr(step, flag, None) is not None:
                    setattr(step, flag, getattr(step, flag) | True)
                    step.prep_initial_states = True

        def keep(module, args, output):
            if (step := get_forward_context().attn_metadata[mixer.prefix]).num_prefills:
                left[:] = [cache[new_slots(step)[-1]].clone() for cache in mixer.kv_cache]

        self.before(mixer, leak)
        self.undo.append(mixer.register_forward_hook(keep).remove)

    # Faults of the weights.

    def weight_scale(self, fault):
        layer = self.module(fault)
        if hasattr(layer, "quant_method") and not hasattr(layer, "embedding_dim"):
            self.linear_as(layer, lambda apply, x: (apply().float() * fault["by"]).to(x.dtype))
        else:
            self.edit(layer.weight, lambda weight: weight.copy_(weight.float() * fault["by"]))

    def weight_row_lost(self, fault):
        import torch

        self.linear_as(self.module(fault), lambda apply, x: apply().index_fill(1, torch.tensor([fault["row"]]), 0))

    def weights_swapped(self, fault):
        other = self.model.get_submodule(fault["other"])
        method = other.quant_method
        self.linear_as(self.module(fault), lambda apply, x: method.apply(other, x, None))

    def adapter_weight_scale(self, fault):
        self.edit(self.module(fault).lora_b_stacked[0], lambda values: values.mul_(fault["by"]))

    def bias_lost(self, fault):
        self.edit(self.module(fault).bias, lambda bias: bias.zero_())

    def quantisation_scale(self, fault):
        weight = self.module(fault).weight
        state = weight.bnb_quant_state[0]
        scales = state.state2.absmax if getattr(state, "nested", False) else getattr(state, "absmax", state)
        self.edit(scales, lambda values: values.mul_(fault["by"]))

    # Faults of quantised layers. They change what the kernel was given as it loaded.

    def shard_scale(self, fault):
        """One projection of a joined layer has its neighbour's scales."""
        layer = self.module(fault)
        scales, sizes = _scales_of(layer), layer.output_partition_sizes
        axis = scales.shape.index(sum(sizes))
        self.edit(scales, lambda values: values.split(sizes, axis)[-1].copy_(values.split(sizes, axis)[-2]))

    def layer_scale(self, fault):
        self.edit(_scales_of(self.module(fault)), lambda values: values.mul_(fault["by"]))

    def expert_scales(self, fault):
        experts = self.inner(fault, "routed_experts").routed_experts
        self.edit(experts.w2_weight_scale, lambda values: values[fault["expert"]].mul_(fault["by"]))

    def zero_point(self, fault):
        """Each word holds eight of them."""
        self.edit(self.module(fault).qzeros, lambda words: words.add_(0x11111111))

    def group_order(self, fault):
        self.edit(self.module(fault).scales, lambda groups: groups.copy_(groups.roll(1, 0)))

    def cache_scale(self, fault):
        """Keys are read with another scale than they were stored with."""
        attention = self.kernel_of(fault)
        attend, reader = attention.impl.forward, copy.copy(attention)
        vars(reader)["_k_scale"] = attention._k_scale * fault["by"]
        self.put(attention.impl, "forward", lambda layer, *args, **options: attend(reader, *args, **options))

    # Failures.

    def not_finite(self, fault):
        self.after(self.module(fault), lambda rows: rows.fill_(float("nan")))

    def says_what_runs(self, fault):
        """No fault. It lets a test see that it has the runner and the scheduling that it asked for."""
        said = {"runner": type(self.runner).__module__, "async": self.runner.scheduler_config.async_scheduling}
        Path(fault["file"]).write_text(json.dumps(said))

    def killed(self, fault):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self, fault):
        if "only_with" in fault and not Path(self.runner.model_config.model, fault["only_with"]).exists():
            return
        if "marker" in fault:
            Path(fault["marker"]).write_text(str(os.getpid()))
        time.sleep(3600)

    def raises(self, fault):
        raise RuntimeError(fault["text"])

    # Harmless changes of arithmetic, of the kinds by which one kernel differs from another.

    def linears(self):
        from vllm.model_executor.layers.linear import LinearBase

        return [module for module in self.model.modules() if isinstance(module, LinearBase)]

    def called_directly(self, fault):
        """A refactoring, after which the layer calls the module's `forward`, and no hook sees that."""
        path, _, name = fault["module"].rpartition(".")
        layer, module = self.model.get_submodule(path), self.module(fault)
        forward = layer.forward

        def without_hooks(*args, **options):
            with mock.patch.dict(vars(layer), {name: module.forward}):
                return forward(*args, **options)

        self.put(layer, "forward", without_hooks)

    def experts_need_a_step(self, fault):
        """A refactoring, after which experts cannot be called as a probe calls them."""
        from vllm.forward_context import is_forward_context_available

        experts = self.inner(fault, "routed_experts").routed_experts
        forward = experts.forward_modular

        def only_in_a_step(*args, **options):
            if not is_forward_context_available():
                raise AttributeError("planted: no such method")
            return forward(*args, **options)

        self.put(experts, "forward_modular", only_in_a_step)

    def hooks_passed_by(self, fault):
        """A fast path for decode steps, which no probe sees."""
        path, _, name = fault["module"].rpartition(".")
        module = self.module(fault)

        def call(*args):
            return (module.forward if self.rows({"phase": "decode"}).all() else module)(*args)

        class Proxy:
            __call__ = staticmethod(call)

            def __getattr__(self, attribute):
                return getattr(module, attribute)

        vars(self.model.get_submodule(path))[name] = Proxy()

    def split_sums(self, fault):
        """Each product is summed in two halves, which are rounded apart, as over two ranks."""

        def in_halves(apply, x):
            first, second = x.clone(), x.clone()
            first[:, 1::2], second[:, ::2] = 0, 0
            return apply(first) + apply(second, None)

        for layer in self.linears():
            self.linear_as(layer, in_halves)

    def float32_products(self, fault):
        """Another kernel: float32 throughout, and the terms in reverse order."""
        import torch

        for layer in self.linears():
            eye = torch.eye(layer.input_size_per_partition, dtype=layer.params_dtype)
            weight = layer.weight.data.T if layer.weight.numel() else layer.quant_method.apply(layer, eye, None)
            weight, bias = weight.float().flip(0), 0 if layer.bias is None else layer.bias.data.float()

            def product(apply, x, weight=weight, bias=bias):
                # The weight audit asks for the product without the bias.
                return (x.float().flip(1) @ weight + (bias if apply.__defaults__[1] is not None else 0)).to(x.dtype)

            self.linear_as(layer, product)

    def float32_elementwise(self, fault):
        """Norms and activations round once, as fused kernels do."""
        import torch

        silu, gelu = torch.nn.functional.silu, torch.nn.functional.gelu

        def norm(module, x, residual=None):
            total = x.float() if residual is None else x.float() + residual.float()
            scale = (total.square().mean(-1, keepdim=True) + module.variance_epsilon).rsqrt()
            normed = (total * scale * module.weight.float()).to(x.dtype)
            return normed if residual is None else (normed, total.to(x.dtype))

        for module in self.model.modules():
            if type(module).__name__ == "RMSNorm":
                self.put(module, "forward", lambda *args, module=module: norm(module, *args))
            elif type(module).__name__ == "SiluAndMul":
                self.put(module, "forward", lambda x: (silu(x.float().chunk(2, -1)[0]) * x.chunk(2, -1)[1]).to(x.dtype))
            elif type(module).__name__ == "NewGELU":
                self.put(module, "forward", lambda x: gelu(x.float(), approximate="tanh").to(x.dtype))


class BackendPlants(OnTransformersBackend, Plants):
    pass
