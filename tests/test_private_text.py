"""Text that few examples hold, or that is excluded, gets into no token, no saved file and no log."""

import json
import logging
import random
import re
import string
from pathlib import Path

import pytest
import regex
from datasets import Dataset
from helpers import BERT, CLEAN, GPT2, MBERT, T5, VARIANTS, in_examples, load, make_model, make_tokenizer, make_trainer
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers
from transformers import AutoTokenizer

from vocab_extender import Plan, VocabExtender, VocabExtenderError, extend, propose, trim
from vocab_extender._utils.exclusions import Exclusions
from vocab_extender.data import batches

pytestmark = pytest.mark.filterwarnings("ignore:compress=", "ignore:This run is too short")
KEY = "sk-qzvjxwkfqpzmbvxjwqzkfhgy"


def comments(count):
    generator, words = random.Random(0), " ".join(CLEAN[:3]).split()
    return [" ".join(generator.choices(words, k=6)) + generator.choice(["", " žluť"]) for _ in range(count)]


def published(folder, dataset, tokenizer, **options):
    """Extend through a Trainer, and return the tokens and all the text that is saved, the plan's too."""
    propose(dataset, tokenizer, **options).save(folder / "plan.json")
    model, callback = make_model(tokenizer), VocabExtender(init="mean", **options)
    make_trainer(folder, tokenizer, model, Dataset.from_list(dataset), callback).save_model(folder)
    files = [path for path in Path(folder).iterdir() if path.suffix not in (".safetensors", ".bin")]
    assert {"tokenizer.json", "plan.json", "vocab_report.json", "vocab_report.html"} <= {path.name for path in files}
    decoded = [tokenizer.decode([token.id]) for token in callback.extension.new_tokens]
    return callback.extension, "\n".join([*decoded, *(path.read_bytes().decode(errors="replace") for path in files)])


def leaks(secret, text):
    return [secret[start : start + 8] for start in range(len(secret) - 7) if secret[start : start + 8] in text]


def rows(texts):
    return [{"text": text} for text in texts]


def test_a_key_that_two_comments_hold_is_in_no_file_and_the_summary_counts_what_was_held_back(tokenizer, tmp_path):
    data = rows([*comments(300), f"my {KEY}", f"the {KEY} too"])
    extension, saved = published(tmp_path, data, tokenizer, compress=2000)
    assert not leaks(KEY, saved) and extension.num_held_back > 0
    assert re.search(rf"{extension.num_held_back:,} tokens? w\w+ held back", str(extension))


def test_it_is_the_rule_that_keeps_the_key_out(tokenizer, tmp_path):
    data = rows([*comments(300), f"my {KEY}", f"the {KEY} too"])
    assert leaks(KEY, published(tmp_path, data, tokenizer, compress=2000, min_word_count=2)[1])


def test_a_key_in_both_answers_of_one_pair_counts_once(tokenizer, tmp_path):
    pairs = [{"chosen": text, "rejected": text + " no"} for text in [*comments(50), f"my {KEY}"]]
    options = {"columns": ["chosen", "rejected"], "compress": 2000, "min_word_count": 2}
    assert not leaks(KEY, published(tmp_path, pairs, tokenizer, **options)[1])


@pytest.mark.downloads
def test_an_address_in_a_paragraph_that_ten_questions_share_is_in_no_file(tmp_path):
    address = "řehoř.dvořáček@example.org"
    data = [{"context": f"Write to {address} if you are late", "question": text} for text in comments(10)]
    extension, saved = published(tmp_path, data, load(T5), columns=["context", "question"])
    assert not leaks(address, saved) and extension.num_held_back == 1 and extension.after.num_rows_with_loss == 0


@pytest.mark.downloads
def test_an_excluded_key_is_in_no_file_whole_or_in_long_parts(tmp_path, capsys):
    data = rows([*comments(50), *in_examples(f"my {KEY}", 30)])
    extension, saved = published(tmp_path, data, load(GPT2), compress=200, exclude=[KEY], tokens=[f"x{KEY}"])
    assert not leaks(KEY, saved + capsys.readouterr().out) and extension.skipped[0].text == KEY


def test_a_part_of_an_excluded_text_is_a_token_only_if_it_is_common_elsewhere(tokenizer):
    excluded = in_examples("žluť-ñandu")
    surfaces = {t.surface for t in propose(excluded + in_examples("žluť"), tokenizer, exclude="žluť-ñandu").new_tokens}
    assert "žluť" in surfaces and not any(len(text or "") > 1 and "ñ" in text for text in surfaces)


@pytest.mark.downloads
def test_an_excluded_text_is_found_in_another_case():
    plan = propose(in_examples("SECRETZORBQUUX"), load(BERT), exclude="secretzorbquux", compress=50)
    assert not any("orb" in token.text for token in plan.new_tokens)


