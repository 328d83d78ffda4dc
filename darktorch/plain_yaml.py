"""YAML as plain data: every scalar stays the text that was typed, and remembers its line."""

from typing import Any

import yaml

from darktorch.errors import DarktorchError
from darktorch.files import MEGABYTE, PathLike, read_text

MAX_VALUES = 200_000
MAX_DEPTH = 20


class Text(str):
    """A scalar. Class names such as `no` and `1` survive because nothing is converted on loading."""

    line = 0


def read_yaml(path: PathLike, error: type[DarktorchError]) -> dict[str, Any]:
    """A YAML file's top-level mapping, made of dicts, lists and `Text` alone."""
    text = read_text(path, error, limit=MEGABYTE)
    try:
        _check_depth(text)
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        document = _Converter().convert(root, 0) if root else None
    except yaml.MarkedYAMLError as cause:
        line = cause.problem_mark.line + 1 if cause.problem_mark else 1
        raise error(f"{path}:{line}: {cause.problem}; correct the YAML") from None
    except yaml.YAMLError as cause:
        raise error(f"{path}: {str(cause).splitlines()[0]}; save it as plain UTF-8 YAML") from None
    if not isinstance(document, dict):
        raise error(f"{path}: holds no 'key: value' lines; check that it is the right file")
    return document


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _check_depth(text: str) -> None:
    """Stop at the limit while parsing: composing deeper text is slow, and then overflows the stack."""
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _refusal(f"nested more than {MAX_DEPTH} deep", event.start_mark)


class _Converter:
    """Counts values as aliases expand them, so that an alias bomb stops at the limit."""

    def __init__(self) -> None:
        self.values = 0

    def convert(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise _refusal(f"its aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels", node.start_mark)
        if "python/" in node.tag:
            raise _refusal("Python tags are never run", node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {str(self.convert(key, depth + 1)): self.convert(item, depth + 1) for key, item in node.value}
        text = Text(node.value)
        text.line = node.start_mark.line + 1
        return text
