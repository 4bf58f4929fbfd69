"""Runs llama.cpp's converter: `python run_converter.py OLD_TOKENIZER_JSON KNOWN SCRIPT ARGUMENT...`.

The converter names a pre-tokenizer by hashing the ids of a probe text, and new tokens change those ids. The
pre-tokenizer is still the same, so that one question is answered by the tokenizer as it was before the extension.
It also knows some models by their `vocab_size`, and those questions are answered in the same way.
A trimmed tokenizer cannot answer either, so `KNOWN` is JSON with its `size` and `pre_tokenizer`.
`KNOWN` also has the id of any `end_of_turn`, which llama.cpp would otherwise know only by a few spellings.
"""

import builtins
import inspect
import json
import runpy
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import PretrainedConfig, PreTrainedTokenizerFast

KNOWN_SIZES = 32016, 49152  # Code Llama's gets ids for infilling, and Granite's and SmolLM's no first token.


class Size(int):
    """A vocabulary's size, which is equal to one of the `KNOWN_SIZES` only if it was so before the extension."""

    old: int
    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        is_asked_which_model = inspect.stack(0)[1].function == "set_vocab" and other in KNOWN_SIZES
        return other == self.old if is_asked_which_model else int(self) == other


def writing_end_of_turn(write_header: Any, index: int) -> Any:
    """A GGUF file has three fields for ids that end a generation. The id takes a free one, or else the last."""

    def write(writer: Any, *args: Any, **kwargs: Any) -> Any:
        fields = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
        held = {name: writer.kv_data[0][name].value for name in fields if name in writer.kv_data[0]}
        if index not in held.values():
            writer.add_uint32(next((name for name in fields if name not in held), fields[-1]), index)
        return write_header(writer, *args, **kwargs)

    return write


if __name__ == "__main__":
    old, encode = Tokenizer.from_file(sys.argv[1]), PreTrainedTokenizerFast.encode
    known, build_class = json.loads(sys.argv[2]), builtins.__build_class__
    Size.old, to_dict = known.get("size", old.get_vocab_size()), PretrainedConfig.to_dict

    def patched_encode(self: Any, text: Any, *args: Any, **kwargs: Any) -> Any:
        is_probe = inspect.stack(0)[1].function == "get_vocab_base_pre"
        return old.encode(text).ids if is_probe else encode(self, text, *args, **kwargs)

    def patched_to_dict(self: Any) -> dict[str, Any]:
        settings = to_dict(self)
        if inspect.stack(0)[1].function == "load_hparams" and type(settings.get("vocab_size")) is int:
            settings["vocab_size"] = Size(settings["vocab_size"])
        return settings

    def build_patched_class(*args: Any, **kwargs: Any) -> type:
        """The converter's classes do not exist before it runs, so each is looked at as it is made."""
        kind = build_class(*args, **kwargs)
        names = getattr(kind, "__dict__", ())
        if "get_vocab_base_pre" in names and known.get("pre_tokenizer"):
            kind.get_vocab_base_pre = lambda *_: known["pre_tokenizer"]
        if "write_header_to_file" in names and known["end_of_turn"] is not None:
            kind.write_header_to_file = writing_end_of_turn(kind.write_header_to_file, known["end_of_turn"])
        return kind

    if known.get("pre_tokenizer") or known["end_of_turn"] is not None:
        builtins.__build_class__ = build_patched_class
    PreTrainedTokenizerFast.encode = patched_encode  # type: ignore[method-assign]
    PretrainedConfig.to_dict = patched_to_dict  # type: ignore[method-assign]
    sys.argv = sys.argv[3:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
