"""What to do about a report, most useful first, each step with a line to copy."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._utils.characters import REPLACEMENT
from .summary import Data, percent
from .syntax import COMMAND, line_for, phrased

MULTILINGUAL = "FacebookAI/xlm-roberta-base"
WORTH_SHORTENING = 0.1  # Of the tokens.
ADDED_BY = {
    "byte_fallback": "bytes, in which words that are too long are spelt",
    "keep_marks": "the accented spellings",
    "keep_whitespace": "white space",
}


class Step(NamedTuple):
    action: str
    gain_and_cost: str
    line: str = ""


def steps_for(report: Data) -> list[Step]:
    codes = {finding["code"] for finding in report["findings"]}
    if "wrong_class" in codes:
        return [Step("Load the tokenizer in another way", "The first finding says how. Then audit again.")]
    steps = [*_other_model(report, codes), *_repair(report), *_train_rows(report), *_shorten(report), *_trim(report)]
    if COMMAND in report and sum("--output" in step.line for step in steps) > 1:
        text = "Give each command the --output of the one before as its --model, and no --tokenizer."
        steps.append(Step("Combine them", text))
    if COMMAND in report and "-" in report[COMMAND].data and any(step.line for step in steps):
        text = "It came from standard input, so pipe it into each command again."
        steps.insert(0, Step("Keep the text at hand", text))
    if steps:
        return steps
    if report["metrics"]["row_coverage"] < 1:
        return [Step("Nothing", "New tokens from the train text cannot repair what is lost. The findings say why.")]
    return [Step("Nothing", "This tokenizer suits your text.")]


def best_of(reports: Mapping[str, Data]) -> tuple[str, str]:
    """The name of the tokenizer that keeps the most rows whole, or else takes the fewest tokens, and that reason."""
    ranked = sorted(reports, key=lambda name: (-reports[name]["metrics"]["row_coverage"], reports[name]["num_tokens"]))
    best, second = (reports[name] for name in ranked[:2])
    shares = [percent(report["metrics"]["row_coverage"]) for report in (best, second)]
    if best["metrics"]["row_coverage"] > second["metrics"]["row_coverage"]:
        reason = f"It keeps {shares[0]} of the rows whole, and the next best {shares[1]}."
        if best["num_tokens"] > 1.1 * second["num_tokens"]:
            reason += f" But its text is {best['num_tokens'] / max(second['num_tokens'], 1):.1f} times as long."
    else:
        reason = f"None keeps more rows whole, and it takes {best['num_tokens']:,} tokens against "
        reason += f"{second['num_tokens']:,}."
    return ranked[0], reason


def _other_model(report: Data, codes: set[str]) -> Iterator[Step]:
    if "script_not_covered" in codes:
        lost = percent(1 - report["metrics"]["character_coverage"])
        text = (
            f"This one has no tokens for {lost} of the characters, so it would learn the script from your data alone. "
            "A multilingual model may know it already, and is often larger. Compare one:"
        )
        yield Step("Use another model", text, line_for(report, "audit", {"tokenizer": MULTILINGUAL}))


def _repair(report: Data) -> Iterator[Step]:
    train, options = _train_part(report)
    characters = train["lost_characters"].keys() - {REPLACEMENT}
    estimates, codes = train["estimates"], {finding["code"] for finding in train["findings"]}
    cuts, refusals = "long_phrases" in estimates, report["refusals"]
    needs = {
        "extend": bool(characters),
        "byte_fallback": "needs_bytes" in estimates,
        "keep_marks": "needs_marks" in codes,
        "keep_whitespace": "layout_to_keep" in estimates,
    }
    if not (characters or cuts or needs["byte_fallback"] or train["num_rows_with_erasure"]):
        return
    if reason := next((refusals[name] for name in needs if needs[name] and name in refusals), ""):
        yield Step("Use another tokenizer to keep all the text", phrased(report, reason))
    needs = {name: is_needed and name not in refusals for name, is_needed in needs.items()}
    if "extend" in refusals or not (cuts or any(needs.values())):
        return
    columns = [name for name, part in train["columns"].items() if part["metrics"]["row_coverage"] < 1]
    options |= _columns_option(train, columns)
    added = [f"{_counted(len(characters), 'character')} and the common lost words"] if characters else []
    options |= {name: True for name in ADDED_BY if needs[name]}
    added += [words for name, words in ADDED_BY.items() if needs[name]]
    keeps_more = needs["keep_marks"] or needs["keep_whitespace"]
    rows = train["num_rows_with_loss"] + (train["num_rows_with_erasure"] if keeps_more else 0)
    most = "Up to " if reason or ("too_long" in codes and not (cuts or needs["byte_fallback"])) else ""
    text = f"{most}{_counted(rows, 'row')} ({percent(rows / train['num_rows'])}) will stop losing text."
    if cuts:
        text += " Phrases that are too long are cut into parts."
    if added:
        text += f" It adds tokens for {', and for '.join(added)}. The model must then be fine-tuned."
    yield Step("Extend", text, line_for(report, "extend", options))


def _train_rows(report: Data) -> Iterator[Step]:
    if count := int(report.get("estimates", {}).get("untrained_to_mark", 0)):
        train, options = _train_part(report)
        options |= _columns_option(train, list(train["columns"]))
        text = (
            f"The model can then learn {_counted(count, 'token')} that it never did, under LoRA too. Nothing "
            "grows, but an adapter that holds such rows must be merged for serving."
        )
        yield Step("Make the untrained tokens train", text, line_for(report, "extend", options))


def _shorten(report: Data) -> Iterator[Step]:
    train, options = _train_part(report)
    estimates = train.get("estimates", {})
    if (saving := estimates.get("compress_saving", 0)) >= WORTH_SHORTENING:
        if reason := report["refusals"].get("compress"):
            yield Step("The text is cut finely, and cannot be shortened as things stand", phrased(report, reason))
            return
        texts = [name for name, part in train["columns"].items() if "is_label" not in part.get("estimates", {})]
        options |= _columns_option(train, texts)
        budget = int(estimates["compress_budget"])
        options["compress"] = budget
        if estimates.get("compress_needs_marks") and "keep_marks" not in report["refusals"]:
            options["keep_marks"] = True
        text = (
            f"The text gets about {saving:.0%} shorter, and often more, so the model runs faster. It adds up to "
            f"{budget:,} tokens. A model like GPT or Llama is fitted to them, in minutes on a CPU. BERT, T5 or Whisper "
            "must then be fine-tuned, and can end a little less accurate."
        )
        yield Step("Shorten", text, line_for(report, "extend", options))


def _trim(report: Data) -> Iterator[Step]:
    if "trim_tokens" in (estimates := report.get("estimates", {})):
        text = (
            f"The model loses {estimates['trim_share']:.0%} of its parameters, and keeps {estimates['trim_tokens']:,} "
            f"tokens. Your text gives the same results. New text like it gets about "
            f"{percent(estimates['trim_growth'])} longer, and where it needs a token that is gone, its results change."
        )
        yield Step("Trim", text, line_for(report, "trim", {}))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count:,} {noun}"


def _train_part(report: Data) -> tuple[Data, dict[str, Any]]:
    """The part that `extend` learns from, and the options that name it if it would not be found."""
    if not (splits := report["splits"]):
        return report, {}
    name = min(splits, key=lambda name: (name != "train", "train" not in name))
    return splits[name], {} if name == "train" else {"split": name}


def _columns_option(report: Data, names: list[str]) -> dict[str, Any]:
    """`extend` judges for itself which columns to read, and could leave out one that the audit found loss in."""
    is_all = len(report["columns"]) == 1 and not any(finding["code"] == "unread" for finding in report["findings"])
    return {} if is_all or not names else {"columns": [name for name in report["columns"] if name in names]}
