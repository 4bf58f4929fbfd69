"""The ways to load a folder other than `AutoTokenizer`. Each gives a runtime, or says why it was not tried."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from .._utils.compat import state_of
from ..tokenizer.components import from_json
from ..tokenizer.saved_files import SENTENCEPIECE_FILES
from ..tokenizer.view import TokenizerView
from . import llama_cpp
from .comparing import Ids, Runtime, ids_of
from .folder import Folder, reading, reason_of, settings_in

PLAIN = ["the cat sat on the mat and the dog sat on the log"]
TIKTOKEN_LINE = re.compile(rb"[\w+/]+=* \d+\r?\n")


class NotRun(NamedTuple):
    name: str
    reason: str
    is_fault: bool = False


def runtimes_of(folder: Folder) -> Iterator[Runtime | NotRun]:
    path, view = folder.path, folder.view
    if type(view.wrapper) is transformers.PreTrainedTokenizerFast:
        yield from _own_class(folder)
    if (path / "tokenizer.json").is_file():
        with reading(path / "tokenizer.json"):
            backend = Tokenizer.from_file(str(path / "tokenizer.json"))
        yield Runtime("tokenizers on tokenizer.json", partial(_encode, backend), vocab=backend.get_vocab())
    if not view.is_mirror:  # A class in Python reads these files itself, each in its own way.
        if (path / "vocab.txt").is_file():
            yield _word_list(folder)
        if (path / "vocab.json").is_file() and (path / "merges.txt").is_file():
            yield _merges(folder)
        yield from (_sentencepiece(folder, path / name) for name in SENTENCEPIECE_FILES if (path / name).is_file())
    for file in sorted(path.glob("*.gguf")):
        runtime = llama_cpp.llama_cpp(file, view)
        yield runtime if llama_cpp.is_installed() else NotRun(runtime.name, f"{llama_cpp.PROGRAM} is not on the path.")


def _own_class(folder: Folder) -> Iterator[Runtime | NotRun]:
    """The class that people name for this type of model, where the folder itself names the generic one."""
    if (kind := folder.config.get("model_type", "")) not in transformers.CONFIG_MAPPING:
        yield NotRun("The model's own class", "No config.json names a type of model that transformers knows.")
        return
    found: Any = transformers.TOKENIZER_MAPPING.get(transformers.CONFIG_MAPPING[kind], None)
    own = (found[1] or found[0]) if isinstance(found, tuple) else found  # transformers 4 has a slow and a fast one.
    if own in (None, transformers.PreTrainedTokenizerFast):
        return
    try:
        view = TokenizerView(own.from_pretrained(folder.view.wrapper.name_or_path, trust_remote_code=False))
        fits = ids_of(view, PLAIN) == ids_of(folder.view, PLAIN)
    except Exception as error:  # A class can fail in any way on a vocabulary that it does not expect.
        yield NotRun(own.__name__, f"It refuses the folder with an error, so it gives no wrong ids: {reason_of(error)}")
        return
    if fits:
        # A class adds those of its usual special tokens that the folder lacks, which is no fault of the folder's.
        extra = {token for token in view.added_ids if folder.view.backend.token_to_id(token) is None}
        vocab = {token: index for token, index in view.backend.get_vocab().items() if token not in extra}
        yield Runtime(own.__name__, partial(ids_of, view), vocab=vocab)
    else:  # Many models share an architecture and not its tokenizer, as Llama 3 does with Llama 2.
        yield NotRun(own.__name__, "It is for another kind of tokenizer, and misreads even plain words. Do not use it.")


def _word_list(folder: Folder) -> Runtime | NotRun:
    name, model = "vocab.txt and the flags", folder.view.backend.model
    if not isinstance(model, models.WordPiece):
        return NotRun(name, "The tokenizer is not WordPiece, so the file is another's. Delete it.", is_fault=True)
    with reading(path := folder.path / "vocab.txt"), path.open(encoding="utf-8") as lines:
        vocab = {line.rstrip("\n"): index for index, line in enumerate(lines)}
    flags = settings_in(folder.path, "tokenizer_config.json")
    backend = Tokenizer(models.WordPiece(vocab, unk_token=model.unk_token))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=bool(flags.get("do_lower_case", True)),
        strip_accents=flags.get("strip_accents"),
        handle_chinese_chars=bool(flags.get("tokenize_chinese_chars", True)),
    )
    if model.unk_token not in vocab:
        return NotRun(name, f"The file lacks {model.unk_token}. Save it again, or delete it.", is_fault=True)
    return _with_added(folder, Runtime(name, partial(_encode, backend), "vocab.txt", vocab))


def _merges(folder: Folder) -> Runtime | NotRun:
    name, view = "vocab.json with merges.txt", folder.view
    if not isinstance(view.backend.model, models.BPE):
        return NotRun(name, "The tokenizer is not BPE, so the files are another's. Delete them.", is_fault=True)
    vocab, spec = settings_in(folder.path, "vocab.json"), json.loads(state_of(view.backend.model))
    kept = "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "fuse_unk", "byte_fallback", "ignore_merges"
    with reading(folder.path / "merges.txt"):
        _, merges = models.BPE.read_file(str(folder.path / "vocab.json"), str(folder.path / "merges.txt"))
    try:
        backend = Tokenizer(models.BPE(vocab, merges, **{key: spec[key] for key in kept if spec.get(key)}))
    except Exception as error:  # `tokenizers` raises a bare Exception.
        return NotRun(name, f"They are not of one tokenizer: {reason_of(error)}. Save or delete both.", is_fault=True)
    # The files do not say how text is cut. Their reader cuts it as the model's family does, before any extension.
    for part in "normalizer", "pre_tokenizer":
        old = next((entry.pipeline[part] for entry in view.rounds if part in entry.pipeline), None)
        setattr(backend, part, from_json(part, old) if old else getattr(view, part))
    return _with_added(folder, Runtime(name, partial(_encode, backend), name.replace("with", "and"), vocab))


def _sentencepiece(folder: Folder, path: Path) -> Runtime | NotRun:
    name, view, content = f"SentencePiece on {path.name}", folder.view, path.read_bytes()
    if TIKTOKEN_LINE.match(content):
        return NotRun(name, "The file is tiktoken's.")
    if find_spec("sentencepiece") is None:
        return NotRun(name, "It is not installed. Install it with: pip install sentencepiece")
    from sentencepiece import SentencePieceProcessor

    with reading(path):
        model = SentencePieceProcessor(model_file=str(path))
    places = {
        model.id_to_piece(index): index
        for index in range(len(model))
        if not (model.is_control(index) or model.is_unknown(index) or model.is_unused(index))
    }
    # XLM-R's ids are one higher than the file's, but all by the same.
    ours = view.backend.get_vocab()
    shift = next((ours[piece] - place for piece, place in places.items() if piece in ours), 0)
    unk = model.unk_id() if view.wrapper.unk_token_id is None else view.wrapper.unk_token_id

    def encode(texts: Sequence[str]) -> list[Ids]:
        return [[unk if model.is_unknown(i) else i + shift for i in ids] for ids in model.encode(list(texts))]

    vocab = {piece: place + shift for piece, place in places.items()}
    return _with_added(folder, Runtime(name, encode, path.name, vocab))


def _with_added(folder: Folder, runtime: Runtime) -> Runtime:
    """Whoever reads the older files takes added tokens from the lists beside them, and puts in special ones by id."""
    view, listed = folder.view, settings_in(folder.path, "tokenizer_config.json").get("added_tokens_decoder", {})
    vocab = dict(runtime.vocab or {})
    added = {t.content: vocab.get(t.content, view.added_ids[t.content]) for t in view.added if t.special}
    added |= settings_in(folder.path, "added_tokens.json") | {t["content"]: int(index) for index, t in listed.items()}

    def encode(texts: Sequence[str]) -> list[Ids]:
        return [[added[text]] if text in added else ids for text, ids in zip(texts, runtime.encode(texts), strict=True)]

    return Runtime(runtime.name, encode, runtime.file, vocab | added, added)


def _encode(backend: Tokenizer, texts: Sequence[str]) -> list[Ids]:
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE) and backend.model.dropout:
        backend.model.dropout = None
    return [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]
