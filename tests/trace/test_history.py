"""A `MessageHistory` gives the same copies and JSON as a list, with less work."""

import json
import random

from car_core.trace import build_chat_history
from car_core.trace.history import HistoryEncoder
from car_core.trace.history_cache import HistoryCachePool, MessageHistory, copy_messages
from tests.support.refund_agent import MESSAGES


def test_incremental_encoding_equals_encoding_from_scratch():
    rng, encoder = random.Random(0), HistoryEncoder()
    for _ in range(50):
        history = MessageHistory()
        for _ in range(12):
            history.extend(rng.choices(MESSAGES, k=rng.randint(0, 3)))
            assert json.loads(encoder.encode(history)) == build_chat_history(list(history))


def test_a_pooled_cache_holds_nothing_from_an_earlier_rollout():
    rng, encoder, pool = random.Random(0), HistoryEncoder(), HistoryCachePool()
    recording = rng.choices(MESSAGES, k=230)
    for _ in range(40):
        history = MessageHistory()
        history.extend(recording[: rng.randint(195, 230)])
        with pool.acquire_cache(history):
            for _ in range(3):
                assert json.loads(encoder.encode(history)) == build_chat_history(list(history))
                assert copy_messages(history) == history
                history.extend(rng.choices(MESSAGES, k=2))


def test_copies_of_a_long_history_are_reused_until_one_is_mutated():
    history = MessageHistory()
    history.extend(MESSAGES * 50)
    first_copies = copy_messages(history)
    history.append(MESSAGES[1])
    assert copy_messages(history)[0] is first_copies[0]
    assert len(first_copies) == len(history) - 1
    for mutate in (
        lambda messages: messages.pop(0),
        lambda messages: messages[0].update(content="changed"),
        lambda messages: messages[3].pop("content"),
        lambda messages: messages[1].__setitem__("role", "system"),
    ):
        mutate(copy_messages(history))
        assert copy_messages(history) == [*MESSAGES * 50, MESSAGES[1]]
