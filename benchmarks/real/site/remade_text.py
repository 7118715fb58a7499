"""Faults of text in and out. They reach the front end only where the engine runs in its process."""

from remade_loading import Load, Model, force_arguments


def chat_bos_twice(load: Load) -> Model:
    """A rendered chat is tokenised as a plain prompt is."""
    from vllm import LLM

    force_arguments(LLM, "_preprocess_chat", tokenization_kwargs={"add_special_tokens": True})
    return load.model()


def eos_list_ignored(load: Load) -> Model:
    """Requests learn nothing from generation_config.json."""
    from vllm import SamplingParams

    update = SamplingParams.update_from_generation_config
    SamplingParams.update_from_generation_config = lambda params, config, eos=None: update(params, {}, eos)
    return load.model()


def stop_only_at_token_end(load: Load) -> Model:
    """A stop string counts only where the text so far ends with it."""
    from vllm.v1.engine import detokenizer

    def at_end(
        output_text: str, new_char_count: int, stop: list[str], include_in_output: bool
    ) -> tuple[str, int] | None:
        for string in stop:
            if output_text.endswith(string):
                return string, -1 if include_in_output else len(output_text) - len(string)
        return None

    detokenizer.check_stop_strings = at_end
    return load.model()
