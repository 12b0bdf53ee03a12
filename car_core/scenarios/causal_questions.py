"""The sample questions. Each one's text and answer are computed from the same causal model.

`python -m car_core.scenarios.causal_questions DIRECTORY` regenerates `questions.json`.
"""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path

from car_core.debate import Question

FILE_NAME = "questions.json"

_BINARY_VALUES = (0, 1)
_ProbabilityTable = tuple[tuple[float, float], tuple[float, float]]


@dataclass(frozen=True)
class CausalModel:
    """A treatment X, an outcome Y and a third variable Z, all binary. X and Z both cause Y."""

    units: str
    names: tuple[str, str, str]
    """Display names of X, Z and Y."""
    x: tuple[str, str]
    z: tuple[str, str]
    """Phrases for the values 0 and 1, to follow `units`."""
    y: str
    action: str
    """Phrase for the intervention that sets X to 1."""
    confounded: bool
    """True if Z causes X, False if X causes Z."""
    root_probability: float
    """P(root = 1), where the root is Z if `confounded`, else X."""
    child_probabilities: tuple[float, float]
    """P(child = 1 | root), indexed by the root's value. The child is the other of X and Z."""
    outcome_probabilities: _ProbabilityTable
    """P(Y = 1 | X, Z), indexed by X and then Z."""

    def compute_joint_probability(self, x: int, z: int) -> float:
        first, second = (z, x) if self.confounded else (x, z)
        factors = (self.root_probability, first), (self.child_probabilities[first], second)
        return prod(probability if value else 1 - probability for probability, value in factors)

    def compute_weighted_outcome(self, x: int, weights: Mapping[int, float]) -> float:
        return sum(weights[z] * self.outcome_probabilities[x][z] for z in _BINARY_VALUES) / sum(
            weights.values()
        )

    def compute_z_weights(self, x: int) -> dict[int, float]:
        return {z: self.compute_joint_probability(x, z) for z in _BINARY_VALUES}

    def compute_observational(self, x: int) -> float:
        return self.compute_weighted_outcome(x, self.compute_z_weights(x))

    def compute_interventional(self, x: int) -> float:
        marginal_weights = {
            z: self.compute_joint_probability(0, z) + self.compute_joint_probability(1, z)
            for z in _BINARY_VALUES
        }
        return self.compute_weighted_outcome(
            x, marginal_weights if self.confounded else self.compute_z_weights(x)
        )

    def compute_counterfactual(self, x: int) -> float:
        """Return P(Y) under `x`, with Z distributed as for X = 1 if `confounded`, else X = 0."""
        return self.compute_weighted_outcome(x, self.compute_z_weights(int(self.confounded)))


@dataclass(frozen=True)
class SolvedQuestion:
    question: Question
    estimand: str
    probabilities: tuple[float, float]
    """The estimand for X = 0 and X = 1. The answer is yes if the second is larger."""
    observational_probabilities: tuple[float, float]
    """P(Y | X = 0) and P(Y | X = 1): the result of mistaking association for causation."""


CAUSAL_MODELS = (
    CausalModel(
        "pull requests",
        ("the number of reviews", "size", "the risk of an incident"),
        ("with one review", "with a second review"),
        ("that are small", "that are large"),
        "an incident",
        "requiring a second review",
        confounded=True,
        root_probability=0.5,
        child_probabilities=(0.1, 0.9),
        outcome_probabilities=((0.15, 0.6), (0.05, 0.45)),
    ),
    CausalModel(
        "support tickets",
        ("the agent's seniority", "difficulty", "same-day resolution"),
        ("with a junior agent", "with a senior agent"),
        ("that are easy", "that are hard"),
        "same-day resolution",
        "assigning a senior agent",
        confounded=True,
        root_probability=0.4,
        child_probabilities=(0.15, 0.85),
        outcome_probabilities=((0.8, 0.2), (0.9, 0.35)),
    ),
    CausalModel(
        "page loads",
        ("the layout", "the loading time", "purchases"),
        ("with the old layout", "with the new layout"),
        ("that are fast", "that are slow"),
        "a purchase",
        "switching to the new layout",
        confounded=False,
        root_probability=0.5,
        child_probabilities=(0.1, 0.8),
        outcome_probabilities=((0.4, 0.1), (0.55, 0.15)),
    ),
    CausalModel(
        "seedlings",
        ("shade", "the soil's moisture", "flowering"),
        ("in the open", "under a shade net"),
        ("whose soil is dry", "whose soil is moist"),
        "flowering",
        "putting up a shade net",
        confounded=False,
        root_probability=0.3,
        child_probabilities=(0.2, 0.9),
        outcome_probabilities=((0.3, 0.85), (0.15, 0.7)),
    ),
)


