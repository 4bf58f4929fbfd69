"""PEFT's own loader gives an adapter's logits, or an error."""

import pytest
import torch
import transformers
from helpers import LOSSY, make_tokenizer
from peft import AutoPeftModelForSeq2SeqLM, LoraConfig, PeftModel, get_peft_model

from vocab_extender import extend
from vocab_extender.cli.export import export_merged


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "spare"), [("Flan-T5", 0), ("Flan-T5", 2), ("Flan-T5", 28), ("T5", 0), ("mT5", 0)])
def test_a_head_of_its_own_is_not_lost_in_silence(name, spare, tmp_path):
    tokenizer = make_tokenizer("bpe")
    kind = transformers.MT5ForConditionalGeneration if name == "mT5" else transformers.T5ForConditionalGeneration
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1}
    torch.manual_seed(0)
    base = kind(kind.config_class(vocab_size=len(tokenizer) + spare, tie_word_embeddings=name == "T5", **sizes))
    if name != "T5":
        base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
    base.save_pretrained(tmp_path / "base")
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q"])
    model = get_peft_model(kind.from_pretrained(tmp_path / "base"), config)
    extend(LOSSY, tokenizer, model)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += torch.randn_like(parameter) / 10
    for part in model, tokenizer:
        part.save_pretrained(folder := tmp_path / "adapter")
    ids = tokenizer(LOSSY[0], return_tensors="pt").input_ids

    def logits(model):
        return model.eval()(input_ids=ids, labels=ids).logits

    extend(None, tokenizer, base := kind.from_pretrained(tmp_path / "base"), init="mean")
    ours = PeftModel.from_pretrained(base, folder)
    export_merged(folder, tmp_path / "merged", None, None, None, False)
    torch.testing.assert_close([logits(ours), logits(kind.from_pretrained(tmp_path / "merged"))], [logits(model)] * 2)
    assert torch.equal(*(each.generate(input_ids=ids, max_new_tokens=3) for each in (ours, model)))
    try:
        loaded = AutoPeftModelForSeq2SeqLM.from_pretrained(folder)
    except (ValueError, ImportError) as error:
        assert name != "T5" and spare < 28, "The stock resize does no harm here."
        assert "see HOW_TO_LOAD" in str(error) and (folder / "HOW_TO_LOAD.md").exists()
    else:
        torch.testing.assert_close(logits(loaded), logits(model))
