"""Copies cfg/ and data/ into the wheel, so that the repository keeps one copy of each file."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SHIPPED = {"cfg": ("*.cfg", "*.yaml"), "data": ("*.names", "*.yaml")}


class BuildWithShippedFiles(build_py):
    def run(self) -> None:
        super().run()
        for folder, patterns in SHIPPED.items():
            target = Path(self.build_lib, "darktorch", "shipped", folder)
            target.mkdir(parents=True, exist_ok=True)
            for pattern in patterns:
                for file in Path(folder).glob(pattern):
                    shutil.copy(file, target)


setup(cmdclass={"build_py": BuildWithShippedFiles})
