"""Results for the terminal. Users' text only ever goes into `Text`, which `rich` does not read as markup."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from . import summary
from .summary import Data, visible
from .syntax import phrased
from .verdict import best_of, steps_for

TOP, TOP_IN_PLAN = 8, 50


def plain_text(result: Data) -> str:
    output = io.StringIO()
    Console(file=output, width=100, color_system=None, force_jupyter=False).print(renderable(result), crop=False)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def renderable(result: Data) -> RenderableType:
    if summary.is_trimming(result):
        return Group(*_trimming(result))
    return Group(*(_extension(result) if "new_tokens" in result else _report(result)))


def comparison(reports: Mapping[str, Data]) -> RenderableType:
    """Several tokenizers' reports on the same data, side by side."""
    columns = [
        summary.figures(report)
        | {"Most lost": " ".join(visible(c) for c, _ in summary.top(report["lost_characters"], 6))}
        | {"Findings": "\n".join(dict.fromkeys(finding["code"] for finding in report["findings"]))}
        for report in reports.values()
    ]
    lines = [[label, *(column[label] for column in columns)] for label in columns[0]]
    first = next(iter(reports.values()))
    title = Text(f"{len(reports)} tokenizers on {first['num_rows']:,} rows", "bold")
    name, reason = best_of(reports)
    best = _title(f"Best: {visible(name)}"), Padding(Text(f"{reason} Use that model."), (0, 2))
    table = _table(_telling(lines), ["", *map(visible, reports)])
    return Group(title, table, *_note(first), *best, *_verdict(reports[name], "What to do with it"))


def _report(report: Data) -> Iterator[RenderableType]:
    if not report["num_rows"]:
        yield Text("No text was read.")
        return
    yield Text(
        summary.headline(report),
        "bold red"
        if summary.loses_text(report)
        else "bold yellow"
        if report["erasure_rate"] or report.get("untrained_tokens")
        else "bold green",
    )
    parts: Data = next((report[key] for key in ("splits", "columns") if len(report[key]) > 1), {})
    columns = [summary.figures(part) for part in (report, *parts.values())]
    lines = [[label, *(column[label] for column in columns)] for label in columns[0]]
    yield _table(_telling(lines), ["", "all", *map(visible, parts)] if parts else ())
    yield from _note(report)
    if characters := summary.character_rows(report, TOP):
        yield _title(f"Lost characters ({len(report['lost_characters']):,} kinds)")
        yield _table(([visible(c), f"{count:,}", name] for c, count, name in characters), left=(0, 2))
    if words := summary.lost_words(report, TOP):
        yield _title("Lost words")
        yield _counts(dict(words), " ×{:,}")
    if any(item["code"] == "fragmented" for item in report["findings"]) and report["fragmentation"]["costliest_words"]:
        yield _title("Words that cost the most tokens in the sample")
        yield _counts(report["fragmentation"]["costliest_words"], " ({:,} tokens)")
    if groups := list(report["erased_words"].items())[:TOP]:
        yield _title("Words that become the same")
        yield _table(([visible(key[:30]), visible(" ".join(words)[:80])] for key, words in groups), left=(0, 1))
    if report["examples"]:
        yield _title("Examples")
        yield _table(([f"row {item['row']}", _example(item)] for item in report["examples"][:3]), left=(0, 1))
    yield from _findings(report, report["findings"])
    yield from _verdict(report)


def _verdict(report: Data, title: str = "What to do") -> Iterator[RenderableType]:
    yield _title(title)
    for number, step in enumerate(steps := steps_for(report), 1):
        action = f"{number}. {step.action}. " if len(steps) > 1 and step.line else f"{step.action}. "
        yield Padding(Text.assemble((action, "bold"), step.gain_and_cost), (0, 2))
        if step.line:  # On one line, however long, so that it can be copied.
            yield Segments([Segment(f"    {step.line}", Style(color="cyan")), Segment.line()])


def _telling(lines: list[list[str]]) -> list[list[str]]:
    """Without the lines that only say that nothing is wrong."""
    return [
        line
        for line in lines
        if line[0] == "Rows with unknown text" or not set(line[1:]) <= {"", "0", "~0", "0%", "100%"}
    ]


