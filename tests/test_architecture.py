"""Architecture rules that import-linter cannot check."""

import re

from support import REPOSITORY_ROOT

PACKAGE_DIRECTORY = REPOSITORY_ROOT / "src/logitlab"
CODE_SPAN_PATTERN = re.compile("`(.+?)`")


def list_documented_modules():
    """Return the paths, relative to the package, in the module table of docs/architecture.md."""
    page = (REPOSITORY_ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    module_paths = set()
    for line in page.splitlines():
        if not line.startswith("| `"):
            continue
        # The columns are: a directory or top-level modules, their job, and the directory's modules.
        _, location_cell, _, modules_cell, *_ = line.split("|")
        locations = CODE_SPAN_PATTERN.findall(location_cell)
        module_names = CODE_SPAN_PATTERN.findall(modules_cell)
        module_paths |= {f"{locations[0]}{name}.py" for name in module_names}
        module_paths |= {location for location in locations if re.fullmatch(r"\w+\.py", location)}
    return module_paths


def test_the_runtime_has_no_absolute_import_of_logitlab():
    sources = [path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.glob("runtime/*.py")]
    assert sources
    assert not any(re.search(r"(from|import) logitlab", source) for source in sources)


def test_the_architecture_page_lists_every_module():
    paths = PACKAGE_DIRECTORY.rglob("[!_]*.py")
    module_paths = {path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in paths}
    assert list_documented_modules() == module_paths
