"""A conversation through the model's chat template, with a mask of the tokens that are the assistant's answers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpar.arrays import Array
from mpar.errors import UsageError
from mpar.sources.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
MARKS_ANSWERS = re.compile(r"{%-?\s*generation\s*-?%}")


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.path and tokenizer.auto.chat_template)


def checked_messages(value: Any, where: str) -> Messages:
    """Tables give every message every key, so those without a value are left out."""
    if not isinstance(value, list) or not all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in value):
        raise UsageError(f'{where} must be a list of messages such as {{"role": "user", "content": "Hello"}}')
    return [{key: item for key, item in message.items() if item is not None} for message in value]


def encode_chat(tokenizer: Tokenizer, messages: Messages, first: int, tools: Any, where: str) -> tuple[Array, Array]:
    """The ids, and which of them belong to an assistant's message from number `first` on."""
    if not has_template(tokenizer):
        name = tokenizer.path or "the tokenizer `bytes`"
        raise UsageError(f"{where} is a conversation, and {name} has no chat template; name a --tokenizer with one")

    def apply(part: Messages, **settings: Any) -> Any:
        try:
            return tokenizer.auto.apply_chat_template(list(part), tools=tools, **settings)
        except Exception as error:  # a template raises what it likes, such as that roles must alternate
            raise UsageError(f"{where}: the chat template refuses it: {error}") from None

    whole = apply(messages, tokenize=False)
    ids, ends = tokenizer.encode_with_ends(whole)
    if MARKS_ANSWERS.search(tokenizer.auto.get_chat_template(tools=tools)):
        marked = apply(messages, return_dict=True, return_assistant_tokens_mask=True)["assistant_masks"]
        start = _agreeing(apply(messages[:first], tokenize=False), whole) if first else 0
        return ids, np.array(marked, bool) & (ends > start)

    # An answer is what the template adds after it has prompted for one.
    is_answer = np.zeros(len(ids), bool)
    for number in range(max(first, 1), len(messages)):
        if messages[number]["role"] == "assistant":
            prompt = apply(messages[:number], tokenize=False, add_generation_prompt=True)
            answered = apply(messages[: number + 1], tokenize=False)
            start, stop = _span(whole, prompt, answered, messages[number].get("content"), where)
            is_answer |= (ends > start) & (ends <= stop)
    return ids, is_answer


def _agreeing(start: str, whole: str) -> int:
    """How many of their first characters are the same."""
    if whole.startswith(start):
        return len(start)
    return next((at for at, (a, b) in enumerate(zip(start, whole, strict=False)) if a != b), len(whole))


def _span(whole: str, prompt: str, answered: str, content: Any, where: str) -> tuple[int, int]:
    """Where an answer lies in the whole conversation, with the marks that end its turn."""
    start = _agreeing(prompt, whole)
    if whole.startswith(answered):
        return start, len(answered)
    # Some templates write the last answer in another way than earlier ones, as Qwen3's does for its reasoning.
    text = content.rpartition("</think>")[2].strip() if isinstance(content, str) else ""
    ending = answered[answered.rfind(text) :] if text and text in answered else ""
    if not ending or (found := whole.find(ending, start)) < 0:
        raise UsageError(f"{where}: mpar cannot find an answer in the template's text; give input_ids and labels")
    return start, found + len(ending)
