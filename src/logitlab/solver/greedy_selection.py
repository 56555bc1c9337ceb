"""Greedy selection of candidate components by their gains conditional on each other.

The notation is that of `screening`. Unlike there, a candidate's terms are treated jointly, with
their full information matrix.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from logitlab.solver.screening import LikelihoodGain, compute_term_gains

FINE_VARIANCE_GRID = np.geomspace(0.002, 30, 12)  # the values of tau that are tried


class CandidatePrior(NamedTuple):
    """A candidate component's rho, (basis_size,), and its phi."""

    relative_variances: np.ndarray
    dispersion: float


class _HeapEntry(NamedTuple):
    """A candidate's last computed gain. The smallest entry has the largest gain."""

    negative_gain: float
    candidate_index: int
    prior_variance: float


def select_candidates_greedily(
    information: np.ndarray,
    score: np.ndarray,
    candidates: Sequence[CandidatePrior],
    min_gain: float,
) -> Iterator[tuple[int, LikelihoodGain]]:
    """Yield the candidate with the largest gain, then the best given that one, and so on.

    Evaluation is lazy: a gain seldom grows when another candidate is selected, so only the leading
    candidate's gain is recomputed.

    Args:
        information: The candidates' information matrix, (output_count, term_count, term_count).
        score: Their g, (output_count, term_count).
        candidates: The priors of the candidates, whose terms are consecutive in both arrays.
        min_gain: Stop when no gain exceeds this.

    Yields:
        A candidate's index, and its gain given the candidates yielded before it.
    """
    statistics = _ConditionalStatistics(information, score, candidates)
    heap = sorted(statistics.compute_gain(index) for index in range(len(candidates)))
    while heap:
        leader = statistics.compute_gain(heapq.heappop(heap).candidate_index)
        gain = -leader.negative_gain
        if heap and -heap[0].negative_gain > max(gain, min_gain):
            heapq.heappush(heap, leader)
            continue
        if gain <= min_gain:
            return
        yield leader.candidate_index, LikelihoodGain(gain, leader.prior_variance)
        statistics.add_candidate(leader.candidate_index, leader.prior_variance)


class _ConditionalStatistics:
    """The candidates' score and information, with the selected candidates integrated out.

    The conditional information is H - U' U, where H is `information` and U holds the rows of a
    block Cholesky factor for the selected terms.

    Attributes:
        score: The conditional g, (output_count, term_count).
        cholesky_rows: U in its first `selected_term_count` rows, with the shape of H.
    """

    def __init__(
        self, information: np.ndarray, score: np.ndarray, candidates: Sequence[CandidatePrior]
    ) -> None:
        self.information = information
        self.score = score.copy()
        self.candidates = candidates
        basis_sizes = [len(candidate.relative_variances) for candidate in candidates]
        boundaries = np.cumsum([0, *basis_sizes])
        self.term_slices = [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]
        self.cholesky_rows = np.empty_like(information)
        self.selected_term_count = 0

    def _compute_information(self, row_slice: slice, column_slice: slice) -> np.ndarray:
        """Compute one block of H - U' U for each output."""
        factor = self.cholesky_rows[:, : self.selected_term_count]
        explained = factor[:, :, row_slice].mT @ factor[:, :, column_slice]
        return self.information[:, row_slice, column_slice] - explained

    def compute_gain(self, candidate_index: int) -> _HeapEntry:
        """Compute a candidate's conditional gain, maximized over `FINE_VARIANCE_GRID`.

        Scaling the terms by sqrt(rho) makes their prior covariance tau I. In the eigenbasis of the
        scaled information they are then independent, so their gains add up.
        """
        term_slice = self.term_slices[candidate_index]
        relative_variances, dispersion = self.candidates[candidate_index]
        scales = np.sqrt(relative_variances / dispersion)
        information = self._compute_information(term_slice, term_slice) * scales * scales[:, None]
        h, eigenvectors = np.linalg.eigh(information)
        g = (self.score[:, None, term_slice] * scales / np.sqrt(dispersion)) @ eigenvectors
        gains = compute_term_gains(g, h.clip(0)[:, None], FINE_VARIANCE_GRID[:, None]).sum(axis=1)
        best_variance = float(FINE_VARIANCE_GRID[gains.argmax()])
        return _HeapEntry(-float(gains.max()), candidate_index, best_variance)

    def add_candidate(self, candidate_index: int, prior_variance: float) -> None:
        """Integrate out a candidate s, whose tau is `prior_variance`.

        With H and g the current conditional values, Lambda the candidate's prior precision and
        R' R = (H_ss + Lambda)^-1, U gains the rows R H_s, and g decreases by (R g_s)' R H_s.
        """
        term_slice = self.term_slices[candidate_index]
        relative_variances, dispersion = self.candidates[candidate_index]
        precision = dispersion / (prior_variance * relative_variances)
        information_rows = self._compute_information(term_slice, slice(None))
        posterior_precision = information_rows[:, :, term_slice] + np.diag(precision)
        eigenvalues, eigenvectors = np.linalg.eigh(posterior_precision)
        # H is estimated and rounded, but the eigenvalues cannot be below the prior's.
        sqrt_eigenvalues = np.sqrt(eigenvalues.clip(precision.min()))
        inverse_root = (eigenvectors / sqrt_eigenvalues[:, None]).mT.astype(np.float32)

        new_rows = inverse_root @ information_rows
        start = self.selected_term_count
        self.selected_term_count += len(relative_variances)
        self.cholesky_rows[:, start : self.selected_term_count] = new_rows
        whitened_score = inverse_root @ self.score[:, term_slice, None]
        self.score -= (whitened_score.mT @ new_rows)[:, 0]
