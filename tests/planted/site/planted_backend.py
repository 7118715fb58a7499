"""The faults that must be planted otherwise where vLLM runs transformers' own modules, as 0.36.0 does for Llama."""

import torch


def is_transformers_backend(model):
    return type(model).__module__.startswith("vllm.model_executor.models.transformers")


class _ThroughHooks:
    """The backend calls its attention kernel's `forward`, which passes hooks by."""

    def __init__(self, kernel):
        self.kernel, self.forward = kernel, kernel.__call__

    def __getattr__(self, name):
        return getattr(self.kernel, name)


class OnTransformersBackend:
    """Mixed into `Plants`."""

    def kernel_of(self, fault):
        block = self.module(fault)
        kernel = block._modules["attn"]
        vars(block)["attn"] = _ThroughHooks(kernel)
        self.undo.append(lambda: vars(block).pop("attn", None))
        return kernel

    def rotary(self):
        return next(module for module in self.model.modules() if hasattr(module, "inv_freq"))

    def attention_never_called(self, fault):
        layer = self.module(fault)
        self.put(layer, "forward", lambda hidden, **rest: hidden + layer.mlp(layer.post_attention_layernorm(hidden)))

    def rope_base(self, fault):
        def change(frequencies):
            frequencies.copy_(fault["base"] ** -(torch.arange(len(frequencies)) / len(frequencies)))

        self.edit(self.rotary().inv_freq, change)

    def rope_shift(self, fault):
        def shift(module, args, options):
            positions = self.position + fault["by"] * self.rows(fault)
            return args, options | {"position_embeddings": self.rotary()(options["hidden_states"], positions[None])}

        self.undo.append(self.module(fault).register_forward_pre_hook(shift, with_kwargs=True).remove)

    def residual_scale(self, fault):
        """The norm is given the stream itself, which the layer then adds to."""
        self.before(self.module(fault), lambda stream: stream.mul_(fault["by"]))
