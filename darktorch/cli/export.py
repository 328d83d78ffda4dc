from typing import Any

from darktorch.cli.hints import command_line
from darktorch.workflows.export import export


def run(given: dict[str, Any]) -> int:
    result = export(**given)
    print(f"Wrote {', '.join(map(str, result.files))}")
    if result.difference is not None:
        print(f"It was run, and differs from the model by at most {result.difference:.1e}")
        print(f"Next: {command_line('detect', '--weights', result.path, '--source', 'IMAGES')}")
    return 0
