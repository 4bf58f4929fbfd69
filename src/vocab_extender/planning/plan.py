"""The plan: what would be added to one tokenizer, as plain data."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from ..config import (
    PLAN_OPTIONS,
    AnyModel,
    AnyTokenizer,
    Init,
    Options,
    Strings,
    TextData,
    explains_unknown_options,
    options_in,
)
from ..errors import VocabExtenderError
from ..record import check_version
from ..report.private import without_private_text
from ..report.results import Extension, NewToken, Printable, Report, Skipped, report_from_dict, write_text
from ..tokenizer.family import Added, VocabularyEdit

FORMAT, VERSION = "vocab-extender plan", 1


@dataclass(frozen=True, repr=False)
class Plan(Printable):
    """What `propose` would add. Print it to review it.

    Attributes:
        new_tokens: The tokens, in the order of their ids.
        skipped: What gets no token, and why.
        before: The audit of the text with the tokenizer as it is.
        after: The audit of the text with the new tokens.
        compression_curve: Pairs of a budget and the share of tokens that it saves. The other attributes are private.
    """

    new_tokens: tuple[NewToken, ...]
    skipped: tuple[Skipped, ...]
    before: Report = field(compare=False)
    after: Report = field(compare=False)
    options: Options
    old_size: int
    old_digest: str
    edit: VocabularyEdit
    compressed: Mapping[str, int]
    compression_curve: tuple[tuple[int, float], ...] = ()

    @explains_unknown_options
    def apply(
        self,
        tokenizer: AnyTokenizer,
        model: AnyModel | None = None,
        *,
        dataset: TextData | None = None,
        columns: Strings | None = None,
        max_rows: int | None = None,
        init: Init | None = None,
        pad_to_multiple_of: int | None = None,
    ) -> Extension:
        """Add the tokens to `tokenizer`, and their rows to `model`, both in place.

        Args:
            tokenizer: The one that the plan was made for. If it has the tokens already, it is left alone.
            model: The model that reads the tokenizer's ids. It gets the rows that it lacks.
            dataset: The text to fit the new rows to. The result's audits are then of this text.
            columns: The column or columns to read. By default, the one that holds the model's text.
            max_rows: Read only the first examples. A stream that never ends needs it.
            init: "mean" of the pieces, or "fitted" to the text. By default, a quick fit if it helps.
            pad_to_multiple_of: Give the model's matrices a multiple of this many rows.
        """
        options = options_in(locals())
        from ..job import Job  # The job makes plans, so it cannot be imported above.

        return Job(dataset, tokenizer, model, options, self).run()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the plan as JSON, without the examples and rare words that its audits quote.

        Args:
            path: The file to write.
        """
        content = without_private_text(self.to_dict(), self.options.min_word_count)
        content["options"] = {name: content["options"][name] for name in PLAN_OPTIONS}
        saved = {"format": FORMAT, "format_version": VERSION, "checksum": _checksum(content), "plan": content}
        write_text(Path(path), json.dumps(saved, ensure_ascii=False, indent=1, default=int) + "\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Plan:
        """Read a plan.

        Args:
            path: A file that `save` or `--save-plan` wrote.
        """
        again = "Save the plan again. To leave a token out, propose with exclude= rather than edit the file."
        try:
            saved = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise VocabExtenderError(f"Cannot read the plan {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise VocabExtenderError(f"The plan {path} is damaged: it is not valid JSON ({error}). {again}") from error
        if not isinstance(saved, dict) or saved.get("format") != FORMAT or type(saved.get("format_version")) is not int:
            raise VocabExtenderError(f"{path} is not a plan. Pass a file that Plan.save or --save-plan wrote.")
        check_version(f"The plan {path}", saved["format_version"], VERSION)
        if saved.get("checksum") != _checksum(content := saved.get("plan", {})):
            raise VocabExtenderError(f"The plan {path} is damaged: it was changed after it was saved. {again}")
        edit = content["edit"]
        merges, added = tuple(map(tuple, edit["merges"])), tuple(Added(*item) for item in edit["added"])
        values = content | {
            "new_tokens": tuple(NewToken(**t | {"pieces": tuple(t["pieces"])}) for t in content["new_tokens"]),
            "skipped": tuple(Skipped(**item) for item in content["skipped"]),
            "before": report_from_dict(content["before"]),
            "after": report_from_dict(content["after"]),
            "compression_curve": tuple(map(tuple, content.get("compression_curve", ()))),
            "options": options_in(content["options"]),
            "edit": VocabularyEdit(
                tuple(edit["tokens"]), tuple(edit["scores"]), merges, added, tuple(map(tuple, edit.get("pipeline", ())))
            ),
        }
        return cls(**values)

    def __repr__(self) -> str:
        return f"<Plan: {len(self.new_tokens):,} tokens to add>"


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=int).encode()).hexdigest()[:16]
