"""The names under which people keep their splits."""

import re

SPLITS = ("train", "valid", "test")

_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(text: str) -> str | None:
    """The split that a name such as `val2017` speaks of. In a path, the deepest name that speaks of just one."""
    for name in reversed(re.split(r"[/\\]", text.lower())):
        named = {_WORDS[word] for word in re.findall("[a-z]+", name) if word in _WORDS}
        if len(named) == 1:
            return named.pop()
    return None


def split_key(key: str) -> str | None:
    return _WORDS.get(key.lower())
