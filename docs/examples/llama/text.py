"""From text to a model's tokens, and back."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .checkpoint import ModelError, existing, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    """It neither cuts nor pads."""
    from tokenizers import Tokenizer

    if not hasattr(Tokenizer, "encode_batch"):
        raise ModelError("this needs the interface that tokenizers had before 1.0: pip install 'tokenizers<1'")
    path = existing(folder, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library has no class of its own
        raise ModelError(f"{path} cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def as_chat(folder: Path, message: str) -> str:
    """A user's turn and the start of the reply, in the model's own template. That runs in Jinja's sandbox."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings, path = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    if not path.exists() and not settings.get("chat_template"):
        raise ModelError(f"{folder} has no chat template. Leave out --chat")
    names = {key: value for key, value in settings.items() if key.endswith("_token")}
    names = {key: value.get("content") if isinstance(value, dict) else value for key, value in names.items()}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    try:
        source = path.read_text("utf-8") if path.exists() else settings["chat_template"]
        source = source if isinstance(source, str) else {each["name"]: each["template"] for each in source}["default"]
        template = jinja.from_string(re.sub(r"({%-?\s*(end)?)generation\b", r"\1with", source))  # a mark for training
        turns = [{"role": "user", "content": message}]
        return str(template.render(names, messages=turns, add_generation_prompt=True, strftime_now=time.strftime))
    except Exception as error:  # a template can raise anything
        raise ModelError(f"the chat template of {folder} fails: {error}. Leave out --chat") from None


class Speller:
    """Gives the text of new tokens as they come. The library's DecodeStream fails on a stray byte, and cannot flush."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode, self._new = tokenizer.decode, list[int]()
        self._before = list(prompt)  # whether a token begins with a space depends on what is before it

    def add(self, tokens: Sequence[int]) -> str:
        """Tokens that stop inside a character are held back."""
        self._new += tokens
        return "" if self._decode(self._new).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        shown, whole, alone = map(self._decode, (self._before, self._before + self._new, self._new))
        self._before, self._new = self._new if alone else self._before, []
        return str(whole[len(shown) :] if whole.startswith(shown) else alone)
