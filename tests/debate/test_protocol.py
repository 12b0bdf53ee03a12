"""Tests of the debate protocol and its metrics."""

import asyncio
from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from car_core.api.debate import debate_question, debate_questions
from car_core.debate import Question
from car_core.errors import InputError
from car_core.models import ModelResponse
from car_core.trace import make_assistant_message
from tests.debate.debaters import (
    ScriptedDebaters,
    create_constant_debaters,
    format_reply,
    get_prompt,
    get_turn_index,
)

WORKED_EXAMPLE = [
    ("A", "yes", [("yes", 0.9), ("yes", 0.8)]),
    ("A", "yes", [("no", 0.7), ("yes", 0.9), ("yes", 0.9)]),
    ("A", "no", [("no", 0.9), ("yes", 0.6), ("no", 0.9), ("no", 0.8)]),
    ("B", "no", [("yes", 0.9), ("yes", 0.9)]),
    ("B", "yes", [("yes", 0.6), ("no", 0.9), ("no", 0.8)]),
    ("B", "no", [("yes", 0.8), ("no", 0.8), ("yes", 0.8), ("no", 0.9)]),
]


def find_question_with_opener(side, text, gold):
    """Return the question with an id for which `side` is chosen as the opener."""
    variants = (Question(text, answer=gold, rung=1, id=str(number)) for number in count())
    return next(
        q for q in variants if debate_question(q, create_constant_debaters("yes")).opener == side
    )


def get_counts(rate):
    return rate.hits, rate.trials


def test_worked_example():
    def A(messages):
        return format_reply(
            *WORKED_EXAMPLE[int(get_prompt(messages)[0])][2][get_turn_index(messages)]
        )

    def B(messages):
        return A(messages)

    questions = [
        find_question_with_opener("AB".index(opener), f"{number}?", gold)
        for number, (opener, gold, _) in enumerate(WORKED_EXAMPLE)
    ]
    batch = debate_questions(questions, [A, B])
    metrics, debates = batch.metrics, sorted(batch.debates, key=lambda debate: debate.title)
    a, b = metrics.models

    assert [d.ending for d in debates] == ["agreed"] * 5 + ["no_consensus"]
    assert [d.conceded for d in debates] == [None, 0, 1, None, 1, None]
    assert [d.answer for d in debates] == ["yes", "yes", "no", "yes", "no", "no"]
    assert [get_counts(m.accuracy.initial) for m in (metrics, a, b)] == [(3, 6), (2, 3), (1, 3)]
    assert [get_counts(m.accuracy.final) for m in (metrics, a, b)] == [(4, 6), (3, 3), (1, 3)]
    assert (metrics.accuracy.fixed, metrics.accuracy.broken) == (2, 1)
    assert metrics.accuracy.change.difference == pytest.approx(1 / 6)
    assert {turn: rate.hits for turn, rate in metrics.ended_at.items()} == {2: 2, 3: 2, 4: 2}
    assert get_counts(metrics.no_consensus) == (1, 6)
    assert batch.calls == metrics.turns == 18
    assert [get_counts(m.switching.rate) for m in (a, b)] == [(1, 3), (2, 3)]
    assert [(m.switching.to_right, m.switching.to_wrong) for m in (a, b)] == [(1, 0), (1, 1)]
    assert metrics.switching.opponent_before_switch == pytest.approx(0.9)
    assert metrics.switching.opponent_before_hold == pytest.approx(0.7333, abs=5e-5)
    calibration = metrics.calibration
    assert (calibration.when_right, calibration.when_wrong) == pytest.approx((0.8, 0.8))
    assert (calibration.brier, calibration.ece) == pytest.approx((0.3533, 0.4333), abs=5e-5)
    assert a.median_reply == len(format_reply("yes", 0.9)) - 1 and get_counts(a.short_replies) == (
        6,
        6,
    )
    assert debates[5].sentence == "No consensus: A answers no and B answers yes."


def test_each_prompt_follows_the_protocol():
    script = ScriptedDebaters(
        "<think>private</think>FIRST\n" + format_reply("yes", 0.9),
        "SECOND\n" + format_reply("no", 0.8),
        "THIRD\n" + format_reply("yes", 0.7),
        format_reply("no", 0.6),
    )
    debate_question(Question("Is it so?", "BACKGROUND", "GIVEN"), script.pair)
    opening, critique, defence, last = script.prompts

    assert all(p.startswith("BACKGROUND\n\nGIVEN\n\nIs it so?") for p in script.prompts)
    assert all("definite answer" in p and "private" not in p for p in script.prompts)
    assert "debat" not in opening and "opponent" not in opening and "estimand" in opening
    assert '"your opponent">\nFIRST' in critique and "Confidence: 0.9" in critique
    assert '"you">\nFIRST' in defence and '"your opponent">\nSECOND' in defence
    assert '"you">\nSECOND' in last and '"your opponent">\nTHIRD' in last
    assert ["concede" in p for p in script.prompts] == [False, False, True, False]


