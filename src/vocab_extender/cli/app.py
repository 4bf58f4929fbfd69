"""The command's options and exit codes. Heavy imports wait until a command runs, so that `--help` is quick."""

import json
import signal
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..config import READING_OPTIONS, Options, TextData, options_in
from ..errors import VocabExtenderError

UNDER_THE_GATE, BAD_INPUT = 1, 2

app = typer.Typer(
    help="Find the text that a tokenizer destroys, and give it tokens.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # Drawing the help with rich takes longer than all the rest of starting up.
    pretty_exceptions_enable=False,
)


Data = Annotated[
    list[str] | None,
    Argument(
        metavar="DATA...",
        help="Text, CSV, TSV, JSON, JSON Lines, spreadsheet, Parquet or Arrow files. Or globs, a "
        "save_to_disk folder, a Hub dataset, or - for standard input.",
    ),
]
Columns = Annotated[list[str] | None, Option("--column", "--columns", help="A text column. Repeat for more.")]
Split = Annotated[str | None, Option(help="The split of a dataset, or the sheet of a workbook.")]
Streaming = Annotated[bool, Option("--streaming", help="Read a Hub dataset without downloading it.")]
Format = Annotated[str | None, Option("--format", help="txt, csv, jsonl and so on, where no suffix says.")]
Encoding = Annotated[str, Option(help="The encoding of text, CSV and JSON files.")]
Delimiter = Annotated[str | None, Option(help="The CSV separator, if not that of the header line.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a table's first line names its columns.")]
Quotes = Annotated[
    bool | None, Option("--quotes/--no-quotes", help="Whether quotes enclose a table's cells, or are text.")
]
MaxRows = Annotated[int | None, Option(help="Read only the first rows.")]
SampleSize = Annotated[str, Option(help="Rows to count tokens on. Loss is always exact.", metavar="N|all")]
Segmenter = Annotated[str | None, Option(help="jieba or cantonese, for real words in unspaced text.")]
NumProc = Annotated[int | None, Option(help="Processes to scan with.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@app.command()
def audit(
    context: typer.Context,
    data: Data,
    tokenizer: Annotated[list[str], Option(help="A Hub name, a folder or a tokenizer.json. Repeat to compare.")],
    output: Annotated[Path | None, Option(help="Also write the report to a .json or .html file.")] = None,
    as_json: AsJson = False,
    min_coverage: Annotated[float, Option(help="Exit with 1 if row coverage is under this, from 0 to 1.")] = 0,
    columns: Columns = None,
    split: Split = None,
    streaming: Streaming = False,
    file_format: Format = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    header: Header = None,
    quotes: Quotes = None,
    max_rows: MaxRows = None,
    sample_size: SampleSize = "10000",
    segmenter: Segmenter = None,
    num_proc: NumProc = None,
) -> None:
    """Show what a tokenizer does to your data."""
    if not 0 <= min_coverage <= 1:
        raise VocabExtenderError(f"--min-coverage is a share from 0 to 1, such as 0.99, not {min_coverage}.")
    if output is not None and output.suffix.lower() not in (".json", ".html", ".htm"):
        raise VocabExtenderError(f"--output must end in .json or .html, and {output} does not.")
    options = _library_options(context)
    from ..api import audit
    from ..report import html, terminal
    from ..report.results import write_text
    from .models import load_tokenizer
    from .output import check_replaceable

    if output is not None:
        check_replaceable(output, _paths(data))
    reading = {name: getattr(options, name) for name in READING_OPTIONS}
    with tempfile.TemporaryDirectory() as scratch:
        dataset = _load(context, scratch)
        tokenizers = {name: load_tokenizer(name) for name in tokenizer}
        reports = {name: audit(dataset, item, **reading).to_dict() for name, item in tokenizers.items()}
    first, *others = reports.values()
    text = json.dumps(reports if others else first, indent=1)
    if output is not None:
        write_text(
            output,
            text
            if output.suffix.lower() == ".json"
            else html.page({_subject(name, data): report for name, report in reports.items()}),
        )
    _show(text if as_json else terminal.comparison(reports) if others else terminal.renderable(first))
    if (coverage := min(report["metrics"]["row_coverage"] for report in reports.values())) < min_coverage:
        _say(f"Row coverage is {coverage:.6f}, under --min-coverage {min_coverage}.")
        raise typer.Exit(UNDER_THE_GATE)


@app.command()
def extend(
    context: typer.Context,
    data: Data = None,
    model: Annotated[str | None, Option(help="A Hub name or a folder, with its tokenizer.")] = None,
    tokenizer: Annotated[str | None, Option(help="The tokenizer alone, or one other than the model's.")] = None,
    output: Annotated[Path | None, Option(help="The folder to write.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace our files at --output, and leave the rest.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be added, and write no folder.")] = False,
    as_json: AsJson = False,
    min_word_count: Annotated[int, Option(help="Uses that earn a lost word a token.")] = 10,
    max_words: Annotated[str, Option(help="The most lost words.", metavar="N|all")] = "1000",
    tokens: Annotated[list[str] | None, Option("--token", "--tokens", help="A word to add. Repeat for more.")] = None,
    tokens_file: Annotated[Path | None, Option(help="A text file with one word to add on each line.")] = None,
    exclude: Annotated[
        list[str] | None, Option(help="A character or word that gets no token. Repeat for more.")
    ] = None,
    save_plan: Annotated[
        Path | None, Option(help="Write the plan to this file, for review. Needs no --output.")
    ] = None,
    plan: Annotated[Path | None, Option(help="Apply this saved plan, in place of choosing tokens.")] = None,
    compress: Annotated[int, Option(help="Learn this many tokens that shorten the text.")] = 0,
    special_tokens: Annotated[
        list[str] | None, Option("--special-token", help="A marker that is never split. Repeat for more.")
    ] = None,
    keep_marks: Annotated[bool, Option("--keep-marks", help="Keep accents and vowel signs in their words.")] = False,
    init: Annotated[str | None, Option(help="How new rows start.", metavar="mean|fitted")] = None,
    pad_to_multiple_of: Annotated[int | None, Option(help="Give the matrices a multiple of this many rows.")] = None,
    columns: Columns = None,
    split: Split = None,
    streaming: Streaming = False,
    file_format: Format = None,
    encoding: Encoding = "utf-8",
    delimiter: Delimiter = None,
    header: Header = None,
    quotes: Quotes = None,
    max_rows: MaxRows = None,
    sample_size: SampleSize = "10000",
    segmenter: Segmenter = None,
    num_proc: NumProc = None,
) -> None:
    """Write a tokenizer and model that lose none of your data."""
    if (name := tokenizer or model) is None:
        raise VocabExtenderError("Name what to extend, with --model or --tokenizer.")
    if output is None and save_plan is None and not dry_run:
        raise VocabExtenderError("Name the folder to write with --output, or pass --dry-run or --save-plan.")
    if not (data or plan or tokens or tokens_file or special_tokens):
        raise VocabExtenderError("There is nothing to add. Name DATA to learn from, --token, --tokens-file or --plan.")
    from ..job import Job
    from ..planning.plan import Plan
    from ..report import terminal
    from ..report.private import save_beside_weights
    from .data import read_words
    from .models import copy_companions, load_model, load_tokenizer
    from .output import check_replaceable, new_folder

    options = _library_options(
        context, tokens=[*(tokens or ()), *(read_words(tokens_file, encoding) if tokens_file else ())]
    )
    given = Plan.load(plan) if plan else None
    inputs = _paths(data) + [path for path in (tokens_file, plan) if path]
    if save_plan is not None:
        check_replaceable(save_plan, inputs)
    with new_folder(None if dry_run else output, overwrite, inputs) as folder, tempfile.TemporaryDirectory() as scratch:
        parts = load_tokenizer(name), load_model(model) if model else None
        job = Job(_load(context, scratch) if data else None, *parts, options, given, logs=False)
        extension = replace(job.run(), subject=_subject(name, data))
        if folder is not None:
            try:
                for part in filter(None, parts):
                    part.save_pretrained(folder)
                for source in dict.fromkeys(filter(None, (name, model))):
                    copy_companions(source, folder, of_model=source == model)
                save_beside_weights(extension, folder, job.options.min_word_count)
            except Exception as error:  # Each writer has errors of its own, as for a full disk.
                reason = error.__cause__ or error
                raise VocabExtenderError(
                    f"Cannot write {output}: {reason}. Make room, or choose another --output."
                ) from error
    if save_plan is not None:
        job.applied_plan.save(save_plan)
    shown = extension if folder else job.applied_plan
    _show(json.dumps(extension.to_dict(), indent=1) if as_json else terminal.renderable(shown.to_dict()))
    written = [str(path) for path in (save_plan, folder and output) if path]
    _say(f"Wrote {' and '.join(written)}" if written else "Dry run: nothing was written.")


@app.command()
def export(
    folder: Annotated[Path, Argument(help="A trained model or adapter, with its tokenizer.")],
    kind: Annotated[str, Option("--format", help="A plain folder, or a file for llama.cpp.", metavar="merged|gguf")],
    output: Annotated[Path, Option(help="The folder or file to write.")],
    converter: Annotated[Path | None, Option(help="llama.cpp's convert_hf_to_gguf.py.")] = None,
    dtype: Annotated[
        str | None,
        Option(help="By default the model's, or float32 for an adapter.", metavar="float32|bfloat16|float16"),
    ] = None,
    pad_to_multiple_of: Annotated[
        int | None, Option(help="Give the merged matrices a multiple of this many rows.", min=1)
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a trained model in a form that vLLM or llama.cpp loads."""
    if kind.lower() not in ("merged", "gguf"):
        raise VocabExtenderError(f"--format is merged or gguf, not {kind!r}.")
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise VocabExtenderError(f"--dtype is float32, bfloat16 or float16, not {dtype!r}.")
    if pad_to_multiple_of and kind.lower() == "gguf":
        raise VocabExtenderError("--pad-to-multiple-of is for --format merged. llama.cpp needs no padding.")
    if not folder.is_dir():
        raise VocabExtenderError(f"There is no folder {folder}. Check the path.")
    from .export import export_gguf, export_merged

    if kind.lower() == "merged":
        export_merged(folder, output, dtype, pad_to_multiple_of, overwrite)
        _say(f"Wrote {output}")
    else:
        checked = export_gguf(folder, output, converter, dtype, overwrite)
        _say(f"Wrote {output}. {checked}")


def _paths(data: list[str] | None) -> list[Path]:
    from .data import expand

    return list(map(Path, expand(data or ())))


def _subject(tokenizer: str, data: list[str] | None) -> str:
    """A local path is cut to its last part, since reports are shared."""
    name, *files = (
        Path(text).name if Path(text).is_absolute() else text for text in (tokenizer, *(data or ["no text"]))
    )
    return f"{name} on {', '.join(files[:3])}{' and more' * (len(files) > 3)}"


def _library_options(context: typer.Context, **more: object) -> Options:
    values = {name: value for name, value in (context.params | more).items() if value not in (None, (), [])}
    for name in {"sample_size", "max_words"} & set(values):
        text = str(values[name]).lower()
        if text not in ("all", "none") and not text.isdecimal():
            raise VocabExtenderError(f"--{name.replace('_', '-')} takes a whole number or 'all', not {text!r}.")
        values[name] = int(text) if text.isdecimal() else None
    return options_in(values)


def _load(context: typer.Context, scratch: str) -> TextData:
    from .data import load_data
    from .reading import Reading

    settings = {name: context.params[name] for name in Reading.__annotations__ if name != "scratch"}
    return load_data(context.params["data"], Reading(Path(scratch), **settings))


def _show(result: object) -> None:
    from rich.console import Console

    print(result) if isinstance(result, str) else Console(width=None if sys.stdout.isatty() else 110).print(result)


def _say(message: object) -> None:
    from ..report.summary import visible

    print(visible(" ".join(str(message).split())), file=sys.stderr)


def _stop(number: int, _: object) -> None:
    """Leave by an exception, so that temporary files are removed on the way."""
    signal.signal(number, signal.SIG_IGN)
    _say("Stopped by SIGTERM.")
    sys.exit(128 + number)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = signal.signal(signal.SIGTERM, _stop)
    try:
        app()
    except (VocabExtenderError, OSError) as error:
        _say(f"Error: {getattr(error, 'for_command', '') or error}")
        sys.exit(BAD_INPUT)
    finally:
        signal.signal(signal.SIGTERM, handler)
