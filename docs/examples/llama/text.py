"""From text to a model's tokens, and back."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .checkpoint import ModelError, existing, read_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def load_tokenizer(folder: Path) -> Tokenizer:
    """It neither cuts nor pads."""
    from tokenizers import Tokenizer, decoders

    if not hasattr(decoders, "DecodeStream"):
        raise ModelError("this needs another version of tokenizers: pip install 'tokenizers>=0.22,<1'")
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
    if not path.exists() and not isinstance(settings.get("chat_template"), str):
        raise ModelError(f"{folder} has no chat template. Leave out --chat")
    names = {key: value for key, value in settings.items() if key.endswith("_token")}
    names = {key: value.get("content") if isinstance(value, dict) else value for key, value in names.items()}
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    try:
        template = jinja.from_string(path.read_text("utf-8") if path.exists() else settings["chat_template"])
        turns = [{"role": "user", "content": message}]
        return str(template.render(names, messages=turns, add_generation_prompt=True, strftime_now=time.strftime))
    except Exception as error:  # a template can raise anything
        raise ModelError(f"the chat template of {folder} fails: {error}. Leave out --chat") from None


def continuation(tokenizer: Tokenizer, prompt: Sequence[int]) -> Callable[[Sequence[int]], str]:
    """Gives the text of each next few tokens. A character that they leave unfinished comes with the next."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=True)

    def text(tokens: Sequence[int]) -> str:
        return "".join(stream.step(tokenizer, token) or "" for token in tokens)

    text(prompt)  # whether a token begins with a space depends on what is before it
    return text
