"""tidy_units.py BUILD FOLDER: writes to FOLDER a compilation database with few, large units, and prints their names.

The libraries of the two programs share large headers, and reading those again for each was half of clang-tidy's time.
So a private name may be used only once in a program's libraries, and once in its tests.
"""

import json
import re
import shlex
import sys
from pathlib import Path

PRECOMPILED = re.compile(r"( -Xclang)? -include(-pch)?( -Xclang)? \S+cmake_pch\S+")
UNITY = "unity_0_cxx.cxx"


def unit_of(source: Path, command: str, build: Path) -> str:
    if source.name != UNITY:
        return source.stem
    target = source.parents[1].stem
    if "-fno-sanitize=all" in command:  # it runs in a guest or a VMM, apart from the rest
        return target
    return source.relative_to(build).parts[0] + "_test" * target.endswith("_test")


def main(build: Path, folder: Path) -> None:
    sources: dict[str, list[Path]] = {}
    flags: dict[str, dict[str, None]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        if source.name == UNITY or source.suffix == ".cpp":
            unit = unit_of(source, entry["command"], build)
            words = shlex.split(PRECOMPILED.sub("", entry["command"]).replace(" -isystem ", " -isystem"))
            sources.setdefault(unit, []).append(source)
            flags.setdefault(unit, {}).update((word, None) for word in words if re.match("-(D|I|isystem|std=)", word))
    sources["common"].append(Path("common/precompiled.h").resolve())

    database = []
    for unit in sorted(sources, key=lambda unit: -len(sources[unit])):
        # The path analyser follows included sources only from a file whose name has "UnifiedSource".
        file = folder / f"UnifiedSource-{unit}.cxx"
        file.write_text(
            "".join(each.read_text() if each.name == UNITY else f'#include "{each}"\n' for each in sources[unit])
        )
        database.append({"directory": str(build), "file": str(file), "arguments": ["c++", *flags[unit], str(file)]})
        print(json.dumps(str(file), ensure_ascii=False))
    (folder / "compile_commands.json").write_text(json.dumps(database))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
