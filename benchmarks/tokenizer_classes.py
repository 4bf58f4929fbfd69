"""Every tokenizer class of transformers, built small and offline: audited, extended, saved and loaded.

A class passes if lost characters, a word and a marker have tokens after loading, and other text keeps its ids. One that
is refused must be refused by the audit's verdict too.
"""

import argparse
import importlib
import inspect
import io
import json
import logging
import re
import string
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import datasets
import sentencepiece
import transformers
from tokenizers import pre_tokenizers

from vocab_extender import VocabExtenderError, audit, extend

CLEAN, LOSSY = "the dog sat on the mat", "t h \u0268 \u3400"
WORD, MARKER = "zorb", "<|tag|>"
LETTERS = [*string.ascii_lowercase, *string.digits, *".,'"]
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SETTINGS = {
    "BertJapaneseTokenizer": {"word_tokenizer_type": "basic"},
    "FSMTTokenizer": {"langs": ["en", "de"]},
    "GPTSw3Tokenizer": {"name_or_path": "gpt-sw3"},
    "VitsTokenizer": {"phonemize": False},
    "Wav2Vec2PhonemeCTCTokenizer": {"do_phonemize": False},
}


def tokenizer_classes():
    """The module of each, by its name. The class is not imported yet, since it may need another package."""
    return {
        name: f"transformers.models.{path.parent.name}.{path.stem}"
        for path in sorted(Path(transformers.__file__).parent.glob("models/*/tokenization_*.py"))
        if not path.stem.endswith("_fast")  # These only repeat other classes.
        for name in re.findall(
            r"^class (\w+Tokenizer(?:Fast|Legacy)?)\(.*(?:Tokenizer|Backend)", path.read_text(), re.M
        )
    }


def sentencepiece_model():
    file, texts = io.BytesIO(), [CLEAN, " ".join(LETTERS), "".join(LETTERS)] * 5
    settings = {"vocab_size": 80, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **settings)
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return file.getvalue(), [model.id_to_piece(index) for index in range(3, len(model))]


def special_tokens_of(kind):
    defaults = (item.default for name, item in inspect.signature(kind).parameters.items() if name.endswith("_token"))
    return list(dict.fromkeys([*SPECIAL, *(text for text in defaults if isinstance(text, str) and text.strip())]))


def from_files(kind, folder):
    """One in Python, from files of the kinds that it names. Its source says how it marks the parts of a word."""
    source, (model, pieces) = inspect.getsource(inspect.getmodule(kind)), sentencepiece_model()
    names = {key: name for key, name in kind.vocab_files_names.items() if key in inspect.signature(kind).parameters}
    if any(name.endswith((".model", ".spm")) for name in names.values()) and "WordpieceTokenizer" not in source:
        tokens = pieces
    elif "bytes_to_unicode" in source:
        tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        signs = {"WordpieceTokenizer": "##{}", "@@": "{}@@", "</w>": "{}</w>"}
        forms = [form for sign, form in signs.items() if sign in source][:1]
        tokens = [*LETTERS, *(form.format(letter) for form in forms for letter in LETTERS), *"|" * (not forms)]
        tokens += [f"<|byte{byte}|>" for byte in range(256) if "<|byte" in source]
    everything = list(dict.fromkeys([*special_tokens_of(kind), *tokens]))
    if kind.__name__ == "VitsTokenizer":
        everything = ["_", " ", *LETTERS]
    for key, name in names.items():
        if name.endswith((".model", ".spm")):
            (folder / name).write_bytes(model)
        elif key == "merges_file":
            (folder / name).write_text("#version: 0.2\n" * ("add_from_file" not in source))
        elif name == "byte_maps.json":
            (folder / name).write_text(json.dumps({"decompose_map": {}, "merge_map": {}}))
        elif key == "emoji_file":
            (folder / name).write_text(json.dumps({"emoji": {}, "emoji_inv": {}}))
        elif name.endswith(".json"):
            (folder / name).write_text(json.dumps({token: index for index, token in enumerate(everything)}))
        elif "add_from_file" in source or name == "dict.txt":
            (folder / name).write_text("".join(f"{token} 1\n" for token in tokens))
        else:
            (folder / name).write_text("".join(f"{token}\n" for token in everything))
    return kind(**{key: str(folder / name) for key, name in names.items()}, **SETTINGS.get(kind.__name__, {}))


