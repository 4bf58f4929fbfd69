"""Extends every model class of transformers that reads text, built tiny from its config, and checks the result.

    python benchmarks/architectures.py                       # all of them
    python benchmarks/architectures.py XLMWithLMHeadModel    # some

A class counts as built if its tiny copy runs on ids alone, saves and loads. It then grows, or is refused with nothing
changed. One that grows also goes through the command, which must lose no tensor and add none. Anything else is a fault,
and makes the exit code 1.
"""

import argparse
import contextlib
import copy
import inspect
import io
import json
import re
import string
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto

from vocab_extender import VocabExtenderError, extend, trim
from vocab_extender.cli.app import app

SIZE = 211  # A prime, so that no other size is the same by chance.
TASKS = "CAUSAL_LM MASKED_LM SEQ_TO_SEQ_CAUSAL_LM IMAGE_TEXT_TO_TEXT SEQUENCE_CLASSIFICATION TEXT_ENCODING"
MOST_PARAMETERS = 60_000_000
SMALL = {
    r"(hidden|embedding|embed|emb|word_embed_proj|projection|pooler_hidden|\w+_hidden)_(size|dim)|d_model|n_embd|d_embed"
    r"|dim|hidden_size_global|lru_width": 64,
    r".*(intermediate|ffn|ff|inner|mlp)(_size|_dim|_hidden_size|_size_mlp)?|dff": 32,
    r"(num|n)_(\w+_)?(heads?|key_value_heads)|(en|de)coder_attention_heads": 2,
    r"(num|n)_(hidden_|encoder_|decoder_|mtp_)?layers?|(en|de)coder_layers|depth": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"(q|kv|o)_lora_rank": 16,
    r"max_position_embeddings|n_positions": 256,
    r"rotary_dim": 16,
    r"head_dim": 32,
    r"num_kv_shared_layers": 0,
}
# Sizes depend on each other in many ways. Each attempt leaves some fields as they are, and widens the hidden size.
ATTEMPTS = [("^$", 1), ("head_dim", 1), ("head_dim", 4), ("layer", 1), ("hidden_size|embed|head|dim|d_model", 1)]


