"""What the terminal and the HTML page both show, worked out once from a result's dict."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import regex

from .._utils.characters import describe, script_of
from .._utils.messages import message

Data = Mapping[str, Any]
RARE = 20
MOST_HARM = 0.02
UNTRAINED, TRIMMABLE = "untrained", "trimmable"
"""The codes of the findings that need a model."""
NEED_NO_ACTION = "decoding", "lost_words_truncated"
"""The codes of those that an extension's summary leaves to its report."""

# Controls, direction overrides and other invisibles. Joiners and variation selectors shape the text, so they stay.
_HIDDEN = regex.compile(r"[[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Cs}]--[\u200c\u200d]]", regex.V1)
_BLANK = regex.compile(r"[\p{Z}\p{C}\p{Default_Ignorable_Code_Point}]+")
_BARE_MARK = regex.compile(r"(?<=^| )(?=\p{M})")


def visible(text: str) -> str:
    """The text with everything that a terminal or browser would obey, or hide, written as an escape."""
    pattern = _BLANK if _BLANK.fullmatch(text) else _HIDDEN
    text = pattern.sub(lambda match: "".join(map(_escape, match[0])), text)
    return _BARE_MARK.sub("◌", text)  # It would otherwise sit on whatever is printed before it.


def _escape(character: str) -> str:
    return "\\x20" if character == " " else character.encode("unicode_escape").decode()


def percent(share: float) -> str:
    """Never rounds a little loss away to 100% or 0%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return ">99.99%" if share > 0.9999 else "<0.01%" if share < 0.0001 else f"{share:.2%}"


def loses_text(report: Data) -> bool:
    return bool(report["num_rows_with_loss"] or report["num_rows_with_erasure"])


def headline(report: Data) -> str:
    erased, rows = report["num_rows_with_erasure"], f"{report['num_rows']:,} row{'s' * (report['num_rows'] != 1)}"
    codes = {finding["code"] for finding in report["findings"]}
    if lossy := report["num_rows_with_loss"] + erased:
        line = f"{lossy:,} of {rows} lose{'s' * (lossy == 1)} text ({percent(lossy / report['num_rows'])})"
        return f"{line}, {erased:,} of them only by erased marks or white space" if erased else line
    if count := len(report.get("untrained_tokens", ())):
        return f"No unknown text in {rows}, but the model never learned {count:,} of their tokens"
    if rate := report["erasure_rate"]:
        return f"No unknown text in {rows}, but {percent(rate)} of the words become the same as another word"
    if codes & {"normalized", "decoding", "needs_whitespace", "wrong_class"}:
        return f"No unknown text in {rows}, but the tokenizer alters some text"
    return f"{'No loss in what was read of' if 'unread' in codes else 'No text is lost in'} {rows}"


def unseen_loss(lost: Mapping[str, int], num_examples: int) -> str:
    """New text brings new characters about as often as this text has characters only once (Good and Turing)."""
    if not (once := sum(count == 1 for count in lost.values())):
        return ""
    share = 1 - math.exp(-once / num_examples)  # One row can bring several.
    return (
        f"Since {once:,} of the lost characters occur only once, about {percent(share)} of "
        "unseen rows will still lose text afterwards. byte_fallback=True prevents that."
    )


def notes(extension: Data) -> list[str]:
    """The sentences below an extension's figures."""
    fitted = extension.get("start") if extension["new_tokens"] or not extension.get("num_taken_back") else ""
    sentences = [*extension["decisions"], fitted, _taken_back(extension), _eval_loss(extension), held_back(extension)]
    if fitted and (measured := _bits_per_byte(extension)):
        parts = (f"{before:.3f} -> {after:.3f} on {subject}" for subject, (before, after) in measured.items())
        sentences.append(
            f"Bits per byte on examples that the fit did not see, where lower is better: {', and '.join(parts)}."
        )
    if untrained := extension["before"].get("untrained_tokens"):
        sentences.append(f"The model never learned {_named(untrained)}. Those rows now train, under LoRA too.")
    if restarted := extension.get("restarted"):
        sentences.append(f"These rows were zeros, and start from the mean row: {' '.join(map(visible, restarted))}")
    return list(filter(None, sentences))


def _eval_loss(extension: Data) -> str:
    reports = [pair["after"] for pair in extension.get("evals", {}).values()]
    if not (count := sum(report["num_rows_with_loss"] for report in reports)):
        return ""
    text = "Eval rows that still lose text: {count:,}. Tokens are learned from the train text alone."
    if "byte_fallback" not in extension["after"].get("refusals", {}):
        text += " byte_fallback=True keeps any character, but makes such text longer."
    return message(text, count=count)


def _taken_back(extension: Data) -> str:
    if is_plan(extension) and extension["compression_curve"]:
        return message(
            "These are the most that compress= would add. When extend fits a causal model, it takes back those that "
            "do not pay. A plan that you apply keeps them all."
        )
    if not (count := extension.get("num_taken_back")):
        return ""
    text = (
        "Of the tokens for compress=, {count:,} left the model worse and {were} taken back. To keep them all for a "
        "long fine-tune, load the originals again and apply a plan."
    )
    return message(text, count=count, were="was" if count == 1 else "were")