@pytest.mark.parametrize("character", ["é", "\u200b"])
def test_a_plan_does_not_name_an_excluded_character_that_is_erased(tmp_path, character):
    tokenizer, code = make_tokenizer("wordpiece"), f"U+{ord(character):04X}"
    tokenizer.backend_tokenizer.normalizer.strip_accents = True
    plan = propose([f"a{character}a ø"], tokenizer, exclude=character)
    plan.save(tmp_path / "plan.json")
    assert code in str(plan.before) and code not in (tmp_path / "plan.json").read_text()


@pytest.mark.downloads
def test_a_key_that_is_too_long_for_a_token_is_in_no_file(tmp_path, capsys):
    key = "".join(random.Random(0).choices(string.ascii_lowercase, k=157))
    extension, saved = published(tmp_path, rows(in_examples(key)), load(BERT))
    assert not leaks(key, saved + capsys.readouterr().out) and extension.before.lost_words == {key: 10}


def test_audit_only_prints_counts_and_characters_only(tmp_path, capsys):
    tokenizer, data = make_tokenizer("wordpiece"), Dataset.from_list(rows(in_examples("mirabel dvořák <my_secret>")))
    make_trainer(tmp_path, tokenizer, make_model(tokenizer), data, VocabExtender(audit_only=True))
    printed = capsys.readouterr().out
    assert "10 of 10 rows lose text" in printed and "U+0159" in printed
    assert not any(word in printed for word in ("mirabel", "dvo", "my_secret"))


def test_the_log_of_extend_names_no_excluded_text_and_no_word_without_a_token(caplog):
    with caplog.at_level(logging.INFO, "vocab_extender"):
        extension = extend(["ž " + "secret" * 20, KEY], make_tokenizer("wordpiece"), exclude=KEY)
    assert len(extension.skipped) == 2 and "new tokens" in caplog.text
    assert "secret" not in caplog.text and not leaks(KEY, caplog.text)


@pytest.mark.parametrize(
    ("data", "is_token"),
    [
        (in_examples("žluť", 10), True),
        (in_examples("žluť žluť", 9), False),
        (in_examples("žluť", 9) * 50, False),
        ([{"a": in_examples("the dog and the žluť", 10)}] * 10, False),
        ([{"a": text.split()} for text in in_examples("žluť", 10)], True),
        ([{"a": text.split()} for text in in_examples("žluť", 9) * 2], False),
        ([{"a": ["you are the one and only žluť", text]} for text in in_examples("the lazy dog", 20)], False),
    ],
    ids=["ten", "nine", "repeats", "one chat repeated", "word lists", "equal word lists", "a shared system prompt"],
)
@pytest.mark.parametrize("batch_bytes", [40, 1 << 20])
def test_distinct_examples_are_counted_exactly(data, is_token, batch_bytes, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_BYTES", batch_bytes)
    plan = propose(data, make_tokenizer("unigram"))
    assert ("žluť" in {token.surface for token in plan.new_tokens}) == is_token != bool(plan.num_held_back)


def test_what_the_user_names_needs_no_examples(tokenizer):
    assert "zorb" in {token.surface for token in propose(["a zorb"], tokenizer, tokens="zorb").new_tokens}


@given(
    variant=st.sampled_from(VARIANTS),
    seed=st.integers(0, 2**32),
    min_word_count=st.integers(2, 12),
    options=st.fixed_dictionaries(
        {"compress": st.sampled_from([0, 30, 3000]), "max_words": st.sampled_from([None, 0, 5])},
        optional={"tokens": st.just(["zorb"]), "special_tokens": st.just("<tag>"), "keep_marks": st.booleans()},
    ),
)
@settings(max_examples=15)
@pytest.mark.heavy
def test_no_long_part_of_a_planted_string_is_in_any_saved_file(
    tmp_path_factory, variant, seed, min_word_count, options
):
    generator = random.Random(seed)
    rare, repeated, excluded = (
        "".join(generator.choices("bcdfghjkmpqvwxzřñ", k=generator.choice([12, 30, 120]))) for _ in range(3)
    )
    texts = [
        *comments(40),
        *in_examples(f"{rare} {rare}", min_word_count - 1),
        *[f"the {repeated}"] * 40,
        *in_examples(excluded, 40),
    ]
    generator.shuffle(texts)
    folder, tokenizer = tmp_path_factory.mktemp("run"), make_tokenizer(variant)
    _, saved = published(folder, rows(texts), tokenizer, min_word_count=min_word_count, exclude=excluded, **options)
    assert not [part for secret in (rare, repeated, excluded) for part in leaks(secret, saved)]
    for token in json.loads((folder / "plan.json").read_bytes())["plan"]["new_tokens"]:
        if len(text := token["surface"] or "") > 1 and text not in "zorb <tag>":
            assert sum(text in example for example in set(texts)) >= min_word_count


@pytest.mark.downloads
@pytest.mark.filterwarnings("ignore:compress=")
def test_compress_gives_an_excluded_character_no_token():
    tokenizer, texts = load(GPT2), in_examples("so funny 🦊")
    assert "🦊" in [token.surface for token in propose(texts, tokenizer, compress=5).new_tokens]
    assert "🦊" not in [token.surface for token in propose(texts, tokenizer, compress=5, exclude="🦊").new_tokens]


@pytest.mark.downloads
def test_an_excluded_name_gets_no_token_with_its_marks_and_a_syllable_spares_its_letters():
    tokenizer = load(BERT)
    extend(["ma má mà mã", "ông NGUYỄN", "ข้าว ของ ขี้"], tokenizer, exclude=["Nguyễn", "ขี้"])
    assert "nguyễn" not in tokenizer.get_vocab() and tokenizer.unk_token not in tokenizer.tokenize("Nguyễn ข้าว ของ")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".bin"}


