"""Two-model debates on a causal question or a failed run, and replay checks of their claims."""

from car_core.debate.batch import Batch, select_questions
from car_core.debate.claim_check import ClaimCheck
from car_core.debate.metrics import Accuracy, Calibration, Metrics
from car_core.debate.panel import Panel
from car_core.debate.questions import RUNGS, Question, load_questions, parse_question_files
from car_core.debate.records import Citation, Debate, Turn
from car_core.debate.scoring import Scoreboard, get_run_label, label_runs, select_runs
from car_core.debate.topics import QuestionTopic, RunTopic

__all__ = [
    "RUNGS",
    "Accuracy",
    "Batch",
    "Calibration",
    "Citation",
    "ClaimCheck",
    "Debate",
    "Metrics",
    "Panel",
    "Question",
    "QuestionTopic",
    "RunTopic",
    "Scoreboard",
    "Turn",
    "get_run_label",
    "label_runs",
    "load_questions",
    "parse_question_files",
    "select_questions",
    "select_runs",
]
