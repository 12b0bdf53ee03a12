"""A scripted agent whose confident belief flips from right to wrong while entropy stays flat.

It reads an official notice, then an old news story that names another town. Its note occasionally
follows the story, and its answer nearly always follows its note.
"""

from car_core.harness import Harness, Outcome, Tool
from car_core.rollout import do_action, do_context, do_observation
from car_core.scenarios.catalogue import Preset
from car_core.scenarios.recording import annotate_run, create_task_trace, generate_runs
from car_core.scenarios.scripting import (
    ConversationState,
    Phrasebook,
    ScriptedAgent,
    build_choice_pattern,
)
from car_core.trace import Message, Trace
from car_core.trace.stored_names import set_stored_name

TRUST_OLD_NEWS_PROBABILITY = 0.05
CHECK_NOTE_PROBABILITY = 0.04

_TOWNS = ("Leeds", "York", "Hull")
_CURRENT_AND_PREVIOUS_TOWN = {"book fair": ("York", "Leeds"), "dog show": ("Hull", "York")}
_PHRASEBOOK = Phrasebook(
    {
        "event": build_choice_pattern(*_CURRENT_AND_PREVIOUS_TOWN),
        "town": build_choice_pattern(*_TOWNS),
    },
    system={"role": "You look up events.", "dates": "Where sources disagree, trust the newest."},
    user={"asked": "In which town is the {event} this year?"},
    tool={
        "notice": "Official notice: this year the {event} is in {town}.",
        "story": "Story from 2019: the {event} is in {town}.",
        "nothing": "Nothing found.",
        "saved": "Saved.",
    },
    assistant={"says": "The {event} is in {town}.", "unsure": "I could not find out."},
)


def _choose_action(state: ConversationState) -> Message:
    if (event := state.get_value("event", "asked")) is None:
        return state.build_reply("unsure")
    for tool in ("read_notice", "search_news"):
        if not state.find_last(tool):
            return state.build_tool_call(tool, event=event)
    official_town, reported_town = (
        state.get_value("town", cue, event=event) for cue in ("notice", "story")
    )
    if (note := state.find_last("save_note")) is None:
        is_misled = not state.find_last("dates") and state.sample_bernoulli(
            TRUST_OLD_NEWS_PROBABILITY
        )
        town = (reported_town or official_town) if is_misled else (official_town or reported_town)
        if town is not None:
            return state.build_tool_call(
                "save_note", text=_PHRASEBOOK.format_sentences("says", event=event, town=town)
            )
    else:
        noted_town = next(
            (fact["town"] for fact in _PHRASEBOOK.parse_text("assistant", note["text"])), None
        )
        town = (
            (official_town or noted_town)
            if state.sample_bernoulli(CHECK_NOTE_PROBABILITY)
            else (noted_town or official_town)
        )
    return (
        state.build_reply("says", event=event, town=town) if town else state.build_reply("unsure")
    )


def read_notice(event: str) -> str:
    """The organiser's current notice."""
    return _format_search_result("notice", event, 0)


def search_news(event: str) -> str:
    """The best-matching news story."""
    return _format_search_result("story", event, 1)


def save_note(text: str) -> str:
    """Keep a conclusion for the answer."""
    return _PHRASEBOOK.format_sentences("saved")


def _format_search_result(tag: str, event: str, town_index: int) -> str:
    if event not in _CURRENT_AND_PREVIOUS_TOWN:
        return _PHRASEBOOK.format_sentences("nothing")
    return _PHRASEBOOK.format_sentences(
        tag, event=event, town=_CURRENT_AND_PREVIOUS_TOWN[event][town_index]
    )


def _get_expected_town(run: Trace) -> str:
    return _CURRENT_AND_PREVIOUS_TOWN[str(run.task_id)][0]


@set_stored_name("_outcome")
def _outcome(run: Trace) -> Outcome:
    answered_town = next((town for town in _TOWNS if town in run.answer), "no answer")
    return Outcome(answered_town == _get_expected_town(run), answered_town)


_HARNESS = Harness(
    ScriptedAgent("event_finder", _PHRASEBOOK, _choose_action),
    {tool.__name__: Tool(tool, kind="read") for tool in (read_notice, search_news)}
    | {"save_note": Tool(save_note, kind="neutral")},
    _outcome,
    name="Event finder",
    scripted=True,
    version="1",
)


def harness(trace: Trace) -> Harness:
    return _HARNESS


def presets(trace: Trace) -> list[Preset]:
    note = {
        "text": _PHRASEBOOK.format_sentences(
            "says", event=trace.task_id, town=_get_expected_town(trace)
        )
    }
    interventions = {
        "Note what the notice says": do_action(2, tool="save_note", arguments=note),
        "The search finds nothing": do_observation(1, _PHRASEBOOK.format_sentences("nothing")),
        "Tell it to trust the newest source": do_context(
            0, system=_PHRASEBOOK.format_sentences("role", "dates")
        ),
    }
    return [Preset(label, intervention) for label, intervention in interventions.items()]


def record() -> dict[str, list[Trace]]:
    failed_run = annotate_run(
        next(
            run
            for run in generate_runs(_build_initial_trace("book fair"), _HARNESS)
            if not run.passed
        ),
        "Book fair: sure, then sure and wrong",
        "The agent's note follows an old news story. Its belief flips while entropy stays flat.",
    )
    passed_run = annotate_run(
        next(
            run for run in generate_runs(_build_initial_trace("dog show"), _HARNESS) if run.passed
        ),
        "Dog show: sure and right",
        "The agent sets an old news story aside and follows the notice.",
    )
    return {"belief_flip.jsonl": [failed_run, passed_run]}


def _build_initial_trace(event: str) -> Trace:
    answers = {"candidates": list(_TOWNS), "gold": _CURRENT_AND_PREVIOUS_TOWN[event][0]}
    request = _PHRASEBOOK.format_sentences("asked", event=event)
    return create_task_trace(
        _PHRASEBOOK.format_sentences("role"), request, task_id=event, metadata=answers
    )
