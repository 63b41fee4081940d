"""Parses a YAML file into mappings that remember the line of each key."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vlm.configs.reading import normal_name
from vlm.core.errors import SettingsError
from vlm.core.text import decode_text

_USUAL_CULPRITS = {
    "\t": "Indent with spaces.",
    "\xa0": "Replace the no-break spaces, which come with text copied from the web.",
    "```": "Remove the Markdown fence.",
    "：": "Use ':' in place of the full-width colon.",
}


class Section(dict[Any, Any]):
    """A YAML mapping that remembers the line of each key."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.lines: dict[Any, int] = {}

    def entries(self) -> Iterator[tuple[str, Any, str]]:
        """Yields each key in its normal spelling, its value, and the opening of a message about it."""
        for key, value in self.items():
            yield normal_name(key), value, f"{self.path}:{self.lines[key]}: "


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, path: Path, max_nesting: int) -> None:
        super().__init__(text)
        self.path, self.max_nesting, self.depth = path, max_nesting, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth > self.max_nesting:
            raise SettingsError(f"{self.path}:{self.line + 1}: nested more than {self.max_nesting} deep (max_nesting).")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_section(self, node: yaml.MappingNode) -> Section:
        seen = set()
        for key_node, _ in node.value:
            name = normal_name(key_node.value) if isinstance(key_node, yaml.ScalarNode) else id(key_node)
            if name in seen:
                raise SettingsError(f"{self.path}:{key_node.start_mark.line + 1}: '{name}' is given twice.")
            seen.add(name)
        section = Section(self.path)
        section.update(self.construct_mapping(node, deep=True))
        section.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        return section


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_section)


def read_yaml(path: Path, max_nesting: int, example: str = "model: ORG/NAME") -> Section:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SettingsError(f"{path} {error}") from None
    try:
        document = _Loader(text, path, max_nesting).get_single_data()
    except SettingsError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        nearby = "\n".join(text.splitlines()[max(0, line - 2) : line])
        hint = next((f" {advice}" for culprit, advice in _USUAL_CULPRITS.items() if culprit in nearby), "")
        raise SettingsError(f"{path}:{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(f"{path}: not valid YAML: {str(error).splitlines()[0]}.") from None
    if document is None:
        raise SettingsError(f"{path} is empty. It needs at least a line like '{example}'.")
    if not isinstance(document, Section):
        raise SettingsError(f"{path}:1: it must be made of 'key: value' lines, such as '{example}'.")
    return document
