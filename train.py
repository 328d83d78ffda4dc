"""`darktorch train`; run it with --help for the flags."""

from darktorch.cli.main import main

if __name__ == "__main__":
    main("train")