def untrained_message(tokens: Mapping[str, int]) -> str:
    return (
        f"The model never learned {_named(tokens)}. Under LoRA their rows stay frozen, so it could not learn to read "
        "or write them, and would not stop at such an end of turn. Extending makes those rows train."
    )


def _named(tokens: Mapping[str, int]) -> str:
    names = [f"{visible(text)} (uses: {count:,})" for text, count in top(tokens, 8)]
    return ", ".join(names) + (f" and {len(tokens) - 8:,} more tokens" if len(tokens) > 8 else "")


def is_plan(result: Data) -> bool:
    return "edit" in result


def is_trimming(result: Data) -> bool:
    return "growth_curve" in result


def next_step(extension: Data) -> str:
    if not (extension["new_tokens"] or extension.get("num_new_parameters")):
        return ""
    if is_plan(extension):
        return "review the tokens below. Nothing has changed yet."
    if not extension["new_tokens"]:
        return "load your adapter, if it holds the trained embeddings. Otherwise fine-tune."
    if not extension["start"] and not extension["num_new_parameters"]:
        return "extend the model with this tokenizer. It needs an embedding for each new token."
    if extension["bits_per_byte_after"] and not harm_of(extension):
        return "save the tokenizer and the model together. The model is ready to use or to fine-tune."
    return "fine-tune, so that the model learns the new tokens. Then save the tokenizer and the model together."


def token_lines(result: Data, limit: int) -> list[tuple[str, str, int, str]]:
    """The commonest new tokens: each as it reads, as the vocabulary spells it, its count and what it gains."""
    lines = []
    for token in sorted(result["new_tokens"], key=lambda token: -token["count"])[:limit]:
        if token["basis"] == "spelling":
            gain = f"{len(token['pieces'])} tokens -> 1"
        elif token["basis"] == "copy":
            gain = "keeps its marks"
        elif token["basis"] in ("meaning", "alias", "code"):
            gain = "as you named it"
        else:
            gain = "lost word -> 1 token" if len(token["surface"] or "") > 1 else "no longer lost"
        lines.append((token["surface"] or "(part of a character)", token["text"], token["count"], gain))
    return lines


def extension_headline(extension: Data) -> str:
    count = len(extension["new_tokens"])
    none_pays = extension.get("num_taken_back") and not extension["compression_curve"]
    if none_pays and not count:
        return message("no token for compress= pays, so none was added")
    if not count and not extension.get("num_new_parameters"):
        is_repaired = extension["after"]["num_rows_with_loss"] < extension["before"]["num_rows_with_loss"]
        return "a repair that needs no new tokens" if is_repaired else "no tokens to add"
    if is_plan(extension):
        return f"{'up to ' * bool(extension['compression_curve'])}{count:,} token{'s' * (count != 1)} would be added"
    parameters = extension["num_new_parameters"]
    line = f"{count:,} new token{'s' * (count != 1)}" + (f", {parameters:,} new parameters" if parameters else "")
    if not count:
        line = f"the model now has room for the tokenizer's tokens, with {parameters:,} new parameters"
    if none_pays:
        line += ". No token for compress= pays"
    if extension.get("unmeasured"):
        line += ". The result was not measured, since there is too little text to hold any out"
    return message(f"The model is now {harm}. {line}" if (harm := harm_of(extension)) else line)


def harm_of(extension: Data) -> str:
    """What a fit left clearly worse, if anything."""
    changes = ((after / before - 1, subject) for subject, (before, after) in _bits_per_byte(extension).items())
    change, subject = max(changes, default=(0, ""))
    return f"{change:.1%} worse on {subject}" if change > MOST_HARM else ""


def _bits_per_byte(extension: Data) -> dict[str, tuple[float, float]]:
    names = {"your text": "bits_per_byte", "text that it wrote itself": "known_bits_per_byte"}
    pairs = {key: (extension.get(f"{name}_before"), extension.get(f"{name}_after")) for key, name in names.items()}
    return {subject: (before, after) for subject, (before, after) in pairs.items() if before and after}


def trimming_headline(trimming: Data) -> str:
    removed = 1 - trimming["num_parameters_after"] / trimming["num_parameters_before"]
    return f"{trimming['num_tokens_after']:,} tokens kept, and {removed:.0%} of the parameters removed"


def trimming_figures(trimming: Data) -> dict[str, tuple[str, str]]:
    names = {
        "Tokens in the vocabulary": ("num_tokens", ","),
        "Parameters": ("num_parameters", ","),
        "Megabytes": ("megabytes", ",.1f"),
    }
    return {
        label: (format(trimming[f"{name}_before"], form), format(trimming[f"{name}_after"], form))
        for label, (name, form) in names.items()
    }


