"""A source's config files, with only the changed fields changed.

`save_pretrained` would write them with this transformers release's field names, which an older one silently misreads.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Settings = dict[str, Any]


def patched(saved: Settings, before: Settings, after: Settings, aliases: Mapping[str, str]) -> Settings:
    """`saved` with what changed from `before` to `after`. It may spell a field by one of its `aliases`."""
    result = {name: value for name, value in saved.items() if name in after or name not in before}
    for name, value in after.items():
        if (old := before.get(name)) == value or name.startswith("_"):
            continue
        if isinstance(old, dict) and isinstance(value, dict) and "model_type" in value:
            # Older files keep the text model's fields at the top, in place of its own config or beside it.
            flat = {key: new for key, new in value.items() if key in saved and saved[key] == old.get(key) != new}
            result |= flat
            if isinstance(saved.get(name), dict):
                result[name] = patched(saved[name], old, value, {})
            elif not flat:
                result[name] = value
        else:
            spellings = [alias for alias, field in aliases.items() if field == name and alias in saved]
            result |= dict.fromkeys([name, *spellings], value)
    return result


def for_transformers_4(saved: Settings) -> Settings:
    """A source that transformers 5 saved has `rope_parameters`, and 4 would take default values in their place."""
    result = {
        name: for_transformers_4(value) if isinstance(value, dict) and "model_type" in value else value
        for name, value in saved.items()
    }
    rope = dict(saved.get("rope_parameters") or {})
    if "rope_theta" not in rope:
        return result
    old = {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope not in ({}, {"rope_type": "default"}):
        old["rope_scaling"] = rope
    return old | result


def write_settings(settings: Settings, path: Path) -> None:
    path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
