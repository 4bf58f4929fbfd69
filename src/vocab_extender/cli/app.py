"""The command's options and exit codes. Heavy imports wait until a command runs, so that `--help` is quick."""

import errno
import json
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .._utils.messages import for_command
from ..errors import VocabExtenderError
from ..options import AuditOptions, Options, TrimOptions, values_of
from ..report.syntax import COMMAND, Command
from .flags import given_flags, options_of, reading_of, with_flags

FAILED, BAD_INPUT = 1, 2
FROM_COMMAND = {COMMAND: Command()}
ESCAPES = re.compile(r"( *\\([nrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}) *)+")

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
        "folder, a Hub dataset, or - for standard input.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the model at --output, and leave other files.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from .. import __version__

        print(f"vocab-extender {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """The flags that come before a command."""


@app.command()
@with_flags(AuditOptions)
def audit(
    data: Data,
    tokenizer: Annotated[
        list[str] | None, Option(help="A Hub name, a folder or a tokenizer.json. Repeat to compare.")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="The same, with weights, to find the tokens that it never learned too.")
    ] = None,
    output: Annotated[Path | None, Option(help="Also write the report to a .json or .html file.")] = None,
    as_json: AsJson = False,
    min_coverage: Annotated[float, Option(help="Exit with 1 if row coverage is under this, from 0 to 1.")] = 0,
    **flags: Any,
) -> None:
    """Show what a tokenizer does to your data."""
    if not (tokenizer or model):
        raise VocabExtenderError("Name what to audit, with --model or --tokenizer.")
    if not 0 <= min_coverage <= 1:
        raise VocabExtenderError(f"--min-coverage is a share from 0 to 1, such as 0.99, not {min_coverage}.")
    if output is not None and output.suffix.lower() not in (".json", ".html", ".htm"):
        raise VocabExtenderError(f"--output must end in .json or .html, and {output} does not.")
    options = options_of(flags)
    from ..report import html, terminal
    from ..results import write_text
    from .audit import audit_each, pairs_of, with_commands
    from .output import check_replaceable, scratch_folder
    from .readers.dataset import heading_of
    from .readers.files import paths_of

    if output is not None:
        check_replaceable(output, paths_of(data), "report")
    pairs = pairs_of(tokenizer or [], model or [])
    with scratch_folder() as scratch:
        reports = audit_each(data or [], pairs, reading_of(flags, scratch), options)
    first, *others = reports.values()
    text = json.dumps(reports if others else first, indent=1)
    if output is not None and output.suffix.lower() == ".json":
        write_text(output, text)
    elif output is not None:
        shared = with_commands(reports, data or [], pairs, flags, is_shared=True)
        write_text(output, html.page({heading_of(name, data): report for name, report in shared.items()}))
    reports = with_commands(reports, data or [], pairs, flags)
    if as_json:
        print(text)
    else:
        _show(terminal.comparison(reports) if others else terminal.renderable(*reports.values()))
    if output is not None:
        _say(f"Wrote {output}")
    if (coverage := min(report["metrics"]["row_coverage"] for report in reports.values())) < min_coverage:
        _say(f"Row coverage is {coverage:.6f}, under --min-coverage {min_coverage}.")
        raise typer.Exit(FAILED)


@app.command()
@with_flags(Options)
def extend(
    data: Data = None,
    model: Annotated[str | None, Option(help="A Hub name or a folder, with its tokenizer.")] = None,
    tokenizer: Annotated[str | None, Option(help="The tokenizer alone, or one other than the model's.")] = None,
    output: Annotated[Path | None, Option(help="The folder to write.")] = None,
    overwrite: Overwrite = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be added, and write no folder.")] = False,
    as_json: AsJson = False,
    tokens_file: Annotated[Path | None, Option(help="A file of words to add, such as one on each line.")] = None,
    save_plan: Annotated[Path | None, Option(help="Write the plan to this file. Needs no --output.")] = None,
    plan: Annotated[Path | None, Option(help="Apply this saved plan, in place of choosing tokens.")] = None,
    **flags: Any,
) -> None:
    """Write a tokenizer and model that lose none of your data."""
    if (name := tokenizer or model) is None:
        raise VocabExtenderError("Name what to extend, with --model or --tokenizer.")
    if output is None and save_plan is None and not dry_run:
        raise VocabExtenderError("Name the folder to write with --output, or pass --dry-run or --save-plan.")
    options = options_of(flags)
    if not (data or plan or tokens_file or options["tokens"] or options["special_tokens"]):
        raise VocabExtenderError("There is nothing to add. Name DATA to learn from, --token, --tokens-file or --plan.")
    named = [*options["tokens"], *options["special_tokens"], *options["exclude"]]
    if text := next(filter(ESCAPES.fullmatch, named), None):
        raise VocabExtenderError(
            f"The shell passed {text} with its backslash. For a newline, a tab or the like, write $'{text}' in bash "
            'or zsh, and "`n" or "`t" in PowerShell. If you mean the backslash, put the token in a --tokens-file.'
        )
    from ..planning.plan import read_plan, write_plan
    from ..report import terminal
    from .extend import Sources, preview, write_extended
    from .output import check_plan_path, check_replaceable, new_folder, scratch_folder
    from .readers.dataset import read_words
    from .readers.files import paths_of

    if tokens_file:
        options = options_of(flags | {"tokens": dict.fromkeys(options["tokens"]) | read_words(tokens_file)})
    sources = Sources(data, name, model, read_plan(plan) if plan else None)
    inputs = paths_of(data) + [path for path in (tokens_file, plan) if path]
    if save_plan is not None:
        if output is not None:
            check_plan_path(save_plan, output)
        check_replaceable(save_plan, inputs, "plan")
    if dry_run or output is None:
        output = None
        with scratch_folder() as scratch:
            outcome = preview(sources, reading_of(flags, scratch), options)
    else:
        with new_folder(output, overwrite, inputs) as folder, scratch_folder() as scratch:
            outcome = write_extended(sources, reading_of(flags, scratch), options, folder, output)
    if save_plan is not None:
        write_plan(outcome.plan, save_plan)
    if as_json:
        print(json.dumps(outcome.extension.to_dict(), indent=1))
    else:
        shown = outcome.extension if output else outcome.plan
        _show(terminal.renderable(shown.to_dict() | FROM_COMMAND))
    if outcome.advice:
        _say(outcome.advice)
    written = [str(path) for path in (save_plan, output) if path]
    _say(f"Wrote {' and '.join(written)}" if written else "Dry run: nothing was written.")


@app.command()
@with_flags(TrimOptions)
def trim(
    data: Data,
    model: Annotated[str, Option(help="A Hub name or a folder, with its tokenizer.")],
    output: Annotated[Path, Option(help="The folder to write.")],
    tokenizer: Annotated[str | None, Option(help="The tokenizer, if it is not with the model.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write a smaller model, without the tokens that your data does not need."""
    choices = values_of(TrimOptions, given_flags(flags))
    from ..report import terminal
    from .extend import Sources, write_trimmed
    from .output import new_folder, scratch_folder
    from .readers.files import paths_of

    sources = Sources(data, tokenizer or model, model, None)
    with new_folder(output, overwrite, paths_of(data)) as folder, scratch_folder() as scratch:
        result = write_trimmed(sources, reading_of(flags, scratch), choices, folder, output).to_dict()
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        _show(terminal.renderable(result | FROM_COMMAND))
    _say(f"Wrote {output}")


@app.command()
def export(
    folder: Annotated[Path, Argument(help="A trained model or adapter, with its tokenizer.")],
    kind: Annotated[str, Option("--format", help="A plain folder, or a file for llama.cpp.", metavar="merged|gguf")],
    output: Annotated[Path, Option(help="The folder or file to write.")],
    base: Annotated[str | None, Option(help="The model to merge into, if not the one that the adapter names.")] = None,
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
        export_merged(folder, output, base, dtype, pad_to_multiple_of, overwrite)
        _say(f"Wrote {output}")
    else:
        checked = export_gguf(folder, output, base, converter, dtype, overwrite)
        _say(f"Wrote {output}. {checked}")


@app.command()
@with_flags(AuditOptions, only=("columns", "max_rows"))
def check(
    folder: Annotated[Path, Argument(help="A saved tokenizer, model or adapter.")], data: Data = None, **flags: Any
) -> None:
    """Show whether a folder gives the same ids wherever it is loaded, and has a row for each."""
    options_of(flags)  # It refuses a bad value.
    from .check import as_text, check_folder
    from .output import scratch_folder

    with scratch_folder() as scratch:
        findings = check_folder(folder, data or [], reading_of(flags, scratch))
    print(as_text(findings))
    if failed := dict.fromkeys(finding.subject for finding in findings if finding.verdict == "FAILED"):
        _say(f"The check failed for: {'; '.join(failed)}.")
        raise typer.Exit(FAILED)


def _show(renderable: object) -> None:
    from rich.console import Console

    Console(width=None if sys.stdout.isatty() else 110).print(renderable, crop=False)


def _say(message: object) -> None:
    from ..report.summary import visible

    print(visible(" ".join(str(message).split())), file=sys.stderr)


def _on_sigterm(number: int, _: object) -> None:
    """Leave by an exception, so that temporary files are removed on the way."""
    signal.signal(number, signal.SIG_IGN)
    _say("Stopped by SIGTERM.")
    sys.exit(128 + number)


def _memory_error_in(error: BaseException | None) -> BaseException | None:
    """The failed allocation behind an error, if there is one. Arrow's and NumPy's are `MemoryError`s too."""
    kinds = MemoryError, getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    while error and not (isinstance(error, kinds) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)):
        error = error.__cause__
    return error


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {for_command(message)}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = signal.signal(signal.SIGTERM, _on_sigterm)
    try:
        app()
    except Exception as error:
        if cause := _memory_error_in(error):
            _say(f"Error: Ran out of memory ({cause!r:.200}). Free some, or pass --max-rows or --init mean.")
        elif isinstance(error, VocabExtenderError | OSError):
            _say(f"Error: {for_command(error)}")
        else:
            raise
        sys.exit(BAD_INPUT)
    finally:
        signal.signal(signal.SIGTERM, handler)
