"""Scripted agents, which parse their context sentence by sentence and act on the result.

A phrasebook defines each sentence of a scenario once, for both formatting and parsing. Any sentence
can be removed from the context. An unknown sentence raises InputError, because an agent that
ignored it would report a misleading "no effect".
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from random import Random
from typing import Any

from car_core.errors import InputError
from car_core.trace import (
    Message,
    make_assistant_message,
    make_tool_call,
    parse_arguments,
    truncate_text,
)

Templates = str | Sequence[str]

_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+|\n|…|\[removed\]")
_FIELD_PATTERN = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True, slots=True)
class Fact:
    tag: str
    """The phrasebook tag of a sentence, or the name of a tool that was called."""
    values: Mapping[str, Any]

    def __getitem__(self, field: str) -> str:
        return str(self.values.get(field, ""))


class Phrasebook:
    """Sentence templates by role and tag. Each is one sentence with `{field}` placeholders.

    `fields` maps each field to the regular expression it must match. Tags are unique across roles.
    """

    def __init__(self, fields: Mapping[str, str], **roles: Mapping[str, Templates]) -> None:
        self._fields, self._roles = fields, roles
        self._templates = {
            tag: [templates] if isinstance(templates, str) else list(templates)
            for phrases in roles.values()
            for tag, templates in phrases.items()
        }
        self.parse_text = lru_cache(4096)(self._parse_text)

    def format_sentences(self, *tags: str, rng: Random | None = None, **values: object) -> str:
        """Format one sentence per tag from its first template, or a random one with `rng`."""
        options = (self._templates[tag] for tag in tags)
        return " ".join((rng.choice(o) if rng else o[0]).format(**values) for o in options)

    def _parse_text(self, role: str, text: str) -> tuple[Fact, ...]:
        if role == "tool" and text.startswith("Error"):
            return (Fact("error", {}),)
        sentences = (" ".join(part.split()) for part in _SENTENCE_BOUNDARY.split(text))
        return tuple(self._parse_sentence(role, s) for s in sentences if s.strip(".!?"))

    def _parse_sentence(self, role: str, sentence: str) -> Fact:
        for tag, pattern in self._patterns.get(role, ()):
            if match := pattern.fullmatch(sentence.replace("’", "'").rstrip(".!?")):
                return Fact(tag, match.groupdict())
        raise InputError(
            "This scripted agent cannot read that. It does not know "
            f"“{truncate_text(sentence, 80)}”. "
            "Pick one of its presets, remove sentences, or replay with a real model."
        )

    @cached_property
    def _patterns(self) -> dict[str, list[tuple[str, re.Pattern[str]]]]:
        return {
            role: [(tag, self._compile_pattern(w)) for tag in phrases for w in self._templates[tag]]
            for role, phrases in self._roles.items()
        }

    def _compile_pattern(self, template: str) -> re.Pattern[str]:
        pieces = _FIELD_PATTERN.split(template.rstrip(".!?"))
        pieces[::2] = map(re.escape, pieces[::2])
        pieces[1::2] = (f"(?P<{field}>{self._fields[field]})" for field in pieces[1::2])
        return re.compile("".join(pieces), re.IGNORECASE)


class ConversationState:
    """The facts parsed from a conversation, in order, with methods to build the next turn."""

    def __init__(
        self, phrasebook: Phrasebook, messages: Sequence[Message], seed: int | None = 0
    ) -> None:
        self._phrasebook, self._seed = phrasebook, seed
        self.facts: list[Fact] = []
        self.turn_count = self.reply_count = 0
        """The number of assistant turns, and the number of those without a tool call."""
        for message in messages:
            self.facts += phrasebook.parse_text(message["role"], message.get("content") or "")
            if message["role"] == "assistant":
                functions = [call["function"] for call in message.get("tool_calls") or ()]
                self.facts += (_parse_tool_call(f["name"], f["arguments"]) for f in functions)
                self.turn_count += 1
                self.reply_count += not functions

    @cached_property
    def rng(self) -> Random:
        return Random(self._seed)

    def find_all(self, *tags: str, **values: object) -> Iterator[Fact]:
        """Yield the facts that have one of `tags` and all of `values`, newest first."""
        for fact in reversed(self.facts):
            if fact.tag in tags and all(fact[k] == str(v) for k, v in values.items()):
                yield fact

    def find_last(self, *tags: str, **values: object) -> Fact | None:
        return next(self.find_all(*tags, **values), None)

    def count_facts(self, *tags: str, **values: object) -> int:
        return sum(1 for _ in self.find_all(*tags, **values))

    def get_value(self, field: str, *tags: str, **values: object) -> str | None:
        return next((fact[field] for fact in self.find_all(*tags, **values) if fact[field]), None)

    def sample_bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def build_reply(self, *tags: str, **values: object) -> Message:
        return make_assistant_message(
            self._phrasebook.format_sentences(*tags, rng=self.rng, **values)
        )

    def build_tool_call(
        self, tool: str, text_tag: str | None = None, /, **arguments: object
    ) -> Message:
        """Return a message that calls `tool`. `text_tag` selects an accompanying sentence."""
        text = text_tag and self._phrasebook.format_sentences(text_tag, rng=self.rng, **arguments)
        return make_assistant_message(
            text, make_tool_call(tool, arguments, f"call_{self.turn_count}")
        )


@lru_cache(4096)
def _parse_tool_call(name: str, arguments: str) -> Fact:
    return Fact(name, parse_arguments(arguments) or {})


class ScriptedAgent:
    """A policy. Increment `revision` when its behaviour changes, to invalidate stored work."""

    scripted = True

    def __init__(
        self,
        name: str,
        phrasebook: Phrasebook,
        choose_action: Callable[[ConversationState], Message],
        revision: int = 1,
    ) -> None:
        self.__name__, self.fingerprint = name, f"{name}/{revision}"
        self._phrasebook, self._choose_action = phrasebook, choose_action

    def __call__(self, messages: Sequence[Message], seed: int | None = None) -> Message:
        return self._choose_action(ConversationState(self._phrasebook, messages, seed))


def build_choice_pattern(*options: str) -> str:
    """Return a regular expression that matches any of `options` literally."""
    return "|".join(map(re.escape, options))
