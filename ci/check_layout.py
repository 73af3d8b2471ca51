"""Fails if an #include violates the layer order in LAYERS."""

import re
import subprocess
import sys
from pathlib import Path

# A directory may include itself and the directories of earlier layers.
LAYERS = [
    {"base"},
    {"spec"},
    {"oracles"},
    {"harness"},
    {"properties"},
    {"generator"},
    {"engine"},
    {"report", "fuzz", "gtest"},
    {"cli"},
    {"python", "impl"},
    {"ci", "examples"},
]
LAYER_INDEX = {name: index for index, layer in enumerate(LAYERS) for name in layer}
# GoogleTest prints the findings of the text report.
SAME_LAYER_INCLUDES = {("gtest", "report")}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def is_include_allowed(source: Path, header: Path) -> bool:
    source_directory, header_directory = source.parts[0], header.parts[0]
    if source_directory not in LAYER_INDEX or header_directory not in LAYER_INDEX:
        return False
    if source.is_relative_to("spec/include"):
        return header.is_relative_to("spec/include")
    # A backend that shared mask or softmax code with the oracles could share their bugs.
    if source_directory == "impl" and header_directory != "impl" and "_test" not in source.stem:
        return header_directory == "base" or source == Path("impl/models/kernel.cc")
    return (
        source_directory == header_directory
        or LAYER_INDEX[header_directory] < LAYER_INDEX[source_directory]
        or (source_directory, header_directory) in SAME_LAYER_INCLUDES
    )


def find_violations(root: Path, sources: list[Path]) -> list[str]:
    violations = []
    for source in sources:
        for name in INCLUDE.findall((root / source).read_text()):
            candidates = [(root / directory / name).resolve() for directory in (source.parent, ".")]
            header = next((path for path in candidates if path.is_file()), None)
            if header and not is_include_allowed(source, header.relative_to(root.resolve())):
                violations.append(f"{source} must not include {name}; see docs/architecture.md")
    return violations


def main() -> int:
    root = Path(__file__).resolve().parents[1]
    patterns = ["*.c", "*.cc", "*.h", "*.inc", "*.cu", "*.cuh"]
    command = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *patterns]
    names = subprocess.check_output(command, cwd=root, text=True).splitlines()
    violations = find_violations(root, [Path(name) for name in names])
    for violation in violations:
        print(violation, file=sys.stderr)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
