"""Whisper reads every id after its special tokens as a timestamp. So new tokens are inserted before those."""

from dataclasses import replace

from .._utils.messages import message
from ..errors import VocabExtenderError
from ..options import descriptions_in
from ..tokenizer.record import moved_token, shifted_ids
from ..tokenizer.view import TokenizerView
from ..tokenizer.whisper import END, LANGUAGE, START, TRANSLATE, listed_languages
from .plan import PlanData

IDS_MOVE = "Whisper's special tokens move up to make room, so labels that were tokenized earlier must be made again."


def before_special_tokens(plan: PlanData, view: TokenizerView) -> PlanData:
    """The plan with text tokens after the old ones, and languages among the old languages."""
    ids, listed = view.added_ids, listed_languages()
    special = {token.text for token in plan.edit.added if token.special}
    codes = {token.text: found[1] for token in plan.new_tokens if (found := LANGUAGE.fullmatch(token.text))}
    for text, code in codes.items():
        if code in listed and text not in special:
            problem = "{text} is a language of Whisper's. Name it in special_tokens=."
            raise VocabExtenderError(message(problem, text=text))
    codes = {text: code for text, code in codes.items() if text in special}

    def place(text: str) -> tuple[int, bool]:
        """The old id that the token goes before. transformers counts on the place of a language that it lists."""
        if text not in codes:
            return ids[END], False
        if codes[text] in listed:
            return min(ids[START] + 1 + listed.index(codes[text]), ids[TRANSLATE]), False
        return ids[TRANSLATE], True

    in_order = sorted((token.text for token in plan.new_tokens), key=place)
    new_ids = {text: place(text)[0] + number for number, text in enumerate(in_order)}
    shifted, languages = shifted_ids(view.size, new_ids.values()), tuple(range(ids[START] + 1, ids[TRANSLATE]))
    tokens, descriptions = [], descriptions_in(plan.options)
    for token in plan.new_tokens:
        if token.text in codes and not descriptions[token.text]:
            token = replace(token, pieces=languages, basis="meaning")  # Its letters say nothing of how it sounds.
        tokens.append(moved_token(token, new_ids[token.text], shifted))
    edit = replace(plan.edit, inserted_ids=tuple(token.id for token in tokens))
    decisions = [*plan.decisions, IDS_MOVE]
    if codes:
        decisions.append(f"These are now languages, which Whisper can detect: {' '.join(codes)}")
    return replace(plan, new_tokens=tuple(tokens), edit=edit, decisions=tuple(decisions))