def _extension(extension: Data) -> Iterator[RenderableType]:
    style = "bold red" if summary.harm_of(extension) else "bold green"
    yield Text(f"vocab-extender: {phrased(extension, summary.extension_headline(extension))}", style)
    if next_step := summary.next_step(extension):
        yield Padding(Text.assemble(("Next: ", "bold"), next_step), (0, 2))
    changes = summary.changes(extension)
    columns = [(summary.figures(before), summary.figures(after)) for before, after in changes.values()]
    labels = ["Rows with unknown text", "Row coverage", "Character coverage", "UNK tokens", "Length in tokens"]
    labels += ["Rows with only erasure"] if extension["before"]["num_rows_with_erasure"] else []
    labels += ["Words made alike"] if extension["before"]["erasure_rate"] else []
    lines = [[label, *(f"{before[label]} -> {after[label]}" for before, after in columns)] for label in labels]
    lines = [line for line in lines if line[0] == labels[0] or not set(line[1:]) <= {"0 -> 0", "100% -> 100%"}]
    lines.append(["Change in length", *(summary.saving(*pair) for pair in changes.values())])
    if changes and (extension["new_tokens"] or any(summary.loses_text(r) for pair in changes.values() for r in pair)):
        yield _table(lines, ["", *map(visible, changes)])
    yield from _note(extension["before"])
    if extension["before"]["num_rows"]:
        names = extension["before"]["columns"]
        yield Text(f"  Read from the column{'s' * (len(names) > 1)} {', '.join(map(visible, names))}.", "dim")
    for note in filter(None, (*summary.notes(extension), summary.budget_advice(extension))):
        yield Padding(Text(phrased(extension, note)), (0, 2))
    if summary.is_plan(extension) and (tokens := summary.token_lines(extension, TOP_IN_PLAN)):
        cut = len(tokens) < len(extension["new_tokens"])
        yield _title(f"The {len(tokens)} commonest. The saved plan and plan.new_tokens have all." if cut else "Tokens")
        lines = [[visible(text), f"{count:,}", gain, visible(spelt)] for text, spelt, count, gain in tokens]
        yield _table(lines, ["Text", "Times", "Gain", "In the vocabulary"], left=(0, 2, 3))
    if skipped := extension["skipped"]:
        shown = skipped[: TOP_IN_PLAN if summary.is_plan(extension) else 3]
        yield _title(f"Skipped ({len(skipped):,})")
        yield _table(
            ([visible(phrased(extension, item["text"])[:24]), phrased(extension, item["reason"])] for item in shown),
            left=(0, 1),
        )
    findings = [item for item in extension["before"]["findings"] if item["code"] != summary.UNTRAINED]
    if extension["new_tokens"] or skipped or extension["before"]["causes"] != extension["after"]["causes"]:
        remaining = [item for item in extension["after"]["findings"] if item["code"] != "fragmented"]
        findings = remaining + [item for item in findings if item["code"] == "script_not_covered"]
    yield from _findings(extension, [item for item in findings if item["code"] not in summary.NEED_NO_ACTION])


def _trimming(trimming: Data) -> Iterator[RenderableType]:
    yield Text(f"vocab-extender: {summary.trimming_headline(trimming)}", "bold green")
    yield _table(
        ([label, *pair] for label, pair in summary.trimming_figures(trimming).items()), ["", "before", "after"]
    )
    yield Padding(Text(summary.trimming_note(trimming)), (0, 2))
    curve = trimming["growth_curve"]
    points = [next(point for point in curve if point[1] <= most) for most in (1e9, 0.05, 0.02, 0.01, 0.005, 0.001)]
    sizes = dict(points) | {trimming["num_tokens_after"]: trimming["growth"]}
    yield _title("This size and others")
    lines = ([f"{size:,}", f"{growth:.2%}"] for size, growth in sorted(sizes.items()))
    yield _table(lines, ["Tokens kept", "Growth of unseen text"], left=())


def _findings(result: Data, findings: Sequence[Data]) -> Iterator[RenderableType]:
    if findings:
        yield _title("Findings")
        yield _table(
            ([Text(item["code"], "yellow"), visible(phrased(result, item["message"]))] for item in findings),
            left=(0, 1),
        )


def _example(example: Data) -> Text:
    stretches = summary.marked(example)
    return Text.assemble(*((f"⟦{text}⟧", "bold red") if lost else text for text, lost in stretches))


def _counts(counts: Mapping[str, int], form: str) -> RenderableType:
    items = [(visible(word[:30]), count) for word, count in summary.top(counts, TOP)]
    return Padding(Text("   ").join(Text.assemble(word, (form.format(count), "dim")) for word, count in items), (0, 2))


def _note(report: Data) -> Iterator[RenderableType]:
    if note := summary.sample_note(report):
        yield Text(f"  {note}", "dim")


def _title(text: str) -> Text:
    return Text(f"\n{text}", "bold")


def _table(
    lines: Iterable[Sequence[str | Text]], header: Sequence[str] = (), left: Sequence[int] = (0,)
) -> RenderableType:
    cells = [[Text(cell) if isinstance(cell, str) else cell for cell in line] for line in lines]
    table = Table(box=None, show_header=bool(header), padding=(0, 0, 0, 2), header_style="bold")
    for index, name in enumerate(header or [""] * len(cells[0])):
        table.add_column(Text(name), justify="left" if index in left else "right", overflow="fold")
    for line in cells:
        table.add_row(*line)
    return table
