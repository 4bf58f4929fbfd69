"""The folder of a sentence-transformers model: where its transformers model is, and the modules around that."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ..errors import VocabExtenderError
from .models import MODEL_COMPANIONS, ST_CONFIG, copy_missing, folder_of

ROUTER_CONFIG = "router_config.json"
TRANSFORMERS = "Transformer", "MLMTransformer"
ROUTERS = "Router", "Asym"
WITHOUT_IDS = "", "Pooling", "Normalize", "Dense", "Dropout", "LayerNorm", "WeightedLayerPooling"
"""If there are no others, their files are copied, and sentence-transformers need not be installed."""
MODEL_CLASSES = "SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder"


@dataclass(frozen=True)
class Module:
    """`place` leads to it from the loaded model: an index, and then a route and an index for each `Router`."""

    path: Path
    kind: str
    place: tuple[int | str, ...]


class ModuleFiles:
    """`name` may also be a plain model, which has no modules."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.modules: list[Module] = []
        self.settings: dict[str, Any] = {}
        try:
            self.folder = folder_of(name, ["modules.json", ST_CONFIG])
        except Exception:  # Loading the model says why.
            return
        try:
            self.settings = dict(self._read(ST_CONFIG) or {})
            for index, module in enumerate(self._read("modules.json") or ()):
                self._add(Path(module["path"]), module.get("type", ""), (index,))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise VocabExtenderError(
                f"Cannot read the modules and prompts of {name} ({error!r}). Mend or remove its modules.json, "
                f"{ROUTER_CONFIG} or {ST_CONFIG}."
            ) from error
        if len({module.path for module in self.modules if module.kind in TRANSFORMERS}) > 1:
            raise VocabExtenderError(f"{name} holds several transformers models. Name the subfolder of one of them.")

    def _read(self, path: str | Path) -> Any:
        return json.loads((self.folder / path).read_bytes()) if (self.folder / path).is_file() else None

    def _add(self, path: Path, reference: str, place: tuple[int | str, ...]) -> None:
        if path.is_absolute() or ".." in path.parts:  # It is no part of this folder.
            return
        kind = reference.rpartition(".")[2]
        if place == (0,) and not path.parts and kind not in ROUTERS:  # Whatever its class, it holds the model.
            kind = TRANSFORMERS[0]
        self.modules.append(Module(path, kind, place))
        if kind not in ROUTERS:
            return
        router = self._read(path / ROUTER_CONFIG) or self._read(path / "config.json")
        for route, names in router["structure"].items():
            for index, name in enumerate(names):
                self._add(path / name, router["types"][name], (*place, route, index))

    @property
    def inner(self) -> Path:
        """The subfolder of the transformers model and its tokenizer."""
        return next((module.path for module in self.modules if module.kind in TRANSFORMERS), Path())

    def source(self) -> str:
        """The name that transformers loads them by."""
        return str(folder_of(self.name, [f"{self.inner}/*"]) / self.inner) if self.inner.parts else self.name

    def prompts(self) -> list[str]:
        """What the model puts before a text. PyLate has its markers under other names."""
        markers = (self.settings.get(name) for name in ("query_prefix", "document_prefix"))
        return [*dict(self.settings.get("prompts") or {}).values(), *filter(None, markers)]

    def skipped_words(self) -> list[str]:
        """PyLate's skip list, whose words must stay tokens."""
        return list(self.settings.get("skiplist_words") or ())

    def around(self, model: Any) -> Any:
        """The whole model with `model` inside it, or `model` itself if no other module can hold an id."""
        others = sorted({module.kind for module in self.modules} - {*TRANSFORMERS, *WITHOUT_IDS})
        if not others:
            return model
        try:
            import sentence_transformers

            kind = self.settings.get("model_type")
            model_class = getattr(sentence_transformers, kind if kind in MODEL_CLASSES else "SentenceTransformer")
            whole = model_class(self.name, device="cpu")
            holder = _loaded_module(whole, next(module for module in self.modules if module.kind in TRANSFORMERS))
        except Exception as error:  # The Hub, the file system and each module have errors of their own.
            raise VocabExtenderError(
                f"{self.name} has modules that may hold ids ({', '.join(others)}), and they could not be loaded "
                f"({error!r}). Install sentence-transformers, or load the model in Python and change it there."
            ) from error
        for name, child in list(holder.named_children()):
            if isinstance(child, transformers.PreTrainedModel):
                setattr(holder, name, model.base_model if type(child) is type(model.base_model) else model)
        return whole.to(model.device)

    def save(self, whole: Any, folder: Path) -> None:
        """Write the modules that may have changed, and copy the others."""
        for module in self.modules:
            target = folder / module.path
            if module.kind in ROUTERS:
                configs = [(module.path / name).as_posix() for name in (ROUTER_CONFIG, "config.json")]
                copy_missing(self.name, configs, folder)
            elif module.path in (self.inner, Path()):
                continue
            elif module.kind in WITHOUT_IDS:
                copy_missing(self.name, [f"{module.path.as_posix()}/*"], folder)
            else:
                target.mkdir(parents=True, exist_ok=True)
                _loaded_module(whole, module).save(str(target))
        if self.inner.parts:
            copy_missing(self.name, MODEL_COMPANIONS, folder)


def _loaded_module(whole: Any, module: Module) -> Any:
    for step in module.place:
        whole = whole.sub_modules[step] if isinstance(step, str) else whole[step]
    return whole