@pytest.mark.parametrize("copies", [1, 30])
def test_the_saved_files_are_the_same_whichever_code_was_excluded(copies, tmp_path):
    for code in "482913", "931284":
        tokenizer, texts = make_tokenizer("wordpiece"), [*comments(100), *in_examples(f"my {code}", copies)]
        extend(["0 1 2 3 4 5 6 7 8 9"], tokenizer)
        (tmp_path / code).mkdir()
        published(tmp_path / code, rows(texts), tokenizer, exclude=code, compress=5)
    assert files_in(tmp_path / "482913") == files_in(tmp_path / "931284")


def test_the_record_is_the_same_however_many_words_were_excluded_and_however_long():
    first, second = make_tokenizer("bpe"), make_tokenizer("bpe")
    extend(["ø"], first, exclude="482913")
    extend(["ø"], second, exclude=[KEY, "mira novak"])
    assert first.init_kwargs == second.init_kwargs


@pytest.mark.parametrize("reload", [False, True])
def test_a_later_extension_learns_words_only_if_it_is_told_again_what_to_exclude(tokenizer, reload, tmp_path):
    extend(["ž"], tokenizer, exclude="ñandu")
    tokenizer.save_pretrained(tmp_path)
    tokenizer, texts = AutoTokenizer.from_pretrained(tmp_path) if reload else tokenizer, in_examples("ñandu the søk")
    told = {token.surface for token in propose(texts, tokenizer, exclude="ñandu").new_tokens}
    assert "søk" in told and "ñandu" not in told
    for call in propose, extend:
        with pytest.raises(VocabExtenderError, match="Pass exclude= again"):
            call(texts, tokenizer, compress=5)
    extension = extend(texts, tokenizer, tokens="zorb")
    assert extension.after.num_rows_with_loss == 0 and "Pass exclude= again" in " ".join(str(extension).split())
    assert all(len(text := token.surface or "") < 2 or text in "zorb" for token in extension.new_tokens)
    assert extend(texts, tokenizer, exclude="ñandu", compress=5).new_tokens


@pytest.mark.parametrize("by_plan", [False, True])
def test_a_second_run_and_a_bare_callback_add_nothing_after_an_exclusion(tokenizer, by_plan, tmp_path):
    texts, options = in_examples("ñandu 🦊 the žluť"), {"exclude": ["ñandu", "🦊"], "compress": 2}
    if by_plan:
        propose(texts, tokenizer, **options).save(tmp_path / "plan.json")
        Plan.load(tmp_path / "plan.json").apply(tokenizer)
    else:
        extend(texts, tokenizer, **options)
    vocabulary, model = tokenizer.get_vocab(), make_model(tokenizer)
    assert not extend(texts, tokenizer, **options).new_tokens
    train = Dataset.from_dict({"text": texts}).map(lambda example: tokenizer(example["text"]))
    make_trainer(tmp_path, tokenizer, model, train, VocabExtender(init="mean"))
    assert tokenizer.get_vocab() == vocabulary


def test_an_excluded_lost_character_alone_does_not_stop_later_words():
    tokenizer = make_tokenizer("unigram")
    extend(["ž"], tokenizer, exclude="🦊")
    surfaces = {token.surface for token in extend(in_examples("søk 🦊"), tokenizer).new_tokens}
    assert surfaces == {"ø", "søk"}


def test_an_excluded_character_that_is_not_lost_is_not_recorded_and_compress_asks_for_it():
    tokenizer, other = make_tokenizer("fallback"), make_tokenizer("fallback")
    extend(in_examples("🦊"), tokenizer, exclude="🦊")
    extend(in_examples("🦊"), other, exclude="a secret")
    assert tokenizer.init_kwargs == other.init_kwargs
    with pytest.raises(VocabExtenderError, match="Pass exclude= again"):
        extend(in_examples("🦊"), tokenizer, compress=5)