def trimming_note(trimming: Data) -> str:
    return (
        f"Your text keeps its pieces, and unseen text like it will be about {trimming['growth']:.2%} longer. Where "
        "that needs a token that is gone, the model's results change. The ids have changed, so tokenize again, and "
        "save the tokenizer and the model together."
    )


def held_back(extension: Data) -> str:
    if not (count := extension["num_held_back"]):
        return ""
    return (
        f"{count:,} token{'s were' if count != 1 else ' was'} held back, since too few distinct examples hold "
        "the text, which may be private. A lower min_word_count admits them."
    )


def budget_advice(extension: Data) -> str:
    if not (curve := extension.get("compression_curve")) or extension.get("num_taken_back"):
        return ""
    counts = [token["count"] for token in extension["new_tokens"] if token["basis"] == "spelling" and token["count"]]
    rare, (budget, saved) = sum(count < RARE for count in counts), curve[-1]
    result = f"{budget:,} tokens shorten the text by {saved:.0%}"
    if not rare and any(item["text"].startswith("compress=") for item in extension["skipped"]):
        return f"{result}."
    if not rare:
        return message(f"{result}. None is rare, so a higher compress= may shorten it further.")
    result += f", but {rare:,} of them occur under {RARE} times, which is little to learn from."
    if not (common := [point for point in curve if point[0] <= len(counts) - rare]):
        return message(f"{result} This corpus is too small for compress=.")
    best, gain = common[-1]
    return message(f"{result} Suggested for this corpus: compress={best}, which shortens it by {gain:.0%}.")


def figures(report: Data) -> dict[str, str]:
    metrics, about = report["metrics"], "~" if report["num_sampled_rows"] else ""
    return {
        "Rows with unknown text": f"{report['num_rows_with_loss']:,}",
        "Rows with only erasure": f"{about}{report['num_rows_with_erasure']:,}",
        "Row coverage": percent(metrics["row_coverage"]),
        "Character coverage": percent(metrics["character_coverage"]),
        "Words made alike": percent(report.get("erasure_rate", 0)),
        "UNK tokens": f"{report['num_unk_tokens']:,}",
        "Length in tokens": f"{about}{report['num_tokens']:,}",
        "Tokens per character": f"{about}{metrics['tokens_per_character']:.3f}",
        "Tokens per word": f"{report['fragmentation']['tokens_per_word']:.2f}",
    }


def sample_note(report: Data) -> str:
    rows = report["num_sampled_rows"]
    return f"~ Estimated from a sample of {rows:,} rows. Loss counts are exact." if rows else ""


def changes(extension: Data) -> dict[str, tuple[Data, Data]]:
    """Before and after, for the train split and each eval set."""
    pairs = {"train": extension, **extension.get("evals", {})}
    return {name: (pair["before"], pair["after"]) for name, pair in pairs.items() if pair["before"]["num_rows"]}


def saving(before: Data, after: Data) -> str:
    saved = before["num_tokens"] - after["num_tokens"]
    if not saved:
        return "no change"
    about = "~" if before["num_sampled_rows"] else ""
    return (
        f"{about}{abs(saved):,} {'saved' if saved >= 0 else 'more'} ({abs(saved) / max(before['num_tokens'], 1):.1%})"
    )


def top(counts: Mapping[str, int], limit: int) -> list[tuple[str, int]]:
    return list(islice(counts.items(), limit))


def lost_words(report: Data, limit: int) -> list[tuple[str, int]]:
    """The commonest, without the single characters, which have a list of their own."""
    return list(
        islice((item for item in report["lost_words"].items() if item[0] not in report["lost_characters"]), limit)
    )


def trends(before: Data, after: Data) -> dict[str, str]:
    """For each headline figure, whether it got `better` or `worse`, or stayed the `same`."""
    gains = {
        "Row coverage": after["metrics"]["row_coverage"] - before["metrics"]["row_coverage"],
        "Character coverage": after["metrics"]["character_coverage"] - before["metrics"]["character_coverage"],
        "Words made alike": before["erasure_rate"] - after["erasure_rate"],
        "UNK tokens": before["num_unk_tokens"] - after["num_unk_tokens"],
        "Length in tokens": before["num_tokens"] - after["num_tokens"],
    }
    return {label: "better" if gain > 0 else "worse" if gain else "same" for label, gain in gains.items()}


def character_rows(report: Data, limit: int) -> list[tuple[str, int, str]]:
    return [(character, count, describe(character)) for character, count in top(report["lost_characters"], limit)]


def loss_by_script(report: Data) -> list[tuple[str, int]]:
    counts: Counter[str] = Counter()
    for character, count in report["lost_characters"].items():
        counts[script_of(character)] += count
    return counts.most_common(12)


def marked(example: Data) -> Iterator[tuple[str, bool]]:
    """An example's text in stretches, each with whether it is lost."""
    text, position = example["text"], 0
    for start, end in example["spans"]:
        yield _HIDDEN.sub(lambda match: _escape(match[0]), text[position:start]), False
        yield visible(text[start:end]), True
        position = end
    yield _HIDDEN.sub(lambda match: _escape(match[0]), text[position:]), False
