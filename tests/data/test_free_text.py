"""Detection of free text, and its tokens against a regular-expression tokenizer."""

import re
import uuid
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    NEWTON_SETTINGS,
    make_customers,
    make_table,
    make_text_data,
    prepare_trial_data,
    save_csv,
    train_model,
)

from logitlab.analysis.findings import FindingKind
from logitlab.data.free_text import REASON_EMPTY_VOCABULARY, Corpus
from logitlab.errors import UserError
from logitlab.runtime import tokenizer
from logitlab.runtime.feature import Feature
from logitlab.runtime.kinds import TEXT


def tokenize(text):
    """Return the tokens of `text`, which is repeated to reach the minimum document count."""
    return set(Corpus.from_texts(pd.Series([text] * 5)).vocabulary)


def tokenize_with_regex(text):
    """Return the reference tokens. Only the characters that these tests use are supported."""
    text = text.strip().casefold()
    if not text:
        return set()
    text = re.sub(r"\d{5,}", lambda match: "0" * len(match[0]), f"^{text}")
    text = re.sub(r"\s+", " ", text)
    matches = re.finditer(r"(?:[a-zé0-9]|(?<=[a-zé])'(?=[a-zé]))+|\S", text)
    spans = [match.span() for match in matches]

    unigrams = {text[start:end] for start, end in spans}
    stems = {word[:length] + "…" for word in unigrams for length in (4, 6) if len(word) >= length}
    bigrams = {text[start:end] for (start, _), (_, end) in pairwise(spans)}
    trigrams = {text[start:end] for (start, _), (_, end) in zip(spans, spans[2:], strict=False)}
    return unigrams | stems | bigrams | {trigram for trigram in trigrams if len(trigram) <= 4}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text("abcÉ0123  \n'!,中文한글", max_size=30), min_size=1, max_size=6))
def test_training_and_serving_tokens_match_the_regex_tokenizer(texts):
    corpus = Corpus.from_texts(pd.Series(texts * 5))
    vocabulary = corpus.vocabulary
    assert len(set(vocabulary)) == len(vocabulary)
    encoding = Feature("t", TEXT, tokens=vocabulary.tolist()).encode_text(pd.Series(texts))
    for row_index, text in enumerate(texts):
        expected = tokenize_with_regex(text)
        training_tokens = vocabulary[corpus.has_token[[row_index]].indices]
        serving_tokens = vocabulary[encoding.token_indices[encoding.row_indices == row_index]]
        assert set(training_tokens) == expected
        assert sorted(serving_tokens) == sorted(expected)


def test_corpus_does_not_depend_on_the_batch_size(monkeypatch):
    texts = make_text_data(300)[0].note

    def build_sorted_matrix():
        corpus = Corpus.from_texts(texts)
        return corpus.has_token[:, corpus.vocabulary.argsort()]

    expected = build_sorted_matrix()
    monkeypatch.setattr(tokenizer, "_BATCH_CHARACTER_COUNT", 500)
    assert (build_sorted_matrix() != expected).nnz == 0


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("Don’t GO", "don't  go "),
        ("ｆｕｌｌ café", "full cafe\u0301"),
        ("one\r\ntwo", "one two"),
        ("call 5550123", "call 9876543"),
        ("좋다", "\u110c\u1169\u11c2\u1103\u1161"),
        ("N/A", ""),
    ],
)
def test_spelling_variants_have_the_same_tokens(text, variant):
    assert tokenize(text) == tokenize(variant)


def test_non_latin_scripts_are_tokenized():
    assert "배송" in tokenize("배송이 늦어요") & tokenize("배송은 빨라요")
    assert {"配送", "遅い"} <= tokenize("配送がとても遅いです")
    assert {"किताब", "🙂"} <= tokenize("अच्छी किताब🙂")


def test_very_long_text_is_truncated():
    tokens = tokenize("first " + "word " * 2_000_000 + "last")
    assert "first" in tokens
    assert "last" not in tokens


def test_token_is_stored_only_if_five_training_rows_contain_it():
    frame = make_text_data(300)[0].assign(n=20)
    frame.loc[:3, "note"] += " secret secret secret"
    frame.loc[:40, "note"] += " common 4111222233334444"
    data = prepare_trial_data(frame, {"dataset.weight": "n"})
    (text_block,) = data.design.text_blocks
    tokens = text_block.feature.tokens

    document_counts = Counter()
    for text in frame.note.iloc[data.split.non_test_indices]:
        document_counts.update(tokenize_with_regex(text))
    assert set(tokens) == {token for token, count in document_counts.items() if count >= 5}
    assert "common" in tokens
    assert not any("secr" in token or "4111" in token for token in tokens)