def make_tokenizer():
    tokens = ["<unk>", "<pad>", "<s>", *string.ascii_lowercase]
    tokens += [*(f"<{index}>" for index in range(len(tokens), SIZE - 1)), "</s>"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def shrunk(values, text, kept, widen):
    """A config's dict with small sizes. Vocabularies as large as the `text` one become `SIZE`, and named ids fit it."""
    layers = values.get("num_hidden_layers")
    result = {}
    for name, value in values.items():
        if isinstance(value, dict) and ("model_type" in value or name.endswith("config")):
            value = shrunk(value, text, kept, widen)
        elif type(value) is int and "vocab_size" in name and value > 300:
            value = SIZE if abs(value - text) <= text // 50 else 307
        elif re.search("_token_(ids?|index)$", name) and isinstance(value, int | list) and value != 2:
            value = 1 if "pad" in name else 100 + sum(name.encode()) % 100
        elif value is None and name == "image_token_index":
            value = 100
        elif value is None and re.fullmatch(r"num_experts_per_tok|n_routed_experts|n_shared_experts|num_experts", name):
            value = 2
        elif type(value) is int and not re.search(kept, name):
            sizes = (small * widen if small == 64 else small for key, small in SMALL.items() if re.fullmatch(key, name))
            value = min([value, *sizes])
        elif isinstance(value, list) and len(value) == layers:
            value = [32] * layers if name == "intermediate_size" else value
            value = value if re.search(kept, "layers") else [value[0], value[-1]]
        result[name] = value
    return result


def run(model, ids, with_labels=False):
    """The model's floating-point outputs, by name."""
    accepted, batch = inspect.signature(model.forward).parameters, torch.tensor([ids])
    inputs = {"input_ids": batch, "attention_mask": torch.ones_like(batch), "use_cache": False}
    inputs |= {"decoder_input_ids": batch} if model.config.is_encoder_decoder else {}
    inputs["qformer_input_ids"] = torch.tensor([[5, 6]])
    inputs |= {"labels": batch} if with_labels else {}
    if "pixel_values" in accepted and (hasattr(model, "text_model") or accepted["pixel_values"].default is not None):
        side = model.config.vision_config.image_size
        inputs["pixel_values"] = torch.ones(1, 3, side, side)
    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        outputs = model(**{name: value for name, value in inputs.items() if name in accepted})
    return {name: value for name, value in outputs.items() if torch.is_tensor(value) and value.is_floating_point()}


def reloaded(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder).eval()


OLD_IDS = [5, 9, 14, 7, 20, 11, 2, SIZE - 1]


def tiny(kind):
    """A small model that works before we touch it."""
    default = kind.config_class()
    text = getattr(default.get_text_config(), "vocab_size", None) or default.src_vocab_size
    for attempt in ATTEMPTS:
        try:
            values = shrunk(default.to_dict(), text, *attempt)
            values |= {"vocab_size": SIZE} if values.get("vocab_size") == text else {}
            config = kind.config_class.from_dict(values)
            if getattr(config.get_text_config(), "pad_token_id", 1) is None:
                config.get_text_config().pad_token_id = 1
            with torch.device("meta"):
                assert kind(config).num_parameters() < MOST_PARAMETERS, "too large"
            torch.manual_seed(0)
            model = kind(config).eval()
            torch.testing.assert_close(run(reloaded(model), OLD_IDS), run(model, OLD_IDS))
            return model
        except Exception:
            if attempt == ATTEMPTS[-1]:
                raise


def runs_with_labels(model):
    try:
        return "loss" in run(model, OLD_IDS, with_labels=True)
    except Exception:
        return False


def changed(model, ids, place, other):
    """The names of the outputs that depend on the id in this place."""
    was, now = run(model, ids), run(model, [*ids[:place], other, *ids[place + 1 :]])
    return {name for name in was if not torch.equal(was[name], now[name]) and was[name].numel() > 8}


def check(model):
    """Extend the model, and raise if the result is wrong. Returns the reason if it is refused."""
    tokenizer, before, labels = make_tokenizer(), run(model, OLD_IDS), runs_with_labels(model)
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    try:
        tokens = extend(["ž ñ ø å æ þ ð ß ç é è ê"], tokenizer, model).new_tokens
    except VocabExtenderError as error:
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
        assert len(tokenizer) == SIZE
        return str(error)
    for name, value in run(model, OLD_IDS).items():
        if value.shape != before[name].shape:  # Scores for each token. Some classes have normalized them.
            assert value.shape[-1] >= len(tokenizer), f"{name} lacks new tokens"
            value, before[name] = (scores[..., :SIZE].log_softmax(-1) for scores in (value, before[name]))
        else:
            assert value.shape[-1:] != (SIZE,), f"{name} lacks new tokens"
        torch.testing.assert_close(value, before[name], atol=1e-4, rtol=1e-4, msg=f"{name} changed on old ids")

    new_ids = [5, tokens[-1].id, *OLD_IDS[2:]]
    after = run(model, new_ids, labels)
    assert all(value.isfinite().all() for name, value in after.items() if before.get(name, value).isfinite().all())
    assert changed(model, new_ids, 1, tokens[0].id) >= changed(model, OLD_IDS, 1, 10), "new tokens are not told apart"
    assert changed(model, new_ids, 5, 12) >= changed(model, OLD_IDS, 5, 12), "the text after a new token is ignored"
    torch.testing.assert_close(run(reloaded(model), new_ids, labels), after, msg="it differs after loading")
    return None


def check_trim(model):
    """Trim the model and load it again, and raise if it computes anything else. Returns the reason if it is refused."""
    tokenizer, ids = make_tokenizer(), [5, 97, 14, 60, 20, 205, 2, SIZE - 1]
    before = run(model, ids)
    try:
        old_ids = trim(["a b c"], tokenizer, model, keep=["<97>", "<60>", "<205>"]).old_ids
    except VocabExtenderError as error:
        torch.testing.assert_close(run(model, ids), before, rtol=0, atol=0)
        assert len(tokenizer) == SIZE
        return f"cannot be trimmed: {error}"
    assert len(old_ids) < SIZE // 2
    for trimmed in model, reloaded(model):
        for name, value in run(trimmed, [old_ids.index(index) for index in ids]).items():
            expected = before[name]
            if value.shape != expected.shape or value.shape[-1:] == (SIZE,):  # Some classes have normalized the scores.
                value, expected = value[..., : len(old_ids)].log_softmax(-1), expected[..., old_ids].log_softmax(-1)
            torch.testing.assert_close(value, expected, atol=1e-4, rtol=1e-4, msg=f"{name} changed in a trim")
    return None


def stored(folder):
    return {key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()}


def assert_whole(before, after, size=SIZE):
    """The same tensors with the same bits, apart from the entries of ids from `size` on."""
    assert before.keys() == after.keys(), f"lost or added: {sorted(before.keys() ^ after.keys())}"
    for key, old in before.items():
        shapes = zip(old.shape, after[key].shape, strict=True)
        kept = tuple(slice(was if was == now else min(was, size)) for was, now in shapes)
        torch.testing.assert_close(after[key][kept], old[kept], rtol=0, atol=0, equal_nan=True, msg=f"{key} changed")


def relative(model):
    """Another class for this config that reads text: the base of a model with a head, or else one with a head."""
    if model.base_model is not model:
        others = [type(model.base_model)]
    else:
        tasks = (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in TASKS.split())
        others = [task[type(model.config)] for task in tasks if type(model.config) in task]
    for other in others:
        with contextlib.suppress(Exception), torch.device("meta"):
            fits = other.config_class is type(model.config) and hasattr(transformers, other.__name__)
            if other is not type(model) and fits and other(model.config).get_input_embeddings() is not None:
                return other
    return None


def check_command(model):
    """Take the model through `vocab-extender extend`, under its own class's name and under a relative's."""
    for kind in filter(None, [type(model), relative(model)]):
        with tempfile.TemporaryDirectory() as folder:
            source, words, output = (f"{folder}/{name}" for name in ("source", "tokenizer", "output"))
            model.save_pretrained(source)
            make_tokenizer().save_pretrained(words)
            config = Path(source, "config.json")
            config.write_text(json.dumps(json.loads(config.read_bytes()) | {"architectures": [kind.__name__]}))
            command = ["extend", "--token", "ž", "--model", source, "--tokenizer", words, "--output", output]
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                app(command, standalone_mode=False)
            assert_whole(stored(source), stored(output))
            loaded = type(model).from_pretrained(output).eval()  # It raises if a tensor has not grown with the config.
            before, after = run(model, OLD_IDS), run(loaded, OLD_IDS)
            same = [name for name in before if before[name].shape == after[name].shape]
            torch.testing.assert_close([after[n] for n in same], [before[n] for n in same], atol=1e-4, rtol=1e-4)
            run(loaded, [5, SIZE, *OLD_IDS[2:]])


def all_classes():
    """Those of the text tasks, and the base model of every other architecture that takes ids."""
    tasks = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS.split()]
    others = {key: name for key, name in modeling_auto.MODEL_MAPPING_NAMES.items() if not any(key in t for t in tasks)}
    values = [value for mapping in (*tasks, others) for value in mapping.values()]
    return sorted({name for value in values for name in ([value] if isinstance(value, str) else value)})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("classes", nargs="*")
    parser.add_argument("--trim", action="store_true", help="Trim each, in place of extending it.")
    options = parser.parse_args()
    names = options.classes or all_classes()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for name in names:
        model = None
        try:
            kind = getattr(transformers, name)
            if "input_ids" not in inspect.signature(kind.forward).parameters:
                continue
            model = tiny(kind)
            reason = check_trim(model) if options.trim else check(copy.deepcopy(model)) or check_command(model)
            outcome = "refused" if reason else "trimmed" if options.trim else "grown"
        except Exception as error:
            outcome, reason = "not built" if model is None else "FAULT", repr(error)[:200]
        outcomes[outcome].append(name)
        print(f"{outcome}: {name} {reason or ''}", flush=True)
    print({outcome: len(names) for outcome, names in outcomes.items()})
    raise SystemExit(bool(outcomes["FAULT"]))


if __name__ == "__main__":
    main()
