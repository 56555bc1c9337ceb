"""Build the design matrix of a split's non-test rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from logitlab.data.entities import find_entity_ids
from logitlab.data.free_text import REASON_EMPTY_VOCABULARY, contains_proper_names
from logitlab.data.split import Split
from logitlab.data.table import Table
from logitlab.design.block import Block, BlockInputs, reindex_blocks
from logitlab.design.categorical import CategoricalBlock
from logitlab.design.dense import DenseBlock, count_dense_terms
from logitlab.design.design import Design
from logitlab.design.hinges import HingeBlock, count_hinges
from logitlab.design.knots import choose_fine_segment_count, choose_segment_count
from logitlab.design.preprocessing import EncodingOptions, FeaturePreprocessor
from logitlab.design.text import TextBlock, build_vocabulary
from logitlab.design.variables import build_variables
from logitlab.errors import UserError
from logitlab.metrics import to_frequency_weights
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import NUMERIC

# The blocks that follow the dense block, in order. Sparse types must come last.
BLOCK_TYPES: Sequence[type[Block]] = (HingeBlock, CategoricalBlock)

# A design beyond one of these limits is an error. Tokens do not count toward them.
MAX_TERM_COUNT = 200_000
MAX_COEFFICIENT_COUNT = 5_000_000  # terms x classes
MAX_ELEMENT_COUNT = 1_000_000_000  # rows x stored columns, and rows x classes

# All text columns share these limits. The rarest tokens beyond them are dropped.
MAX_VOCABULARY_SIZE = 100_000
MAX_TOKEN_COEFFICIENT_COUNT = 500_000  # tokens x classes
# People's names are worth storing only if they reduce the loss by this fraction.
MIN_PROPER_NAME_IMPROVEMENT = 0.15

# A categorical feature has dense indicators up to these sizes, and level codes beyond them.
MAX_DENSE_LEVEL_COUNT = 64
MAX_DENSE_INDICATOR_SIZE = 30_000_000  # rows x levels, summed over the features
# Beside a feature with LARGE_LEVEL_COUNT levels, the solver gains little from keeping medium-sized
# features dense, so the lower limit applies.
LARGE_LEVEL_COUNT = 1000
REDUCED_MAX_DENSE_LEVEL_COUNT = 16

MAX_FLOAT64_ELEMENT_COUNT = 4_000_000  # a larger design is stored as float32
MAX_SINGLE_THREAD_ROW_COUNT = 50_000  # with more rows, two threads encode the features
MAX_LISTED_COLUMN_COUNT = 8  # in an error message


class _TokenizedText(NamedTuple):
    """A text feature with its vocabulary. `has_token` is (row_count, token_count)."""

    feature: Feature
    has_token: csr_array


def build_design(
    table: Table,
    split: Split,
    encoding: EncodingOptions,
    sibling_design: Design | None = None,
    linear_design: Design | None = None,
) -> Design:
    """Fit the features on the non-test rows of `split`, and encode those rows as term blocks.

    Args:
        table: The typed table.
        split: Its test rows and cross-validation folds.
        encoding: The trial's encoding options.
        sibling_design: Another design of the same rows. If its dense terms are equal, as those of
            a linear and a spline design are, both designs share one array.
        linear_design: The design with linear terms only, whose text blocks this one reuses.

    Raises:
        UserError: If no feature is left, or the design exceeds a size limit.
    """
    row_indices = split.non_test_indices
    entity_ids, entity_column = find_entity_ids(table)
    if entity_ids is not None:
        entity_ids = entity_ids[row_indices]
    texts = []
    if not linear_design:
        texts = _tokenize_texts(table, row_indices, entity_ids, encoding.min_level_count)
    features = [
        feature for feature in table.features if feature.is_continuous or feature.kind.has_levels
    ]
    if not (features or texts or linear_design):
        raise UserError(_format_no_features_message(table))

    sample_weight = _compute_training_weights(table, encoding)[row_indices]
    segment_count = _choose_design_segment_count(table, sample_weight, encoding)
    uses_splines = encoding.basis == "spline"
    preprocessor = FeaturePreprocessor(
        row_indices=row_indices,
        sample_weight=sample_weight,
        training_row_count=split.training_row_count,
        segment_count=segment_count if uses_splines else 0,
        encoding=encoding,
        entity_ids=entity_ids,
        entity_column=entity_column,
    )
    block_types = list(BLOCK_TYPES)
    if encoding.learns_smoothness:  # its splines are grids
        block_types.remove(HingeBlock)

    thread_count = 2 if len(row_indices) > MAX_SINGLE_THREAD_ROW_COUNT else 1
    with ThreadPoolExecutor(thread_count) as pool:
        columns = [table.frame[feature.name] for feature in features]
        features = list(pool.map(preprocessor.fit_feature, features, columns))
        sparse_names = _select_sparse_features(features, len(row_indices))
        size = _measure_design(features, sparse_names, HingeBlock in block_types)
        _check_size_limits(table, features, size)
        element_count = size.dense_term_count * len(row_indices)
        element_count += _count_token_occurrences(texts, linear_design)
        inputs = BlockInputs(
            features=features,
            sparse_feature_names=sparse_names,
            frame=table.frame,
            row_indices=row_indices,
            labels=table.labels[row_indices],
            sample_weight=sample_weight,
            folds=split,
            dtype=np.float64 if element_count <= MAX_FLOAT64_ELEMENT_COUNT else np.float32,
            parallel_map=pool.map,
            monotonic_directions=dict(encoding.monotonic_directions),
            uses_splines=uses_splines,
        )
        blocks = _build_blocks(inputs, block_types, sibling_design)
        if linear_design:
            text_blocks = linear_design.text_blocks
        else:
            text_blocks = [_build_text_block(table, inputs, text) for text in texts]
        blocks += reindex_blocks(blocks[-1].term_slice.stop, text_blocks)
        needs_grids = encoding.learns_smoothness or encoding.has_interactions
        variables = build_variables(inputs, segment_count) if needs_grids else ()

    features_by_name = {feature.name: feature for feature in features}
    features_by_name |= {block.feature.name: block.feature for block in text_blocks}
    return Design(
        partition_offsets=split.partition_offsets,
        fits=split.fits,
        blocks=blocks,
        features=[features_by_name[name] for name in table.columns if name in features_by_name],
        labels=inputs.labels,
        class_count=len(table.classes),
        sample_weight=sample_weight,
        validation_sample_weight=table.sample_weight[row_indices],
        group_ids=split.get_group_ids(row_indices),
        variables=variables,
        uses_splines=uses_splines,
        linear_design=linear_design,
    )


def _format_no_features_message(table: Table) -> str:
    listed_columns = list(table.columns.items())[:MAX_LISTED_COLUMN_COUNT]
    reasons = "; ".join(
        f"{name}: {column.exclusion_reason or REASON_EMPTY_VOCABULARY}"
        for name, column in listed_columns
    )
    return f"No column is left to train on ({reasons}). Use dataset.keep to include one."


def _compute_training_weights(table: Table, encoding: EncodingOptions) -> np.ndarray:
    if encoding.counts_duplicates:
        return table.sample_weight * table.row_multiplicities
    return table.sample_weight


def _choose_design_segment_count(
    table: Table, sample_weight: np.ndarray, encoding: EncodingOptions
) -> int:
    weighted_row_count = to_frequency_weights(sample_weight).sum()
    if encoding.learns_smoothness:
        return choose_fine_segment_count(weighted_row_count)
    numeric_count = sum(feature.kind is NUMERIC for feature in table.features)
    return choose_segment_count(weighted_row_count, max(numeric_count, 1))


def _build_blocks(
    inputs: BlockInputs, block_types: Sequence[type[Block]], sibling_design: Design | None
) -> list[Block]:
    """Build the dense block, followed by each of `block_types` that has terms."""
    dense_block = DenseBlock.from_inputs(inputs, ())
    if sibling_design:
        sibling_values = sibling_design.dense_block_values
        has_same_dtype = sibling_values.dtype == inputs.dtype
        if has_same_dtype and np.array_equal(sibling_values, dense_block.values):
            dense_block = replace(dense_block, values=sibling_values)
    blocks: list[Block] = [dense_block]
    for block_type in block_types:
        block = block_type.from_inputs(inputs, blocks)
        if block is not None:
            blocks.append(block)
    return blocks


def _tokenize_texts(
    table: Table, row_indices: np.ndarray, entity_ids: np.ndarray | None, min_entity_count: int
) -> list[_TokenizedText]:
    """Build each text feature's vocabulary from `row_indices`. Omit those with an empty one."""
    text_features = [feature for feature in table.features if feature.kind.is_tokenized]
    total_size_limit = min(MAX_VOCABULARY_SIZE, MAX_TOKEN_COEFFICIENT_COUNT // len(table.classes))
    texts = []
    for feature in text_features:
        corpus = table.get_corpus(feature.name, min_entity_count)
        max_size = total_size_limit // len(text_features)
        tokens, has_token = build_vocabulary(
            corpus, row_indices, entity_ids, min_entity_count, max_size
        )
        if tokens:
            texts.append(_TokenizedText(replace(feature, tokens=tokens), has_token))
    return texts


def _count_token_occurrences(texts: Sequence[_TokenizedText], linear_design: Design | None) -> int:
    if linear_design:
        return sum(block.matrix.nnz for block in linear_design.text_blocks)
    return sum(text.has_token.nnz for text in texts)


def _build_text_block(table: Table, inputs: BlockInputs, text: _TokenizedText) -> TextBlock:
    name = text.feature.name
    if name in table.force_included:
        min_improvement = None
    elif contains_proper_names(table.frame[name]):
        min_improvement = MIN_PROPER_NAME_IMPROVEMENT
    else:
        min_improvement = 0.0
    return TextBlock.from_token_matrix(inputs, text.feature, text.has_token, min_improvement)


def _select_sparse_features(features: Sequence[Feature], row_count: int) -> frozenset[str]:
    """Return the names of the categorical features to store as level codes.

    Features with fewer levels have priority for the dense storage.
    """
    level_counts = sorted(
        (len(feature.term_names), feature.name) for feature in features if feature.kind.has_levels
    )
    has_large_feature = any(level_count >= LARGE_LEVEL_COUNT for level_count, _ in level_counts)
    max_level_count = REDUCED_MAX_DENSE_LEVEL_COUNT if has_large_feature else MAX_DENSE_LEVEL_COUNT
    sparse_names = set()
    indicator_size = 0
    for level_count, name in level_counts:
        indicator_size += level_count * row_count
        if level_count > max_level_count or indicator_size > MAX_DENSE_INDICATOR_SIZE:
            sparse_names.add(name)
    return frozenset(sparse_names)


class _DesignSize(NamedTuple):
    """The width of a design, without its tokens.

    Attributes:
        term_count: All terms, the intercept included.
        dense_term_count: The terms of the dense block, plus the hinges.
        stored_column_count: The values stored per row: the terms of the dense block, plus one
            level code per sparse feature.
    """

    term_count: int
    dense_term_count: int
    stored_column_count: int


def _measure_design(
    features: Sequence[Feature], sparse_names: frozenset[str], has_hinges: bool
) -> _DesignSize:
    stored_term_count = 1  # the intercept
    sparse_term_count = 0
    for feature in features:
        if feature.name in sparse_names:
            sparse_term_count += len(feature.term_names)
        else:
            stored_term_count += count_dense_terms(feature)
    hinge_count = sum(map(count_hinges, features)) if has_hinges else 0
    return _DesignSize(
        term_count=stored_term_count + hinge_count + sparse_term_count,
        dense_term_count=stored_term_count + hinge_count,
        stored_column_count=stored_term_count + len(sparse_names),
    )


def _check_size_limits(table: Table, features: Sequence[Feature], size: _DesignSize) -> None:
    row_count = len(table.labels)
    class_count = len(table.classes)
    if size.term_count > MAX_TERM_COUNT or size.term_count * class_count > MAX_COEFFICIENT_COUNT:
        widest = max(features, key=lambda feature: len(feature.term_names))
        raise UserError(
            f"The columns encode to {size.term_count:,} terms for {class_count:,} classes. The "
            f"limits are {MAX_TERM_COUNT:,} terms and {MAX_COEFFICIENT_COUNT:,} terms x classes. "
            f"Remove columns with dataset.drop; the widest is {widest.name!r}, with "
            f"{len(widest.term_names):,} terms."
        )
    column_count = max(size.stored_column_count, class_count)
    if row_count * column_count > MAX_ELEMENT_COUNT:
        raise UserError(
            f"{row_count:,} rows x {column_count:,} encoded columns or classes exceeds the limit "
            f"of {MAX_ELEMENT_COUNT:,} values. Train on a sample of the rows, or on fewer columns."
        )