def from_vocabulary(kind):
    """One with a backend, from a vocabulary for the steps that its empty form has."""
    more = {"tags_dict": {}} if "tags_dict" in inspect.signature(kind).parameters else {}
    if "__init__" not in vars(kind) and kind.__base__ is transformers.PreTrainedTokenizerFast:
        return kind(tokenizer_object=from_vocabulary(transformers.AlbertTokenizer).backend_tokenizer, unk_token="<unk>")
    empty = kind(**more).backend_tokenizer
    model, steps = json.loads(empty.model.__getstate__()), repr(empty.pre_tokenizer)
    if isinstance(model["vocab"], list):
        own = [(piece, float(score)) for piece, score in model["vocab"]]
        letters = [(letter, -5.0) for letter in ["▁", *LETTERS] if letter not in dict(own)]
        if "<unk>" not in dict(own):
            own.append(("<unk>", 0.0))
        return kind(vocab=[*own[:4], *letters, *own[4:]], **more)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) if "ByteLevel" in steps else ["▁", *LETTERS]
    prefix, suffix = (model.get(name) or "" for name in ("continuing_subword_prefix", "end_of_word_suffix"))
    forms = [form for letter in letters for form in (letter, prefix + letter, letter + suffix)]
    tokens = dict.fromkeys([*sorted(model["vocab"], key=model["vocab"].get), *forms])
    more |= {"merges": []} if "merges" in model and "merges" in inspect.signature(kind).parameters else {}
    return kind(vocab={token: index for index, token in enumerate(tokens)}, **more)


def ids_of(tokenizer, text):
    if backend := getattr(tokenizer, "backend_tokenizer", None):  # Some classes also want boxes or a table.
        return backend.encode(text, add_special_tokens=False).ids
    return tokenizer.convert_tokens_to_ids(tokenizer.tokenize(text))


def outcome(name, module, folder):
    """ "extends", or the reason why not after "not built", "refused" or "FAILS"."""
    try:
        kind = getattr(importlib.import_module(module), name)
        has_backend = issubclass(kind, transformers.PreTrainedTokenizerFast)
        tokenizer = from_vocabulary(kind) if has_backend else from_files(kind, folder)
        tokenizer.save_pretrained(folder / "stock")
        tokenizer = kind.from_pretrained(folder / "stock")
        texts = [CLEAN, "thedog", "d o g", "MKTAY"]  # Not every vocabulary has a space, or small letters.
        old_ids = {text: ids_of(tokenizer, text) for text in texts}
    except Exception as error:
        return f"not built: {error!r:.150}"
    try:
        clean = next(text for text in texts if not audit([text], tokenizer).num_rows_with_loss)
        train = [clean, LOSSY] if "Phoneme" in name else [clean, LOSSY, LOSSY.replace(" ", "")]
        report = audit(train, tokenizer)
        try:
            extension = extend(train, tokenizer, tokens=WORD, special_tokens=MARKER)
        except VocabExtenderError as error:
            assert report.refusals.get("extend") == str(error), f"the audit does not say: {error}"
            return f"refused: {error}"
        new, text = {token.id for token in extension.new_tokens}, f"{LOSSY} {WORD} {MARKER}"
        expected = ids_of(tokenizer, text), len(tokenizer)
        tokenizer.save_pretrained(folder / "extended")
        saved = json.loads((folder / "extended/tokenizer_config.json").read_bytes())["tokenizer_class"]
        loaded = (kind if saved == kind.__name__ else getattr(transformers, saved)).from_pretrained(folder / "extended")
        assert (ids_of(loaded, text), len(loaded)) == expected, "it loads with other ids"
        assert [extension.old_ids[index] for index in ids_of(loaded, clean)] == old_ids[clean], "clean text changes"
        assert not audit(train, loaded).num_rows_with_loss, "text is still lost"
        assert loaded.unk_token_id not in ids_of(loaded, LOSSY), "text is still UNK"
        assert all(new & set(ids_of(loaded, f"a {named} a")) for named in (WORD, MARKER)), "a name is not reached"
        assert not extend(train, loaded, tokens=WORD, special_tokens=MARKER).new_tokens, "a second run adds tokens"
    except Exception as error:
        return f"FAILS: {error!r:.300}"
    return "extends"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="Run only the classes whose name matches this pattern.")
    args = parser.parse_args()
    logging.getLogger("vocab_extender").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    warnings.simplefilter("ignore")
    tally = Counter()
    for name, module in tokenizer_classes().items():
        if re.search(args.only, name):
            with tempfile.TemporaryDirectory() as folder:
                result = outcome(name, module, Path(folder))
            tally[result.partition(":")[0]] += 1
            print(f"{name}: {result}", flush=True)
    print(f"transformers {transformers.__version__}:", dict(tally))


if __name__ == "__main__":
    main()
