"""Text in and out, as transformers does it."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.settings import id_list
from llm_parity.checkpoints.skeleton import load_config, quietly
from llm_parity.errors import InputError, describe
from llm_parity.records.api import NEUTRAL, Message, UnwritableError
from llm_parity.reference.assistant_turns import written_turn
from llm_parity.reference.chats import for_template, render_chat

_MARK = "Goodbye"


class ReferenceTokenizer:
    """The adapter's own tokenizer and generation settings where it has them, else the model's."""

    def __init__(
        self, model: Checkpoint, adapter: Checkpoint | None, trust_remote_code: bool, loaded: Any = None
    ) -> None:
        """`loaded` is a tokenizer that someone has in memory, in place of the files'."""
        self._model, self._adapter = model, adapter
        self.owner = adapter if adapter is not None and adapter.has_tokenizer else model
        self._tokenizer = self._load(trust_remote_code) if loaded is None else loaded

    def _load(self, trust_remote_code: bool) -> Any:
        if not self.owner.has_tokenizer:
            raise InputError(f"{self._model.source} has no tokenizer. Save the model's own into its folder.")
        config = load_config(self._model, trust_remote_code)
        try:
            with quietly():
                tokenizer = AutoTokenizer.from_pretrained(
                    self.owner.folder, config=config, trust_remote_code=trust_remote_code
                )
        except Exception as error:
            problem = describe(error, 300)
            raise InputError(
                f"The tokenizer of {self.owner.source} is unreadable ({problem}). Save it again."
            ) from None
        tokenizer.model_max_length = 2**62  # Lengths are checked against the model's context, with a message.
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def size(self) -> int:
        return len(self._tokenizer)

    @property
    def bos(self) -> int | None:
        return self._tokenizer.bos_token_id

    @property
    def eos(self) -> int | None:
        return self._tokenizer.eos_token_id

    @property
    def added_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self._tokenizer.added_tokens_decoder.items()}

    def encode(self, text: str, special: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=special))

    def count(self, text: str, query: str | None = None) -> int:
        """Return the number of tokens of a text, or of a pair."""
        return len(self._tokenizer.encode(*([text] if query is None else [query, text])))

    def encode_by_file(self, text: str, special: bool = True) -> list[int] | None:
        """Return what tokenizer.json says, which AutoTokenizer does not always follow."""
        return self._file.encode(text, add_special_tokens=special).ids if self._file else None

    @cached_property
    def _file(self) -> Tokenizer | None:
        path = self.owner.folder / "tokenizer.json"
        if path.name not in self.owner.files:
            return None
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()  # transformers sets these two anew for each call.
        tokenizer.no_padding()
        return tokenizer

    def decode_by_file(self, token_ids: list[int]) -> str | None:
        return self._file.decode(token_ids, skip_special_tokens=False) if self._file else None

    @property
    def class_name(self) -> str:
        return type(self._tokenizer).__name__

    def encode_chat(self, messages: list[dict[str, Any]], **options: Any) -> list[int]:
        """Apply the chat template. `options` are `tools` and `chat_template_kwargs`."""
        try:
            return render_chat(self._tokenizer, {"messages": messages, **options})
        except Exception as error:
            reason = f"refuses a chat ({describe(error, 200)})" if self.has_chat_template else "is missing"
            raise InputError(f"The chat template of {self.owner.source} {reason}. Use text prompts.") from None

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return for_template(self._tokenizer, messages)

    def written(self, chat: dict[str, Any], message: Message) -> list[int]:
        """Return the tokens with which the model would give this reply, and stop. It may raise UnwritableError."""
        ends = {self.decode([token]): token for token in (*self.ends, self.turn_end) if token is not None}
        text, end = written_turn(self._tokenizer, chat, message, list(filter(None, ends)))
        return self.ended(text, ends.get(end or ""))

    def ended(self, text: str, end: int | None = None) -> list[int]:
        """Return the tokens of a reply, with one at which engines stop."""
        if not self.ends:
            raise UnwritableError("the model has no token that ends a reply")
        anchor = self.encode("\n", special=False)  # SentencePiece puts a space before a text, but not within one.
        after = self.encode(f"\n{text}", special=False)
        ids = after[len(anchor) :] if after[: len(anchor)] == anchor else self.encode(text, special=False)
        if self.decode_after(anchor, ids).strip() != text.strip():
            raise UnwritableError("the tokenizer does not give the text back")
        return [*ids, end if end in self.ends else self.ends[0]]

    @property
    def ends(self) -> list[int]:
        return list(dict.fromkeys([*id_list(self.eos), *id_list(self._generation.get("eos_token_id"))]))

    @cached_property
    def turn_end(self) -> int | None:
        """The token of its own with which the template closes the assistant's turn, if it has one."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
        try:
            after = self._tokenizer.apply_chat_template(chat, tokenize=False).rpartition(_MARK)[2].lstrip()
        except Exception:
            return None
        closing = [token for token, text in self.added_tokens.items() if text.strip() and after.startswith(text)]
        return max(closing, key=lambda token: len(self.added_tokens[token]), default=None)

    def decode(self, token_ids: list[int], skip_special: bool = False) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special, clean_up_tokenization_spaces=False))

    def decode_after(self, before: list[int], token_ids: list[int], skip_special: bool = False) -> str:
        """Decode in context, since SentencePiece drops the space at the start of a text."""
        start = self.decode(before[-8:], skip_special)
        whole = self.decode(before[-8:] + token_ids, skip_special)
        return whole[len(start) :] if whole.startswith(start) else self.decode(token_ids, skip_special)

    def tokens_reading(self, text: str) -> list[int]:
        """Return the tokens that read so: within a text, or alone, or as the vocabulary spells them."""
        return self._by_text.get(text, [])

    @cached_property
    def _by_text(self) -> dict[str, list[int]]:
        table: dict[str, list[int]] = defaultdict(list)
        anchor = self.encode("a", special=False)
        for token, spelling in enumerate(self._tokenizer.convert_ids_to_tokens(list(range(self.size)))):
            for text in {self.decode_after(anchor, [token]), self.decode([token]), spelling}:
                if text and "\ufffd" not in text:
                    table[text].append(token)
        return table

    @cached_property
    def _generation(self) -> dict[str, Any]:
        of_adapter = self._adapter.json("generation_config.json") if self._adapter else {}
        return of_adapter or self._model.json("generation_config.json") or self._model.config

    @property
    def sampling_defaults(self) -> dict[str, list[float]]:
        """The values that the checkpoint gives each parameter. Without `do_sample`, transformers is greedy."""
        files = (self._generation, self._model.json("generation_config.json"))
        values = {name: [file[name] for file in files if isinstance(file.get(name), (int, float))] for name in NEUTRAL}
        return values | {"temperature": values["temperature"] + ([] if self._generation.get("do_sample") else [0])}

    @property
    def stop_strings(self) -> list[str]:
        strings = self._generation.get("stop_strings") or []
        return [strings] if isinstance(strings, str) else list(strings)

    @property
    def stop_tokens(self) -> set[int]:
        """With the stop strings that are tokens of their own, and the EOS that an adapter's tokenizer brings."""
        stops = set(id_list(self._generation.get("eos_token_id")))
        stops |= {index for index, text in self.added_tokens.items() if text in self.stop_strings}
        return stops | set(id_list(self.eos) if self.owner is self._adapter else ())

    @property
    def stop_candidates(self) -> list[int]:
        """Every token that some file names as an end."""
        files = (self._model.config, self._model.json("generation_config.json"))
        named = [token for file in files for token in id_list(file.get("eos_token_id"))]
        return sorted(self.stop_tokens | {*named, *id_list(self.eos)})


_loaded: dict[tuple[object, ...], ReferenceTokenizer] = {}


def tokenizer_for(model: Checkpoint, adapter: Checkpoint | None, trust_remote_code: bool) -> ReferenceTokenizer:
    """Return the reference's tokenizer. Cases of one model share theirs, since loading takes most of a second."""
    key = (model.source, model.fingerprint, adapter and (adapter.source, adapter.fingerprint), trust_remote_code)
    if key not in _loaded:
        if len(_loaded) >= 4:
            del _loaded[next(iter(_loaded))]
        _loaded[key] = ReferenceTokenizer(model, adapter, trust_remote_code)
    return _loaded[key]