def test_vocabulary_limit_keeps_the_most_frequent_tokens(monkeypatch):
    frame = make_text_data(300)[0]
    full_block = prepare_trial_data(frame).design.text_blocks[0]
    monkeypatch.setattr("logitlab.design.builder.MAX_VOCABULARY_SIZE", 50)
    limited_block = prepare_trial_data(frame).design.text_blocks[0]
    assert limited_block.feature.tokens == full_block.feature.tokens[:50]
    document_counts = (full_block.matrix > 0).sum(axis=0)
    assert (np.diff(document_counts) <= 0).all()


def test_text_is_distinguished_from_ids_addresses_and_categories():
    frame = make_text_data(400)[0]
    rng = np.random.default_rng(0)
    uuids = [uuid.UUID(bytes=rng.bytes(16)) for _ in frame.index]
    answers = ["I do not agree with this at all", "I agree with this more than not"]
    repeated_titles = frame.note[frame.index % 30].str[:20].array
    frame = frame.assign(
        korean=make_text_data(400, script="korean")[0].note,
        chinese=make_text_data(400, script="chinese")[0].note,
        sparse=frame.note.where(frame.index % 4 == 0, "No comment"),
        title=frame.note.str[:20].where(frame.index % 3 == 0, repeated_titles),
        typed=frame.note.astype("category"),
        key=list(map(str, uuids)),
        digest=[value.hex for value in uuids],
        contact=[f"Ana Ruiz <{value.hex[:6]}@example.org>" for value in uuids],
        answer=rng.choice(answers, 400),
    )
    columns = make_table(frame).columns
    text_names = [name for name, column in columns.items() if column.kind == "text"]
    ignored_names = [name for name, column in columns.items() if column.kind == "ignored"]
    assert text_names == ["note", "korean", "chinese", "sparse", "title", "typed"]
    assert ignored_names == ["key", "digest", "contact"]


def test_settings_declare_and_drop_text_columns():
    frame = make_text_data(200)[0]
    frame["tags"] = frame.note.str.replace(" ", ";")
    assert make_table(frame).columns["tags"].kind == "ignored"
    columns = make_table(frame, {"dataset.text": "tags", "dataset.drop": "note"}).columns
    assert columns["tags"].kind == "text"
    assert columns["note"].kind == "ignored"


@pytest.mark.parametrize(
    ("invalid_settings", "pattern"),
    [
        ({"dataset.text": "y"}, "dataset.text.*target"),
        ({"dataset.text": "note", "dataset.categorical": "note"}, "dataset.categorical.*'note'"),
        ({"features.pairs": [["note", "age"]]}, "features.pairs.*text"),
        ({"features.monotone": {"note": "up"}}, "features.monotone.*text"),
    ],
)
def test_invalid_settings_for_a_text_column_are_rejected(invalid_settings, pattern):
    with pytest.raises(UserError, match=pattern):
        prepare_trial_data(make_text_data(200)[0], invalid_settings)


def test_text_with_no_frequent_token_is_excluded():
    texts = [f"a{letter} b{letter} c{letter}" for letter in "ghijklmn"]
    table = make_table(make_customers(8).assign(note=texts))
    assert table.columns["note"].exclusion_reason == REASON_EMPTY_VOCABULARY


def test_duplicate_text_rows_are_removed():
    frame = make_text_data(600)[0][["note", "y"]]
    oversampled_rows = frame[frame.y == 1].sample(500, replace=True, random_state=0)
    table = make_table(pd.concat([frame, oversampled_rows]))
    assert len(table.duplicates.row_numbers) == 500
    assert table.frame.note.is_unique


def test_target_leakage_through_text_is_detected():
    frame = make_text_data(400)[0]
    only_positive_texts = frame.assign(note=frame.note.where(frame.y == 1))
    assert prepare_trial_data(only_positive_texts).table.columns["note"].exclusion_reason

    leaked_token_texts = frame.assign(note=frame.note + np.where(frame.y, " refunded", ""))
    best_model = train_model(leaked_token_texts, NEWTON_SETTINGS)
    assert FindingKind.SUSPICIOUS_COLUMN in [finding.kind for finding in best_model.findings]
    assert "'refunded'" in best_model.trial.data.suspected_leaks["note"]


@pytest.mark.parametrize("columns", [["note", "y"], ["y", "note"], ["age", "note", "spend", "y"]])
def test_multiline_text_is_not_mistaken_for_an_unclosed_quote(columns):
    frame = make_text_data(60)[0][columns]
    line = ", ".join(["so"] * len(columns))
    frame["note"] += f"\r\n{line}\n{line}\n\nthanks"
    assert len(make_table(save_csv(frame)).labels) == 60
