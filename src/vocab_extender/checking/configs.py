"""Whether the ids that the configs name are the tokenizer's."""

import re
from collections.abc import Iterator

from ..tokenizer.view import TokenizerView
from .folder import Folder, Settings, settings_in
from .result import CheckResult
from .rows import vocab_size_in

SUBJECT = "Configs"
ROLE = re.compile(r"(forced_)?(bos|eos|pad|sep|cls|unk|mask|decoder_start)_token_id")
WRITES = re.compile(r"CausalLM|LMHead|Generation")
CAUSE = "The config is that of another vocabulary, or the token was changed in the tokenizer alone."


def config_findings(folder: Folder) -> list[CheckResult]:
    view, rows = folder.view, vocab_size_in(folder.config) or 0
    configs = {name: settings_in(folder.path, name) for name in ("config.json", "generation_config.json")}
    if not any(configs.values()):
        return []
    found = [finding for name, config in configs.items() for finding in _id_findings(view, name, config, rows)]
    if not any(finding.verdict == "FAILED" for finding in found):
        found += _end_of_text_findings(view, configs)
    return found or [CheckResult("ok", SUBJECT, "Their ids agree with the tokenizer.")]


def _id_findings(view: TokenizerView, file: str, config: Settings, rows: int) -> Iterator[CheckResult]:
    inner = config["text_config"] if isinstance(config.get("text_config"), dict) else {}
    for name, value in (inner | {key: value for key, value in config.items() if value is not None}).items():
        for index in _ids(value) if ROLE.fullmatch(name) else ():
            token = view.backend.id_to_token(index) if index < 2**32 else None
            ours = getattr(view.wrapper, name, None)
            fix = f"Set {name} to {'the id of the token that is meant' if ours is None else ours} in {file}."
            # A model may start or pad with a row that no token has, but the end of a text comes from the data.
            if token is None and ("eos" in name or index >= rows):
                text = f"{file} has {index} as {name}, and the tokenizer has no token with that id."
                yield CheckResult("FAILED", SUBJECT, text, CAUSE, fix)
            elif token is not None and ours not in (None, index) and name in config and "eos" not in name:
                # Published models often pad with another special token than their tokenizer.
                text = f"{file} has {index} as {name}, which is {token!r}. The tokenizer's is {ours}."
                if token in view.added_ids:
                    yield CheckResult("note", SUBJECT, text)
                else:
                    yield CheckResult("FAILED", SUBJECT, text, CAUSE, fix)


def _end_of_text_findings(view: TokenizerView, configs: dict[str, Settings]) -> Iterator[CheckResult]:
    """`generate` reads the generation config, and the model's only if there is none."""
    file = "generation_config.json" if configs["generation_config.json"] else "config.json"
    writes = file != "config.json" or WRITES.search(str(configs[file].get("architectures")))
    ends, ours = _ids(configs[file].get("eos_token_id")), view.wrapper.eos_token_id
    if writes and ends and ours is not None and ours not in ends:
        text = f"The model stops at {ends}, and would write on after {view.wrapper.eos_token!r}, which ends a text."
        yield CheckResult("FAILED", SUBJECT, text, CAUSE, f"Put {ours} into eos_token_id in {file}.")


def _ids(value: object) -> list[int]:
    return [index for index in (value if isinstance(value, list) else [value]) if type(index) is int and index >= 0]