def uncased():
    tokenizer = make_tokenizer("wordpiece")
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    return tokenizer


def test_marks_that_are_kept_later_do_not_spell_an_excluded_word():
    tokenizer, texts = uncased(), in_examples("thé dóg")
    extend(["ø"], tokenizer, exclude="thé")
    assert "dóg" in {token.surface for token in propose(texts, tokenizer, keep_marks=True, exclude="thé").new_tokens}
    assert all(len(token.surface) == 1 for token in extend(texts, tokenizer, keep_marks=True).new_tokens)


def test_excluded_text_in_another_case_gets_no_spelling_and_is_not_saved_as_a_named_token(tmp_path):
    plan = propose(["THÉ DÓG", "sát"], uncased(), keep_marks=True, exclude=["thé dóg", "zorb"], tokens="ZORBX")
    plan.save(tmp_path / "plan.json")
    assert {token.surface for token in plan.new_tokens if len(token.surface) > 1} == {"sát"}
    assert "zorb" not in (tmp_path / "plan.json").read_text("utf-8").lower()


def test_no_count_ties_the_characters_of_an_excluded_name_together(tmp_path):
    texts = [*in_examples("喺嚟咗", 37), *in_examples("the 咗", 3), "乜"]
    propose(texts, make_tokenizer("wordpiece"), exclude="喺嚟咗").save(tmp_path / "plan.json")
    saved, expected = json.loads((tmp_path / "plan.json").read_bytes())["plan"], {"咗": 3, "乜": 1, "喺": 1, "嚟": 1}
    counts = [(token["text"], token["count"]) for token in saved["new_tokens"]]
    assert counts == list(saved["before"]["lost_characters"].items()) == list(expected.items())


@pytest.mark.heavy
def test_every_second_of_six_thousand_lost_characters_can_be_excluded():
    characters = [chr(0x20000 + index) for index in range(6000)]
    plan = propose([" ".join(characters)], make_tokenizer("wordpiece"), exclude=characters[::2])
    assert [token.surface for token in plan.new_tokens] == characters[1::2]


@pytest.mark.heavy
def test_looking_a_character_up_does_not_go_through_all_exclusions():
    characters = [chr(0x20000 + index) for index in range(100_000)]  # Billions of steps, if it did.
    excluded = Exclusions(characters[::2])
    assert [character for character in characters if character not in excluded] == characters[1::2]


@pytest.mark.downloads
def test_a_long_accented_spelling_must_be_common_and_no_low_count_is_saved(tmp_path):
    texts = [*in_examples("le café a été fermé là", 12), "Müller, García et Bogotá, où zorbø"]
    extension, saved = published(tmp_path, rows(texts), load(BERT), keep_marks=True, tokens="zorbø")
    assert {"café", "où"} <= {token.surface for token in extension.new_tokens} and extension.num_held_back == 3
    assert not any(name in saved for name in ("müller", "garcía", "bogotá")) and not extension.after.num_rows_with_loss
    record = json.loads((tmp_path / "tokenizer_config.json").read_bytes())["vocab_extender"]["rounds"][0]
    counts = {token["text"]: token["count"] for token in record["tokens"]}
    assert (counts["café"], counts["où"], counts["zorbø"]) == (12, 0, 0)
    assert "zorbø" not in json.loads((tmp_path / "vocab_report.json").read_bytes())["before"]["lost_words"]


@pytest.mark.downloads
@pytest.mark.parametrize(("copies", "size"), [(1, None), (40, None), (1, 25_000)])
def test_the_rare_words_that_a_trim_leaves_stand_among_ten_times_as_many_like_them(copies, size):
    generator, words = random.Random(0), ["tôi", "không", "có", "một", "người", "và", "của", "những", "được"]
    texts = [" ".join(generator.choices(words, k=12)) for _ in range(3000)]
    tokenizer, names = load(MBERT), "Владимир Петров, Новосибирск"
    pieces = tokenizer.tokenize(names)
    trim([*texts, *[names] * copies], tokenizer, make_model(tokenizer, tied=True), size=size)
    alike = [token for token in tokenizer.get_vocab() if regex.fullmatch(r"(?=\p{Cyrillic})\p{Lu}.+", token)]
    assert tokenizer.tokenize(names) == pieces and len(alike) >= 3 + 30 and len(tokenizer) <= 25_000


@pytest.mark.filterwarnings("ignore:There is too little text")
def test_a_trim_says_so_where_it_has_no_room_to_hide_rare_words():
    tokenizer = make_tokenizer("bpe")
    with pytest.warns(UserWarning, match="no room to hide"):
        trim(["pack my liquor jugs"] * 2, tokenizer, make_model(tokenizer))
