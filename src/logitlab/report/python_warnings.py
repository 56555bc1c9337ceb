"""Emit `TrainingWarning`s for callers of the Python API, who see no terminal output."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from logitlab.analysis.findings import Finding
from logitlab.data.column_summary import REASON_CONSTANT, REASON_EMPTY
from logitlab.data.table import Table
from logitlab.errors import TrainingWarning, format_list

# Dropping an empty or constant column loses no information. None means that it was not dropped.
_SILENT_EXCLUSION_REASONS = (None, REASON_EMPTY, REASON_CONSTANT)
_PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)


def emit_training_warnings(findings: Sequence[Finding], table: Table) -> None:
    """Warn of each finding that is a failure, and of columns that were dropped automatically."""
    messages = [str(finding) for finding in findings if finding.is_failure]
    dropped_columns = [
        f"{name} ({column.exclusion_reason})"
        for name, column in table.input_columns.items()
        if column.exclusion_reason not in _SILENT_EXCLUSION_REASONS
        and not column.is_excluded_by_user
    ]
    if dropped_columns:
        messages.append(
            f"Dropped columns: {format_list(dropped_columns)}. Name a column in dataset.keep to "
            "use it, or in dataset.drop to drop it without this warning."
        )
    for message in messages:
        warnings.warn(message, TrainingWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
