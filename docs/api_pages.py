"""A MkDocs hook. It replaces each line `::: name` with the signature and the docstring of that public name."""

import inspect
import re
from typing import Any

import vocab_extender


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"^::: ([\w.]+)$", lambda match: _section(match[1]), markdown, flags=re.M)


def _section(name: str) -> str:
    item: Any = vocab_extender
    for part in name.split("."):
        item = getattr(item, part)
    text = inspect.getdoc(item) or ""
    text = re.sub(r"^(Args|Attributes):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.M)
    text = re.sub(r"^>>> .*", r"```pycon\n\g<0>\n```", text, flags=re.M | re.S)
    heading = f"{'###' if '.' in name else '##'} {name}"
    if "**Args**" not in text:
        return f"{heading}\n\n{text}"
    parameters = (
        p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values() if p.name != "self"
    )
    return f"{heading}\n\n```python\n{name}{inspect.Signature(list(parameters))}\n```\n\n{text}"