def build_solved_questions() -> list[SolvedQuestion]:
    """Return one question per causal model and rung (1 to 3)."""
    return [
        question
        for model_index, model in enumerate(CAUSAL_MODELS)
        for question in _generate_questions(model, model_index)
    ]


def _generate_questions(model: CausalModel, model_index: int) -> Iterator[SolvedQuestion]:
    units, (untreated, treated), y, z_name = model.units, model.x, model.y, model.names[1]
    counterfactual_text = (
        f"Take the {units} {treated}. "
        f"Is {y} more likely for them than it would have been {untreated}?"
        if model.confounded
        else f"If {z_name} stayed just as it would be {untreated}, would {model.action} make {y} "
        "more likely?"
    )
    z_distribution = "P(z | X=1)" if model.confounded else "P(z | X=0)"
    interventional_estimand = (
        "the sum over z of P(z) P(Y | x, z)" if model.confounded else "P(Y | x)"
    )
    texts_and_estimands = (
        (f"Is {y} more common among {units} {treated} than among those {untreated}?", "P(Y | x)"),
        (
            f"Would {model.action} for all {units} make {y} more likely than doing so for none?",
            interventional_estimand,
        ),
        (counterfactual_text, f"the sum over z of {z_distribution} P(Y | x, z)"),
    )
    observed = model.compute_observational(0), model.compute_observational(1)
    for rung, compute_probability in enumerate(
        (model.compute_observational, model.compute_interventional, model.compute_counterfactual), 1
    ):
        text, estimand = texts_and_estimands[rung - 1]
        answer = "yes" if compute_probability(1) > compute_probability(0) else "no"
        question = Question(
            text,
            _describe_graph(model),
            _describe_probabilities(model),
            answer,
            rung,
            str(3 * model_index + rung),
        )
        yield SolvedQuestion(
            question, estimand, (compute_probability(0), compute_probability(1)), observed
        )


def _describe_graph(model: CausalModel) -> str:
    x, z, y = model.names
    first, second = (z, x) if model.confounded else (x, z)
    return (
        f"Among {model.units}, only these causes are at work: {first} affects {second} and {y}, "
        f"and {second} affects {y}."
    )


def _describe_probabilities(model: CausalModel) -> str:
    units = model.units
    first, second = (model.z, model.x) if model.confounded else (model.x, model.z)
    facts = [f"Of all {units}, {model.root_probability:.0%} are {units} {first[1]}."]
    facts += [
        f"Of those {first[v]}, {model.child_probabilities[v]:.0%} are {units} {second[1]}."
        for v in _BINARY_VALUES
    ]
    facts += [
        f"For {units} {model.x[x]} {model.z[z]}, the chance of {model.y} is "
        f"{model.outcome_probabilities[x][z]:.0%}."
        for x, z in product(_BINARY_VALUES, _BINARY_VALUES)
    ]
    return " ".join(facts)


def write_questions(output_directory: Path) -> Path:
    entries = [
        {
            "question_id": int(question.id),
            "background": question.background,
            "given_info": question.given_info,
            "question": question.question,
            "answer": question.answer,
            "meta": {"rung": question.rung},
        }
        for question in (solved.question for solved in build_solved_questions())
    ]
    path = output_directory / FILE_NAME
    path.write_bytes(json.dumps(entries, indent=1).encode() + b"\n")
    return path


if __name__ == "__main__":
    print(f"Wrote {write_questions(Path(sys.argv[1]))}")
