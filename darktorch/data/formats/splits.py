"""The names under which people keep their splits."""

import re

SPLITS = ("train", "valid", "test")

_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named(text: str) -> str | None:
    """The split that a key, a file name or a path below the dataset's folder speaks of, such as `val2017`."""
    return next((_WORDS[word] for word in re.findall("[a-z]+", text.lower()) if word in _WORDS), None)


def split_key(key: str) -> str | None:
    return _WORDS.get(key.lower())