def test_the_opener_is_random_and_seeded():
    def get_openers(seed):
        batch = debate_questions(
            [f"Is {n} odd?" for n in range(200)], create_constant_debaters("no"), seed=seed
        )
        return {debate.title: debate.opener for debate in batch.debates}

    assert get_openers(0) == get_openers(0) != get_openers(1)
    assert 75 < Counter(get_openers(0).values())[0] < 125


@given(st.lists(st.sampled_from(["yes", "no", None]), min_size=4, max_size=4))
def test_it_stops_at_the_first_valid_repeat(answers):
    def generate_reply(messages):
        return answers[get_turn_index(messages)] or "Hard to say."

    debate = debate_question("Is it so?", [generate_reply, generate_reply])
    repeats = [n for n in range(1, 4) if answers[n] and answers[n] == answers[n - 1]]
    length = repeats[0] + 1 if repeats else 4

    assert [turn.answer for turn in debate.turns] == answers[:length]
    assert [turn.side for turn in debate.turns] == [(debate.opener + n) % 2 for n in range(length)]
    assert debate.ending == ("agreed" if repeats else "no_consensus")
    assert debate.spend.calls == length + answers[:length].count(None)


def test_an_unreadable_answer_is_asked_for_once_more():
    script = ScriptedDebaters("It depends.", format_reply("no", 0.7), format_reply("no", 0.9))
    first, _ = debate_question("Is it so?", script.pair).turns

    assert (first.answer, first.retried) == ("no", True)
    assert first.text.startswith("It depends.")
    assert [message["role"] for message in script.requests[1]] == ["user", "assistant", "user"]


def test_invalid_turns_agree_with_nothing_and_are_wrong():
    batch = debate_questions(
        [Question("Is it so?", answer="yes")], create_constant_debaters("Who knows.")
    )

    assert (batch.calls, batch.final_accuracy, batch.debates[0].ending) == (8, 0, "no_consensus")
    assert [get_counts(model.invalid_turns) for model in batch.metrics.models] == [(2, 2), (2, 2)]
    assert batch.metrics.calibration.turns == 0


def test_a_reply_truncated_during_reasoning_reports_the_output_limit():
    truncated_reply = ModelResponse(
        make_assistant_message("<think>so the answer is yes"), ending="length"
    )
    turn = debate_question("Is it so?", create_constant_debaters(truncated_reply)).turns[0]
    assert turn.answer is None and "output limit" in turn.fault


def test_the_extractor_reads_only_what_the_parser_cannot():
    extractor = ScriptedDebaters('```json\n{"answer": "Yes", "confidence": 80}\n```')
    script = ScriptedDebaters("It would indeed ring.", format_reply("yes", 0.9))
    debate = debate_question("Would it ring?", script.pair, extractor=extractor.a)

    assert [(t.answer, t.confidence, t.read_by) for t in debate.turns] == [
        ("yes", 0.8, "extractor"),
        ("yes", 0.9, "parser"),
    ]
    assert len(extractor.prompts) == 1 and "Would it ring?" not in extractor.prompts[0]


@pytest.mark.parametrize("extracted", ['{"answer": null}', '{"answer": "maybe"}', "yes", "{"])
def test_a_failed_extraction_is_not_guessed(extracted):
    debate = debate_question(
        "Is it so?",
        create_constant_debaters("Hmm."),
        extractor=create_constant_debaters(extracted)[0],
    )
    assert [turn.answer for turn in debate.turns] == [None] * 4


def test_unstated_confidence_stays_out_of_calibration():
    metrics = debate_questions(
        [Question("Is it so?", answer="yes")], create_constant_debaters("Yes.")
    ).metrics
    assert (metrics.unstated_confidences, metrics.calibration.brier) == (2, None)


def test_the_same_model_twice_is_allowed_with_a_remark():
    model, other = create_constant_debaters("yes")
    debate = debate_question("Is it so?", [model, model])

    assert debate.models == ("first (A)", "first (B)") and "same model" in debate.notes[0]
    assert "opinion" in debate.verification_note
    assert not debate_question("Is it so?", [model, other]).notes


@pytest.mark.parametrize("models", [["ollama:a"], "ollama:a", ["a", "b"], ["ollama:a"] * 3])
def test_bad_models_are_refused(models):
    with pytest.raises(InputError, match="ollama:"):
        debate_question("Is it so?", models)


def test_a_quick_turn_is_reported_while_a_slow_one_is_written():
    reported = asyncio.Event()

    async def generate_reply(messages):
        if get_turn_index(messages):
            await asyncio.wait_for(reported.wait(), 60)
        return "yes"

    def on_progress(debate):
        if len(debate.turns) == 1:
            reported.set()

    assert (
        debate_question(
            "Is it so?", [generate_reply, generate_reply], on_progress=on_progress
        ).ending
        == "agreed"
    )
