"""Check that a model reproduces the probabilities of its fit after it is saved and loaded."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from logitlab.data.table import Table
from logitlab.design.design import Design
from logitlab.errors import ServiceError
from logitlab.runtime.grids import Grid
from logitlab.runtime.kinds import DATE
from logitlab.runtime.model import Model, compute_log_probabilities
from logitlab.runtime.serialization import MODEL_FILE, load_model, save_model

MAX_SAMPLE_ROW_COUNT = 500  # evenly spaced training rows that are checked
# A log probability may be off by ROUNDING_TOLERANCE times the estimated rounding error of the
# design, plus RELATIVE_TOLERANCE times (1 + its magnitude).
ROUNDING_TOLERANCE = 64
RELATIVE_TOLERANCE = 1e-5
# Multiplies a grid's largest node value: a row's position on an axis is stored with the node
# index, and so has the coarser precision of that larger number.
GRID_ROUNDING_FACTOR = 4


def verify_saved_model(
    model: Model,
    table: Table,
    training_indices: np.ndarray,
    design: Design,
    coefficients: np.ndarray,
    grids: Sequence[Grid],
) -> None:
    """Raise ServiceError unless `model`, saved and loaded, gives the log probabilities of the fit.

    The two computations are independent: the loaded model parses the raw values of `table`, and
    the fit multiplies `design` by `coefficients`.

    Args:
        training_indices: The training rows in `table`, in the row order of `design`.
        coefficients: The fitted coefficients, with shape `(output_count, term_count)`.
        grids: The fitted grids.
    """
    sample_indices = _sample_design_rows(table, training_indices, design)
    raw_rows = table.raw_frame.iloc[training_indices[sample_indices]]
    term_logits = design.select_rows(sample_indices).matvec(coefficients, slice(None))
    logits = term_logits + design.compute_grid_logits(grids, sample_indices)
    expected = compute_log_probabilities(logits.astype(float), model.link)
    with tempfile.TemporaryDirectory() as temp_directory:
        model_path = Path(temp_directory, MODEL_FILE)
        save_model(model, model_path)
        actual = load_model(model_path).predict_log_probabilities(raw_rows, {})

    rounding_error = _estimate_rounding_error(design, coefficients, grids, sample_indices)
    tolerance = ROUNDING_TOLERANCE * rounding_error + RELATIVE_TOLERANCE * (1 + np.abs(expected))
    errors = np.abs(actual - expected)
    is_row_close = (errors <= tolerance).all(axis=0)
    if not is_row_close.all():
        raise ServiceError(
            f"The saved model does not give the probabilities of its fit (data row "
            f"{raw_rows.index[~is_row_close][0]}; log probabilities differ by up to "
            f"{errors.max():.2g}). This is a bug in logitlab, so nothing was registered."
        )


def _sample_design_rows(table: Table, training_indices: np.ndarray, design: Design) -> np.ndarray:
    """Return indices of evenly spaced training rows of `design`, except those with a late outlier.

    The fit clipped an outlying date to the last date, whereas the saved model extrapolates to it.
    """
    stride = 1 + design.training_row_count // MAX_SAMPLE_ROW_COUNT
    sample_indices = np.arange(0, design.training_row_count, stride)
    for feature in design.features:
        if feature.kind is DATE:
            raw_values = table.frame[feature.name].iloc[training_indices[sample_indices]]
            dates = feature.encode_numeric(raw_values).unclipped_values
            is_clipped = dates > max(feature.clip_bounds, default=np.inf)
            sample_indices = sample_indices[~is_clipped]
    return sample_indices


def _estimate_rounding_error(
    design: Design, coefficients: np.ndarray, grids: Sequence[Grid], sample_indices: np.ndarray
) -> np.ndarray | float:
    """Return `eps * (1 + magnitude of the rounded summands)` for each sampled row's logits."""
    max_coefficients = np.abs(coefficients).max(axis=0)
    scale = sum(
        block.compute_rounding_scale(max_coefficients[block.term_slice], sample_indices)
        for block in design.blocks
    )
    scale += sum(np.abs(grid.node_values).max() * GRID_ROUNDING_FACTOR for grid in grids)
    return np.finfo(design.dense_block_values.dtype).eps * (1 + scale)
