"""Runs the model: the prompt in chunks, and then new tokens in a loop on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

import hybrid as hy

from . import model
from .checkpoint import ModelError

BUCKETS = 32, 128, 512
"""A chunk of the prompt is padded to one of these lengths, so that a few plans serve every prompt."""
TOKENS_PER_VISIT = 8
"""That the device makes before it returns to the host."""


def require_fit(prompt: Sequence[int], positions: int) -> None:
    if not len(prompt):
        raise ModelError("the prompt has no tokens, so there is nothing to continue. Give some text")
    if len(prompt) > positions:
        raise ModelError(f"the prompt has {len(prompt):,} tokens, and the context holds {positions:,}. Shorten it")


class Generator:
    """One text at a time, of up to `positions` tokens. Its plans share the weights and the cache."""

    def __init__(self, config: model.Config, weights: model.Weights, positions: int, sampling: model.Sampling) -> None:
        self.config, self.positions, self._device = config, min(positions, config.context), weights.gain.device
        padded = -(-self.positions // BUCKETS[-1]) * BUCKETS[-1]
        self.state = model.State(config, padded, weights.gain.dtype, self._device)
        self._model = config, weights, self.state, sampling
        self._plans: dict[int, hy.ExecutionPlan] = {}
        self._resources = contextlib.ExitStack()

    def plan(self, tokens: int) -> hy.ExecutionPlan:
        """That of a bucket, or for one token that of decoding. Each is built when it is first needed."""
        if tokens not in self._plans:
            graph = model.decode(*self._model) if tokens == 1 else model.prefill(*self._model, tokens)
            self._plans[tokens] = self._resources.enter_context(hy.ExecutionPlan(graph, device=self._device))
        return self._plans[tokens]

    def prefill(self, prompt: Sequence[int], seed: int = 0) -> None:
        """Starts a new text, and chooses its next token."""
        require_fit(prompt, self.positions)
        if not all(0 <= token < self.config.vocabulary for token in prompt):
            raise ModelError(f"the prompt has a token outside the model's {self.config.vocabulary:,}")
        for start in range(0, len(prompt), BUCKETS[-1]):
            chunk = prompt[start : start + BUCKETS[-1]]
            tokens = np.zeros(min(bucket for bucket in BUCKETS if bucket >= len(chunk)), np.int32)
            tokens[: len(chunk)] = chunk
            self.plan(len(tokens)).execute(tokens=tokens, start=start, count=len(chunk), seed=seed)

    def generate(self, prompt: Sequence[int], max_tokens: int, seed: int = 0) -> Iterator[list[int]]:
        """The new tokens, a few at a time: up to an end token, which is the last, or until the cache is full."""
        self.prefill(prompt, seed)
        seen, end = len(prompt), min(len(prompt) + max_tokens, self.positions + 1)
        while seen < end:
            tokens = self.state.chosen[seen : int(self.state.length.numpy()[0])].numpy().tolist()
            if model.NO_TOKEN in tokens:
                if tokens[:-1]:
                    yield tokens[:-1]
                raise ModelError(
                    "the logits are not finite. The weights are damaged, or overflow float16: fetch them again, or "
                    "choose another dtype"
                )
            seen, ended = seen + len(tokens), tokens[-1] in self.config.end_tokens
            yield tokens
            if seen == end or ended:
                return
            self.plan(1).execute(count=min(TOKENS_PER_VISIT, end - seen), seed=seed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()
