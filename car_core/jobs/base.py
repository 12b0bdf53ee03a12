"""The job: the one definition of a feature, which the API, the commands and the pages all use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from car_core.rollout.cost_estimate import CostEstimate
from car_core.runtime.session import Session
from car_core.trace import Trace
from car_core.workspace import Workspace


class Job[T](ABC):
    """A feature applied to its inputs, with a result of type `T`.

    A subclass is a frozen dataclass of all those inputs. Caps are not among them: they belong to
    one `JobRun`, so a job that ran out of budget resumes under the same key.
    """

    title: ClassVar[str]
    """Shown beside the progress bar."""

    @property
    @abstractmethod
    def key(self) -> str:
        """Equal for two jobs if they produce the same stored result."""

    @property
    def runs(self) -> Sequence[Trace]:
        """The recorded runs that the result is about."""
        return ()

    @abstractmethod
    def estimate_cost(self) -> CostEstimate:
        """Estimate the calls and cost with nothing stored. It must not call a model."""

    @abstractmethod
    async def run(self, session: Session) -> T:
        """Compute the result, passing snapshots to `session.report_progress`.

        When the session stops, return the partial result.
        """

    @abstractmethod
    def save(self, workspace: Workspace, result: T) -> None:
        """Store a complete or partial `result`, through a `ResultKind`."""

    @abstractmethod
    def load(self, workspace: Workspace) -> T | None:
        """Return the result stored for these inputs, or None."""


class TransientJob[T](Job[T]):
    """A job whose result is not stored, because it is cheap to compute again."""

    def save(self, workspace: Workspace, result: T) -> None:
        return None

    def load(self, workspace: Workspace) -> T | None:
        return None
