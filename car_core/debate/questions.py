"""Yes/no causal questions, and loaders for CLadder files."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from car_core.errors import InputError
from car_core.importers.documents import read_records
from car_core.importers.limits import create_size_limit_error
from car_core.importers.source import Source
from car_core.importers.values import as_dict, parse_float, parse_int
from car_core.trace import compute_hash

MAX_FILE_BYTES = 200 * 10**6
MAX_QUESTION_CHARACTERS = 20_000
RUNGS = {1: "association", 2: "intervention", 3: "counterfactual"}

_MODELS_FILE = "meta-models.json"
_ANSWERS = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}


class NotQuestionsError(InputError):
    """The file cannot be read as a file of questions."""


@dataclass(frozen=True)
class Question:
    question: str
    background: str = ""
    given_info: str = ""
    answer: str | None = None
    """The gold answer, "yes" or "no", if known. Neither it nor `rung` appears in a prompt."""
    rung: int | None = None
    id: str = ""

    def __post_init__(self) -> None:
        if not self.question.strip():
            raise InputError("The question is empty. Write one that has a yes or no answer.")
        if len(self.text) > MAX_QUESTION_CHARACTERS:
            raise InputError(
                f"The question has over {MAX_QUESTION_CHARACTERS:,} characters, which is the "
                "limit. Shorten it."
            )
        if self.answer not in ("yes", "no", None):
            raise InputError(f'The known answer must be "yes" or "no", not {self.answer!r:.40}.')
        if self.rung not in (*RUNGS, None):
            raise InputError(f"The rung must be 1, 2 or 3, not {self.rung!r:.40}.")

    @property
    def text(self) -> str:
        parts = self.background, self.given_info, self.question
        return "\n\n".join(part.strip() for part in parts if part.strip())


def load_questions(
    path: str | os.PathLike[str], meta_models: str | os.PathLike[str] | None = None
) -> list[Question]:
    """Load questions from `path`: a CLadder file, or a directory with `questions.json`.

    Backgrounds are read from `meta_models`, which defaults to `meta-models.json` in the same
    directory.
    """
    file = Path(path)
    if os.path.isdir(file):  # noqa: PTH112 - Path.is_dir fails on a name that is too long
        file /= "questions.json"
    entries = _parse_question_entries(_read_file_bytes(file), file.name)
    models: list[Any] = []
    if any(map(_is_background_missing, entries)):
        sibling_files = [*file.parent.glob(_MODELS_FILE)] or [*file.parent.glob(f"*{_MODELS_FILE}")]
        if (
            models_file := Path(meta_models)
            if meta_models
            else sibling_files[0]
            if len(sibling_files) == 1
            else None
        ):
            models = read_entries(models_file)
    return _build_questions(entries, models, file.name)


def parse_question_files(files: Sequence[tuple[str, bytes]]) -> list[Question]:
    """Parse one questions file and its optional causal-models file, in either order."""
    entries_by_file = {name: _parse_entries(data, name) for name, data in files}
    question_files = [
        name for name, entries in entries_by_file.items() if any(map(_is_question, entries))
    ]
    if len(question_files) != 1:
        raise InputError(f"Give one file of questions, and its {_MODELS_FILE} if it has one.")
    entries = entries_by_file.pop(question_files[0])
    return _build_questions(
        entries, [model for other in entries_by_file.values() for model in other], question_files[0]
    )


def shuffle_stratified(questions: Sequence[Question], seed: int) -> list[Question]:
    """Shuffle `questions` so that every prefix is stratified by rung and answer."""
    strata: dict[object, list[Question]] = defaultdict(list)
    for question in sorted(questions, key=lambda q: compute_hash(seed, q.id, q.text)):
        strata[question.rung, question.answer].append(question)
    ranked_questions = [
        ((rank + 0.5) / len(stratum), question)
        for stratum in strata.values()
        for rank, question in enumerate(stratum)
    ]
    return [question for _, question in sorted(ranked_questions, key=lambda pair: pair[0])]


def read_entries(file: Path) -> list[Any]:
    """Return the entries of a JSON array or JSON Lines `file`."""
    return _parse_entries(_read_file_bytes(file), file.name)


def _read_file_bytes(file: Path) -> bytes:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise NotQuestionsError(str(create_size_limit_error(file.name, MAX_FILE_BYTES)))
        return file.read_bytes()
    except OSError as error:
        raise NotQuestionsError(
            f"{file} cannot be read: {error.strerror}. Check the path."
        ) from None


def _parse_entries(data: bytes, name: str) -> list[Any]:
    source = Source(name)
    try:
        values = [record.value for record in read_records(data, source)]
    except InputError as error:
        raise NotQuestionsError(str(error)) from None
    entries = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if source.errors:
        # Reject a partly readable file: its score would be mistaken for that of the full file.
        error_class = InputError if any(map(_is_question, entries)) else NotQuestionsError
        raise error_class(source.errors[0].replace(": skipped.", ":", 1))
    return list(entries)


def _parse_question_entries(data: bytes, name: str) -> list[Any]:
    entries = _parse_entries(data, name)
    if not any(map(_is_question, entries)):
        raise NotQuestionsError(
            f"{name} holds no questions. Give a JSON list of objects, each with a `question`."
        )
    return entries


def _is_question(entry: object) -> bool:
    fields = as_dict(entry).keys()
    return ("question" in fields and "history" not in fields) or {"prompt", "rung"} <= fields


def _get_model_id(entry: object) -> object:
    return as_dict(as_dict(entry).get("meta")).get("model_id")


def _is_background_missing(entry: object) -> bool:
    return _get_model_id(entry) is not None and not as_dict(entry).get("background")


def _build_questions(entries: list[Any], models: list[Any], name: str) -> list[Question]:
    backgrounds = {str(m.get("model_id")): m.get("background") for m in map(as_dict, models)}
    if not backgrounds and any(map(_is_background_missing, entries)):
        raise InputError(
            f"The questions in {name} need the backgrounds in CLadder's {_MODELS_FILE}. Put that "
            "file beside them, or name it (--meta-models)."
        )
    questions = []
    for entry_number, entry in enumerate(entries, 1):
        try:
            questions.append(_build_question(as_dict(entry), backgrounds, entry_number))
        except InputError as error:
            raise InputError(f"{name}, entry {entry_number}: {error}") from None
    return questions


def _build_question(
    entry: dict[str, Any], backgrounds: dict[str, Any], entry_number: int
) -> Question:
    background = entry.get("background") or backgrounds.get(str(_get_model_id(entry)))
    if _is_background_missing(entry) and not background:
        raise InputError(
            f"Its causal model {_get_model_id(entry)!r:.40} is not in {_MODELS_FILE}. Use the file "
            "that came with these questions."
        )
    texts = [entry.get("question", entry.get("prompt")), background, entry.get("given_info")]
    if not all(isinstance(text, str | None) for text in texts):
        raise InputError("`question`, `background` and `given_info` must be text. Correct it.")
    question, background, given_info = (text or "" for text in texts)
    answer = entry.get("answer", entry.get("label"))
    rung = as_dict(entry.get("meta")).get("rung", entry.get("rung"))
    return Question(
        question,
        background,
        given_info,
        None if answer in (None, "") else _ANSWERS.get(str(answer).strip().lower(), str(answer)),
        parse_int(rung) if parse_float(rung) in RUNGS else rung,
        str(entry.get("question_id", entry.get("id", entry_number))),
    )
