"""Optional packages, which load where they are used."""

import importlib
from typing import Any

from darktorch.errors import SettingsError


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        raise SettingsError(
            f"this needs the '{extra}' extra ({cause}); in the checkout, run: pip install '.[{extra}]'"
        ) from None
