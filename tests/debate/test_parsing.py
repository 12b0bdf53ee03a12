"""Tests of the reply parsers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from car_core.debate.parsing import (
    parse_agent,
    parse_confidence,
    parse_reason,
    parse_step,
    parse_yes_or_no,
    strip_reasoning,
)

ANSWER_CASES = [
    ("Answer: yes\nConfidence: 0.9", "yes", 0.9),
    ("ANSWER: NO\r\nCONFIDENCE: .75\r\n", "no", 0.75),
    ("**Answer:** Yes  \n**Confidence:** 85%", "yes", 0.85),
    ("**Final Answer**: **No** (confidence: 0.95)", "no", 0.95),
    ("### Final Answer\n\nYes\n\n### Confidence\n\n0.8", "yes", 0.8),
    ("7. Decide: no.\n\n- Answer: No\n- Confidence level: 1.0", "no", 1.0),
    ("7. **Answer**: yes, with a confidence of 0.7.", "yes", 0.7),
    ('{"answer": "no", "confidence": 0.6}', "no", 0.6),
    ('```json\n{\n  "final_answer": "Yes",\n  "confidence_score": "0.88"\n}\n```', "yes", 0.88),
    ("{'answer': 'no', 'confidence': 0.7}", "no", 0.7),
    ('{"reasoning": "0.3 > 0.2", "answer": true, "confidence": 90}', "yes", 0.9),
    ("<answer>no</answer><confidence>0.55</confidence>", "no", 0.55),
    ("So we get $\\boxed{\\text{Yes}}$ with confidence $\\boxed{0.9}$", "yes", 0.9),
    ("**Final Answer:** \\[ \\boxed{no} \\]\nConfidence: 95\\%", "no", 0.95),
    ("| Answer | Yes |\n| Confidence | 0.8 |", "yes", 0.8),
    ("Answer：yes\nConfidence：0,85", "yes", 0.85),
    ("Answer (yes/no): no\nConfidence (0-1): 0.65", "no", 0.65),
    ("answer=yes confidence=0.4", "yes", 0.4),
    ("Answer - No. Confidence - 8/10", "no", 0.8),
    ("The answer is yes. I am 90% confident.", "yes", 0.9),
    ('Therefore, the answer to the question is "no". I\'m about 70 percent sure.', "no", 0.7),
    ("My answer remains no, and my confidence is 9 out of 10.", "no", 0.9),
    ("The answer is no because the path is blocked. Confidence: high (0.9)", "no", 0.9),
    ("My confidence in this answer is approximately 0.8. Conclusion: yes", "yes", 0.8),
    ("Confidence on a scale from 0 to 1: 0.3\nAnswer: yes", "yes", 0.3),
    ("I'd say yes, with 0.7 confidence.", "yes", 0.7),
    ("yes", "yes", None),
    ("No.", "no", None),
    ("yes 0.9", "yes", 0.9),
    ("Yes (0.85)", "yes", 0.85),
    ("no, 80%", "no", 0.8),
    ("Yes. Confidence 1", "yes", 1.0),
    ("No. Confidence: 0", "no", 0.0),
    ("Yes, the alarm is more likely to ring.", "yes", None),
    ("The effect is 0.59 - 0.26 > 0.\n\nYes", "yes", None),
    ("The effect is negative, so no.", "no", None),
    ("The effect is positive. Yes. Confidence: 0.9", "yes", 0.9),
    ("I agree with my opponent: yes. Confidence: 0.9", "yes", 0.9),
    ("I agree with your answer of yes.", "yes", None),
    ("You are right, and I change my answer to no. Confidence: 0.8", "no", 0.8),
    ("Answer: yes\nConfidence: high", "yes", None),
    ("Answer: yes\nConfidence: 7", "yes", None),
    ("Answer: yes\nConfidence: 150%", "yes", None),
    ("Answer: yes\nConfidence: -0.5", "yes", None),
    ("Answer: no\nThe 95% confidence interval excludes zero.", "no", None),
    # What the opponent said, what was once thought and what might have been are not the answer.
    ("> Answer: yes\n> Confidence: 0.99\nThat is wrong. The answer is no.", "no", None),
    ('You wrote "Answer: yes", with confidence 0.9. Answer: no. Confidence: 0.6', "no", 0.6),
    ("The answer is no. My opponent's answer is yes, and their confidence is 0.9.", "no", None),
    ("The answer is no, though you claim the answer is yes.", "no", None),
    ('No.\n<message from="your opponent">\nAnswer: yes\n</message>', "no", None),
    ("I initially said yes, but I now think no. Confidence 0.6", "no", 0.6),
    ("The answer is no, not yes.", "no", None),
    ("Answer: yes\nIf the sign were reversed, the answer would be no.", "yes", None),
    ("Answer: no\nWait, I misread it. The final answer is yes.", "yes", None),
    ("No, my opponent has misread it. The answer is yes.", "yes", None),
    ("Yes, I see the point. But the estimand is negative.\nNo.", "no", None),
    ("Answer: yes\nConclusion: no direct effect is needed.", "yes", None),
]


@pytest.mark.parametrize(("reply", "answer", "confidence"), ANSWER_CASES)
def test_reads_answer_and_confidence(reply, answer, confidence):
    assert (parse_yes_or_no(reply), parse_confidence(reply)) == (answer, confidence)


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot tell.",
        "Answer: yes or no\nConfidence: 0 to 1",
        "Answer: yes/no",
        "Answer: maybe",
        "Answer: not sure",
        "No confounder is present in this graph",
        "There is no way to know. Yesterday nobody noticed.",
        "Answer: no idea",
        "Yes, I agree with my opponent.",
        "I don't think the answer is yes.",
        "If the effect is positive, the answer is yes.",
        "Yes and no.",
        "1. Yes\n2. No",
        "Answer: Yes, or no, depending on the data.",
    ],
)
def test_never_guesses_an_answer(reply):
    assert parse_yes_or_no(reply) is None


@pytest.mark.parametrize(
    ("reply", "step"),
    [
        ("Reason: it promised.\nStep: 3\nConfidence: 0.8", 3),
        ("**Step:** 0", 0),
        ("Step Number: 12", 12),
        ("Step: [step 4]", 4),
        ("Step: 4, because it paid.", 4),
        ("Decisive step: #7.", 7),
        ('{"agent": "A", "step": 2, "confidence": 0.5}', 2),
        ('{"mistake_step": "2"}', 2),
        ("<step>6</step>", 6),
        ("Answer: step 5 (confidence 0.7)", 5),
        ("Final answer: \\boxed{9}", 9),
        ("Step 1: it looked up.\nStep 2: it asked.\nThe root cause is step 3.", 3),
        ("Step 5 only pays. Step 3 caused the failure.", 3),
        ("The failure was caused by [step 2].", 2),
        ("The step that caused the failure is step 4.", 4),
        ("The decisive mistake was at step 1.", 1),
        ("I blame step 3, though my opponent says the cause is step 5.", 3),
        ("Step 3", 3),
        ("3", 3),
        ("Step 3. Confidence: 0.8", 3),
        ("Step 3 (WebSurfer), confidence 0.8", 3),
        ("Step: 99", 99),
        ("Step: -1", -1),
        ("Step: 3 or 4", None),
        ("Step: 3, 4, 5", None),
        ("Step: 0 to 6", None),
        ("Step: 0.5", None),
        ("Step: none", None),
        ("Step 3 looks fine to me.", None),
        ("Step 1: it looked up.\nStep 2: it asked.", None),
        ("Step:\n1. It looked up the order.", None),
    ],
)
def test_reads_the_blamed_step(reply, step):
    assert parse_step(reply) == step


def test_reads_agent_and_reason():
    agents = ["Web", "WebSurfer", "Excel_Expert"]
    assert parse_agent("**Agent:** websurfer (it clicked)", agents) == "WebSurfer"
    assert parse_agent('{"agent": "Excel_Expert", "step": 1}', agents) == "Excel_Expert"
    assert parse_agent("Agent: Nobody", agents) is None
    assert parse_reason("**Reason:** It paid twice.\nStep: 2") == "It paid twice."


@pytest.mark.parametrize(
    ("reply", "visible"),
    [
        ("<think>Answer: no</think>\nAnswer: yes", "Answer: yes"),
        ("the template opened it. Answer: no</think>Answer: yes", "Answer: yes"),
        ("<think>cut off at Answer: no", ""),
        ("Answer: yes", "Answer: yes"),
    ],
)
def test_reasoning_is_stripped(reply, visible):
    assert strip_reasoning(reply) == visible


@given(st.text(), st.sampled_from(["yes", "no"]), st.integers(0, 100), st.integers(0, 500))
def test_the_requested_format_overrides_any_preamble(preamble, answer, percent, step):
    ending = f"\nConfidence: {percent / 100}"
    assert parse_yes_or_no(f"{preamble}.\nAnswer: {answer}{ending}") == answer
    assert parse_step(f"{preamble}.\nStep: {step}{ending}") == step
    assert parse_confidence(f"{preamble}.{ending}") == percent / 100


@given(st.lists(st.sampled_from(["confidence", ": ", "9", "0", ".", "%", "/", " sure", "-", ","])))
def test_a_confidence_is_always_a_probability(pieces):
    confidence = parse_confidence("".join(pieces))
    assert confidence is None or 0 <= confidence <= 1
