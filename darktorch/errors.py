"""The errors that a user's input can cause. Each message names the place, the cause and the fix."""

import difflib
from collections.abc import Iterable


class DarktorchError(Exception):
    """A mistake in the user's files or settings, as opposed to a bug in darktorch."""


class ModelError(DarktorchError):
    """A cfg or model YAML that cannot be built, or an input that does not suit the model."""


class WeightsError(DarktorchError):
    """A weights file that is missing, damaged or made for another model."""


class DatasetError(DarktorchError):
    """A dataset that cannot be used as it is."""


class MediaError(DarktorchError):
    """An image or video that cannot be read or written."""


class SettingsError(DarktorchError):
    """A flag or keyword with a value that cannot be honoured."""


class TrainingError(DarktorchError):
    """A run that cannot go on."""


def nearest_spelling(word: str, known: Iterable[str]) -> str | None:
    by_lowercase = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word[:80].lower(), by_lowercase, n=1, cutoff=0.7)
    return by_lowercase[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its nearest spelling, or else the choices."""
    choices = sorted(known)
    match = nearest_spelling(word, choices)
    return f"did you mean '{match}'?" if match else f"the choices are {', '.join(choices)}"
