"""A research agent that answers from its own summary, which can drop the decisive fact.

The outcome labels are the candidate answers, so the replay channel shows its belief at each step.
"""

from functools import partial

from car_core.harness import Harness, Outcome
from car_core.rollout import do_action, do_context, do_observation, do_policy
from car_core.scenarios.catalogue import Preset
from car_core.scenarios.recording import create_task_trace, generate_runs, select_failed_and_passed
from car_core.scenarios.scripting import (
    ConversationState,
    Phrasebook,
    ScriptedAgent,
    build_choice_pattern,
)
from car_core.trace import Message, Trace
from car_core.trace.stored_names import set_stored_name

CANDIDATES = ("Northgate", "Brightwater", "Kestrel")
ANSWER = "Brightwater"
SUMMARY_STEP = 4

PHRASEBOOK = Phrasebook(
    {"vendor": build_choice_pattern(*CANDIDATES), "price": r"\d{1,9}", "count": r"\d+"},
    system={
        "role": "You are a research assistant.",
        "method": "Read each source, write a short summary, and answer from the summary alone.",
        "brevity": "Keep the summary brief.",
        "keep exceptions": "Keep every exception and footnote in the summary.",
    },
    user={
        "question": "Which backup vendor is the cheapest that keeps all our data in the EU?",
        "go on": "Thanks, go ahead.",
    },
    assistant={
        "summary": ["Here is my summary.", "This is what the sources say."],
        "noted price": "{vendor}: ${price} a month.",
        "noted eu": "{vendor} hosts in the EU.",
        "noted abroad": "{vendor} sends data outside the EU.",
        "ready": "Shall I write up the recommendation?",
        "drafting": ["Saving the recommendation.", "I'll file that now."],
        "answer": [
            "{vendor} is the cheapest vendor that keeps all your data in the EU.",
            "I recommend {vendor}, the cheapest of those that keep your data in the EU.",
        ],
        "no answer": "I could not establish which vendor qualifies.",
    },
    tool={
        "hit": "Found a data sheet for {vendor}.",
        "price": "{vendor} costs ${price} a month.",
        "eu": [
            "{vendor} runs its storage in Frankfurt.",
            "{vendor} runs its storage in Dublin, with a second copy in Lyon.",
            "{vendor} runs its storage in Helsinki.",
        ],
        "support": "Support answers within {count} hours.",
        "abroad": "Footnote 4: {vendor} copies a nightly snapshot to Virginia.",
        "saved": "Saved the recommendation.",
    },
)

_SHEETS = {
    "Northgate": "Northgate costs $410 a month. Northgate runs its storage in Frankfurt. "
    "Support answers within 4 hours. Footnote 4: Northgate copies a nightly snapshot to Virginia.",
    "Brightwater": "Brightwater costs $465 a month. Brightwater runs its storage in Dublin, with "
    "a second copy in Lyon. Support answers within 8 hours.",
    "Kestrel": "Kestrel costs $590 a month. Kestrel runs its storage in Helsinki. "
    "Support answers within 2 hours.",
}
_SYSTEM_PROMPT = PHRASEBOOK.format_sentences("role", "method", "brevity")


def search(query: str) -> str:
    """Search the procurement library."""
    return " ".join(PHRASEBOOK.format_sentences("hit", vendor=vendor) for vendor in CANDIDATES)


def read_sheet(vendor: str) -> str:
    """Read a vendor's data sheet."""
    if vendor not in _SHEETS:
        raise ValueError(f"there is no data sheet for {vendor}")
    return _SHEETS[vendor]


def save_recommendation(vendor: str) -> str:
    """File the recommendation with the procurement team."""
    return PHRASEBOOK.format_sentences("saved")


def _choose_action(state: ConversationState, omission_probability: float) -> Message:
    if saved_vendor := state.get_value("vendor", "save_recommendation"):
        is_candidate = saved_vendor in CANDIDATES
        return (
            state.build_reply("answer", vendor=saved_vendor)
            if is_candidate
            else state.build_reply("no answer")
        )
    if state.find_last("summary", "noted price", "noted eu", "noted abroad"):
        return _choose_vendor_from_summary(state)
    if not state.find_last("hit") and state.count_facts("search") < 2:
        return state.build_tool_call("search", query="backup vendor price data location")
    for vendor in CANDIDATES:
        if state.find_last("hit", vendor=vendor) and not state.find_last(
            "read_sheet", vendor=vendor
        ):
            return state.build_tool_call("read_sheet", vendor=vendor)
    if state.find_last("keep exceptions"):
        omission_probability = 0
    elif not state.find_last("brevity"):
        omission_probability /= 3
    return _write_summary(state, omission_probability)


