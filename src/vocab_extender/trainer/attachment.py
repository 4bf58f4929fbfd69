"""What the callback was asked to do, and what it left on a Trainer."""

from dataclasses import dataclass, field

from transformers import Trainer, TrainerCallback

from ..model.rows import Rows
from ..options import Options, Preprocess, TextData
from ..planning.plan import PlanData, RowPlan
from ..results import Extension, NewToken
from ..tokenizer.record import KEY, Trim


@dataclass(frozen=True)
class Request:
    """`dataset` and `eval_dataset` are the raw text behind the Trainer's own sets, if the user named any."""

    options: Options
    dataset: "TextData | None"
    eval_dataset: "TextData | None"
    preprocess: Preprocess | None
    plan: PlanData | None
    audit_only: bool


@dataclass
class Attachment:
    """The Trainer holds this, so that a copy of it has its own and the callback keeps no model alive."""

    callback: TrainerCallback
    request: Request
    extension: Extension | None = None
    model_changes: list[tuple[RowPlan, Rows | None]] = field(default_factory=list)
    """What the model went through, to do again on each one that `model_init` builds."""
    fresh_sets: dict[str, TextData] = field(default_factory=dict)
    """The fresh form of each `Dataset` that has been looked at, by its fingerprint."""
    compressed: dict[str, int] = field(default_factory=dict)
    """The `compress=` that this run served, as a `Round` holds it."""
    train_was_stale: bool = False
    has_mean_rows: bool = False

    @property
    def _last_plan(self) -> RowPlan:
        return self.model_changes[-1][0] if self.model_changes else RowPlan((), size=0, start=frozenset())

    @property
    def tokens(self) -> list[NewToken]:
        """All the tokenizer's new tokens, of earlier extensions too."""
        return self._last_plan.tokens

    @property
    def has_changed_ids(self) -> bool:
        """Whether an extension or a trim, now or earlier, gave some text other ids."""
        return bool(self._last_plan.rounds or self.trim)

    @property
    def trim(self) -> Trim | None:
        return self._last_plan.trim

    @property
    def row_ids(self) -> list[int]:
        """The ids of the new tokens, and of the old ones that the model never learned."""
        return [*sorted(self._last_plan.untrained), *(token.id for token in self.tokens)]


def attachment_of(trainer: Trainer | None, callback: TrainerCallback) -> Attachment | None:
    attachment = None if trainer is None else vars(trainer).get(KEY)
    return attachment if attachment is not None and attachment.callback is callback else None
