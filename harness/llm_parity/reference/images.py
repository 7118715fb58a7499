"""From a chat with images to the model's inputs, as transformers' processor does it."""

from typing import Any

import torch
from PIL import Image, ImageOps

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.skeleton import quietly
from llm_parity.errors import InputError, describe
from llm_parity.records.images import ImageChat, image_part, images_in
from llm_parity.system.pictures import opened

Inputs = dict[str, Any]


def decoded(url: str) -> Image.Image:
    """As transformers' `load_image` does, which would also fetch a URL or read a file."""
    return ImageOps.exif_transpose(opened(url)).convert("RGB")


def pixel_key(inputs: Inputs) -> str:
    """Processors have several names for the pixels, which are the largest of their outputs but for masks."""
    tensors = {key: value for key, value in inputs.items() if isinstance(value, torch.Tensor) and "mask" not in key}
    return max(tensors, key=lambda key: tensors[key].numel())


class ReferenceProcessor:
    def __init__(self, model: Checkpoint, trust_remote_code: bool) -> None:
        from transformers import AutoProcessor  # It imports torchvision, which a text model does not need.

        self._source = model.source
        try:
            with quietly():
                self._processor = AutoProcessor.from_pretrained(model.folder, trust_remote_code=trust_remote_code)
                self.settings = self._processor.image_processor
        except Exception as error:
            raise InputError(
                f"transformers cannot load the processor of {model.source} ({describe(error, 300)}). "
                "Save it again, or check text alone with --scenario plain."
            ) from None

    def chat(self, messages: tuple[dict[str, Any], ...]) -> ImageChat:
        if self._processor.chat_template:
            return ImageChat(messages=messages)
        contents = (said.get("content") or "" for said in messages)
        texts = (c if isinstance(c, str) else " ".join(filter(None, (p.get("text") for p in c))) for c in contents)
        bare = ImageChat(messages=messages, text="\n".join(texts))
        try:  # Some processors put the placeholders in by themselves.
            if self.placeholder_span(self.token_ids(bare)):
                return bare
        except InputError:
            pass
        placeholders = str(getattr(self._processor, "image_token", "")) * len(images_in(messages))
        return bare.but(text=f"{placeholders}{bare.text}")

    def alone(self, url: str) -> ImageChat:
        return self.chat(({"role": "user", "content": [image_part(url), {"type": "text", "text": "Hello"}]},))

    def inputs(self, chat: ImageChat, images: list[Image.Image] | None = None, **settings: Any) -> Inputs:
        """`images` and `settings` stand in place of the chat's images and of the processor's own settings."""
        processor, images = self._processor, images or list(map(decoded, chat.images))
        try:
            with quietly():
                text = chat.text or processor.apply_chat_template(_for_template(chat), add_generation_prompt=True)
                bos = processor.tokenizer.bos_token
                if not chat.text and bos and text.startswith(bos):
                    settings["add_special_tokens"] = False
                inputs = processor(text=[text], images=[images], return_tensors="pt", **settings)
        except Exception as error:
            raise InputError(
                f"The processor of {self._source} refuses a prompt with images ({describe(error, 200)}). "
                "Change that prompt, or check text alone with --scenario plain."
            ) from None
        return {key: value for key, value in inputs.items() if key != "labels"}

    def token_ids(self, chat: ImageChat) -> tuple[int, ...]:
        return tuple(self.inputs(chat)["input_ids"][0].tolist())

    def placeholder_span(self, token_ids: tuple[int, ...]) -> range:
        """Return the positions from the first placeholder to the last."""
        places = [at for at, token in enumerate(token_ids) if token == self.placeholder]
        return range(places[0], places[-1] + 1) if places else range(0)

    @property
    def placeholder(self) -> int | None:
        token = getattr(self._processor, "image_token", None)
        named = getattr(self._processor.tokenizer, "image_token_id", None)
        return named or (token and self._processor.tokenizer.convert_tokens_to_ids(str(token)))

    @property
    def level(self) -> float:
        """How much a pixel's value changes with one of its 256 levels."""
        spread = self.settings.image_std if getattr(self.settings, "do_normalize", False) else 1.0
        factor = self.settings.rescale_factor if getattr(self.settings, "do_rescale", False) else 1.0
        return float(factor / torch.tensor(spread, dtype=torch.float32).mean())


def _for_template(chat: ImageChat) -> list[dict[str, Any]]:
    def parts(content: Any) -> list[dict[str, Any]]:
        if not isinstance(content, list):
            return [{"type": "text", "text": content or ""}]
        return [{"type": "image"} if "image_url" in part else part for part in content]

    return [said | {"content": parts(said.get("content"))} for said in chat.messages]


_loaded: dict[tuple[str, bool], ReferenceProcessor] = {}


def processor_for(model: Checkpoint, trust_remote_code: bool) -> ReferenceProcessor:
    if (key := (model.fingerprint, trust_remote_code)) not in _loaded:
        _loaded.clear()
        _loaded[key] = ReferenceProcessor(model, trust_remote_code)
    return _loaded[key]
