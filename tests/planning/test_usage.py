import copy
import random

import pytest
import torch
import transformers
from helpers import BERT, T5, in_examples, load
from transformers import AutoTokenizer

from vocab_extender import extend
from vocab_extender.planning.similar_characters import PROFILED

pytestmark = pytest.mark.downloads
NUMBERS, PLACES = "一二三四五十八千", "山川谷林村城京州"  # BERT knows these.


def sentences(numbers, places):
    generator = random.Random(0)
    return [f"有{generator.choice(numbers)}子，在{generator.choice(places)}中。" for _ in range(400)]


def stand_ins(data):
    tokenizer = load(BERT)
    return {t.text: "".join(tokenizer.convert_ids_to_tokens(t.pieces)) for t in extend(data, tokenizer).new_tokens}


def test_a_han_character_borrows_from_known_ones_that_are_used_like_it():
    found = stand_ins(sentences(NUMBERS + "廿", PLACES + "磡"))
    assert set(found["廿"][:8]) == set(NUMBERS) and set(found["磡"][:8]) == set(PLACES)
    assert len(set(found["廿"])) == len(found["廿"]) == 16


@pytest.mark.parametrize("form", [" ".join, lambda text: {"tokens": list(text)}])
def test_text_that_is_cut_into_words_gets_the_same_stand_ins(form):
    texts = sentences(NUMBERS + "廿", PLACES + "磡")
    assert stand_ins(list(map(form, texts))) == stand_ins(texts)


def test_rows_are_distinct_and_closer_where_the_characters_are_used_alike():
    tokenizer = load(BERT)
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=0))
    extend(sentences(NUMBERS + "廿卅", PLACES + "磡埗"), tokenizer, model)
    rows = model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(list("廿卅磡埗"))].detach()
    similarity = torch.corrcoef(rows)
    assert similarity[:2, 2:].max() + 0.2 < min(similarity[0, 1], similarity[2, 3])
    assert max(similarity[0, 1], similarity[2, 3]) < 0.8


def test_each_token_says_what_its_pieces_are_and_the_record_keeps_that(tmp_path):
    tokenizer = load(T5)
    tokens = extend(in_examples("\\{\\} ř 哋"), tokenizer, tokens="zorb").new_tokens
    bases = {token.text.lstrip("▁"): token.basis for token in tokens if token.text != "▁哋"}
    expected = {"\\{\\}": "description", "ř": "description", "哋": "usage", "zorb": "spelling"}
    assert expected.items() <= bases.items()

    late = transformers.T5EncoderModel(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, num_heads=1))
    late.shared.weight.data[len(load(T5)) :] = 0  # Spare rows with other values might have been trained.
    together = copy.deepcopy(late)
    extend(in_examples("\\{\\} ř 哋"), load(T5), together, tokens="zorb")
    tokenizer.save_pretrained(tmp_path)
    extend(["clean"], AutoTokenizer.from_pretrained(tmp_path), late)
    assert torch.equal(late.shared.weight, together.shared.weight)


def test_characters_too_rare_for_a_profile_still_get_stand_ins():
    rare = "".join(map(chr, range(0x20000, 0x20000 + PROFILED)))
    found = stand_ins([*sentences(NUMBERS + "廿", PLACES), rare])
    assert set(found["廿"][:8]) == set(NUMBERS) and len(set(found[rare[-1]])) == 16
