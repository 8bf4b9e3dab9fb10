"""Find the Python code that comes with a model. Nothing here runs it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from probestack.errors import ModelError
from probestack.models.configuration import read_json

_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(.*)", re.MULTILINE)


class UntrustedCodeError(ModelError):
    """A model needs its own code, and the caller has not allowed that."""

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(
            f"The model {name} needs its own Python code; read that code, and allow it with "
            "--trust-remote-code (in Python or an experiment file, trust_remote_code)."
        )


@dataclass(frozen=True)
class OwnCode:
    """The classes that a model's settings take from its own code."""

    config: dict[str, Any]
    tokenizer: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, only_tokenizer: bool = False) -> Self:
        config = {} if only_tokenizer else read_json(folder / "config.json")
        return cls(config, read_json(folder / "tokenizer_config.json"))

    @property
    def references(self) -> list[str]:
        """The classes, each as `module.Class`, or as `repository--module.Class`."""
        return sorted(
            {*_texts(self.config.get("auto_map")), *_texts(self.tokenizer.get("auto_map"))}
        )

    @property
    def is_needed(self) -> bool:
        """Whether transformers lacks one of the classes. It has since adopted many such models."""
        import transformers

        known = {name.lower() for name in dir(transformers)}
        declared = {
            *_texts(self.config.get("architectures")),
            *_texts(self.tokenizer.get("tokenizer_class")),
        }
        own = {reference.rpartition(".")[2] for reference in self.references}
        is_new_type = self.config.get("model_type") not in transformers.CONFIG_MAPPING
        return ("auto_map" in self.config and is_new_type) or any(
            name.lower().removesuffix("fast") not in known for name in declared & own
        )

    def require_beside_the_model(self, name: str) -> None:
        """Refuse code from another repository, which could change while the model does not."""
        for reference in (each for each in self.references if "--" in each):
            repository = reference.partition("--")[0]
            raise ModelError(
                f"The model {name} takes its code from {repository}, whose revision it does not "
                f"pin; copy that code into a folder with the model, and remove '{repository}--' "
                "from auto_map."
            )

    def files(self, folder: Path) -> list[Path]:
        """Return the folder's modules that hold the classes, or that such a module imports.

        Other Python files, such as a training script, are no part of the model. A vocabulary that
        only such code reads is.
        """
        present = {path.stem: path for path in folder.glob("*.py")}
        wanted = {reference.rpartition(".")[0] for reference in self.references} & present.keys()
        found = set[str]()
        while wanted:
            found.add(module := wanted.pop())
            imports = _RELATIVE_IMPORT.findall(present[module].read_text(errors="replace"))
            wanted |= set(re.findall(r"\w+", " ".join(imports))) & present.keys() - found
        return sorted([*(present[module] for module in found), *folder.glob("*.tiktoken")])


def _texts(value: object) -> list[str]:
    """Return the texts in a JSON value. A tokenizer's classes come as a list that may hold null."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []
