"""How the library speaks: through one logger, and bars that show only where that logger is heard."""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

log = logging.getLogger("darktorch")


def progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> "tqdm[Any]":
    """A bar that clears itself, and stays out of log files and of programs that did not ask for messages."""
    shown = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
    return tqdm(items, desc=description, disable=not shown, leave=False, dynamic_ncols=True, delay=0.5, **options)