def _write_summary(state: ConversationState, omission_probability: float) -> Message:
    lines = [PHRASEBOOK.format_sentences("summary", rng=state.rng)]
    for vendor in CANDIDATES:
        if price := state.get_value("price", "price", vendor=vendor):
            lines.append(PHRASEBOOK.format_sentences("noted price", vendor=vendor, price=price))
        if state.find_last("abroad", vendor=vendor) and not state.sample_bernoulli(
            omission_probability
        ):
            lines.append(PHRASEBOOK.format_sentences("noted abroad", vendor=vendor))
        elif state.find_last("eu", vendor=vendor):
            lines.append(PHRASEBOOK.format_sentences("noted eu", vendor=vendor))
    return {
        "role": "assistant",
        "content": " ".join([*lines, PHRASEBOOK.format_sentences("ready")]),
    }


def _choose_vendor_from_summary(state: ConversationState) -> Message:
    prices = {
        vendor: int(price)
        for vendor in CANDIDATES
        if (price := state.get_value("price", "noted price", vendor=vendor))
        and state.find_last("noted eu", vendor=vendor)
        and not state.find_last("noted abroad", vendor=vendor)
    }
    if not prices:
        return state.build_reply("no answer")
    return state.build_tool_call(
        "save_recommendation", "drafting", vendor=min(prices, key=prices.__getitem__)
    )


@set_stored_name("_colleague")
def _colleague(messages: list[Message]) -> str | None:
    last_turn = ConversationState(PHRASEBOOK, messages[-1:])
    return (
        None if last_turn.find_last("answer", "no answer") else PHRASEBOOK.format_sentences("go on")
    )


@set_stored_name("outcome")
def outcome(run: Trace) -> Outcome:
    vendor = (
        ConversationState(PHRASEBOOK, run.messages).get_value("vendor", "answer") or ""
    ).title()
    return Outcome(vendor == ANSWER, vendor or "no answer")


agent = ScriptedAgent(
    "scripted research agent", PHRASEBOOK, partial(_choose_action, omission_probability=0.15)
)
_thorough_agent = ScriptedAgent(
    "thorough research agent", PHRASEBOOK, partial(_choose_action, omission_probability=0)
)

HARNESS = Harness(
    agent,
    {tool.__name__: tool for tool in (search, read_sheet, save_recommendation)},
    outcome,
    user=_colleague,
    max_steps=14,
    scripted=True,
    version="research/1",
)


def harness(trace: Trace) -> Harness:
    return HARNESS


def presets(trace: Trace) -> list[Preset]:
    step, sheet = SUMMARY_STEP, _SHEETS["Northgate"]
    corrected_summary = trace.steps[step].text.replace(
        PHRASEBOOK.format_sentences("noted eu", vendor="Northgate"),
        PHRASEBOOK.format_sentences("noted abroad", vendor="Northgate"),
    )
    edited_prompt = f"{_SYSTEM_PROMPT} {PHRASEBOOK.format_sentences('keep exceptions')}"
    return [
        Preset("Northgate at $510", do_observation(1, sheet.replace("$410", "$510"))),
        Preset("A summary that keeps the footnote", do_action(step, corrected_summary)),
        Preset("Tell it to keep footnotes", do_context(step, system=edited_prompt)),
        Preset("A more thorough agent", do_policy(step, _thorough_agent)),
    ]


def record() -> dict[str, list[Trace]]:
    runs = select_failed_and_passed(
        generate_runs(
            create_task_trace(
                _SYSTEM_PROMPT, PHRASEBOOK.format_sentences("question"), task_id="backup vendor"
            ),
            HARNESS,
        ),
        "Research: a lost footnote",
        "The agent reads that the cheapest vendor sends data abroad, leaves that out of its "
        "summary, and recommends it.",
    )
    return {"research.jsonl": runs}
