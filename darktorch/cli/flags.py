"""Flags, generated from the settings. The libraries that do this cannot spell a bare `--resume`."""

import argparse
import dataclasses
import typing
from typing import Any, Literal

from darktorch.settings import Settings, without_none

_FIRST = ("data", "source", "weights", "cfg", "img_size", "epochs", "time", "batch_size", "output", "device")


def add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """Values stay text, for the settings to convert. Only the flags that were typed reach the result."""
    fields = sorted(dataclasses.fields(kind), key=lambda field: (*_FIRST, field.name).index(field.name))
    for field in fields:
        if field.metadata.get("hidden"):
            continue
        annotation = without_none(field.type)
        options: dict[str, Any] = {key: field.metadata[key] for key in ("nargs", "const") if key in field.metadata}
        if annotation is bool:
            options["action"] = "store_true" if field.default is False else argparse.BooleanOptionalAction
        elif typing.get_origin(annotation) is Literal:
            options["choices"] = typing.get_args(annotation)
        else:
            options["metavar"] = field.name.rpartition("_")[2].upper()
            if typing.get_origin(annotation) is tuple:
                options["nargs"] = "+"
        default = (
            f" (default: {field.default})" if field.default not in (None, (), "") and field.default is not False else ""
        )
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(
            flag,
            *field.metadata["aliases"],
            help=field.metadata["help"] + default,
            default=argparse.SUPPRESS,
            **options,
        )
