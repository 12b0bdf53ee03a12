"""Who&When: failed runs of several agents, each labelled with its decisive step."""

from collections.abc import Iterator

from car_core.importers.content import extract_text
from car_core.importers.model_calls import prepend_system_prompt
from car_core.importers.source import Format, Source
from car_core.importers.values import Json, as_dict, as_list, drop_empty, parse_int, parse_string
from car_core.trace import Message, Trace, truncate_text


def _read_traces(record: Json, source: Source) -> Iterator[Trace]:
    notes = ["Several agents take turns, with no structured tool calls. Each turn is a step."]
    question = extract_text(record["question"], notes)
    messages: list[Message] = []
    speakers, step_of_entry, step_count = [], [], 0
    for entry in map(as_dict, as_list(record["history"])):
        speaker = parse_string(entry.get("name") or entry.get("role")) or "unknown"
        text = extract_text(entry.get("content"), notes)
        if speaker == "human":
            messages.append({"role": "user", "content": text})
        else:
            messages.append({"role": "assistant", "content": text, "name": speaker.split(" (")[0]})
            step_count += 1
        speakers.append(speaker)
        step_of_entry.append(step_count - 1 if step_count else None)
    if speakers[:1] != ["human"]:
        messages.insert(0, {"role": "user", "content": question})
    prompts = {
        name: extract_text(text, notes)
        for name, text in as_dict(record.get("system_prompt")).items()
    }
    if prompts:
        notes.append("Each agent had its own system prompt. They are joined into one.")
    yield Trace(
        prepend_system_prompt(
            messages, "\n\n".join(f"# {name}\n{text}" for name, text in prompts.items())
        ),
        passed=False,
        task_id=parse_string(record.get("question_ID")),
        name=truncate_text(question, 60) or None,
        format="who_and_when",
        notes=tuple(notes),
        metadata=drop_empty(
            question=question,
            ground_truth=record.get("ground_truth"),
            mistake_step=parse_int(record["mistake_step"]),
            mistake_agent=parse_string(record.get("mistake_agent")),
            mistake_reason=parse_string(record.get("mistake_reason")),
            step_of_entry=step_of_entry,
            speakers=speakers,
            system_prompts=prompts,
        ),
    )


FORMAT = Format(
    lambda record: {"history", "question", "mistake_step"} <= record.keys(), _read_traces
)
