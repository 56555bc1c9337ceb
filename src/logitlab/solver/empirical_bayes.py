"""Empirical Bayes: fit one model whose variance components maximize the marginal likelihood.

The marginal likelihood is that of the labels with the coefficients integrated out, under the
Laplace approximation. The fit alternates between finding the posterior mode (`laplace`) and
updating the variances (`gaussian_prior`), whose notation applies here. Each basis is truncated to
the terms that can matter at its variance, so a spline is as detailed as its rows support.

A fit uses the labels of its own training rows only.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from logitlab.design.interaction_priors import MarginalBasis
from logitlab.design.priors import ComponentKind, VarianceComponent
from logitlab.solver.basis_matrix import BasisMatrix, TermLayout
from logitlab.solver.gaussian_prior import INTERCEPT_VARIANCE, GaussianPrior
from logitlab.solver.laplace import (
    LBFGS_HISTORY_SIZE,
    InformationMatrix,
    LaplaceIterate,
    LaplacePosterior,
    LbfgsHistory,
    StoppingRule,
    find_posterior_mode,
)
from logitlab.solver.loss_hessian import compute_pointwise_hessian
from logitlab.solver.newton import TEXT_TOLERANCE
from logitlab.solver.node_basis import NodeBasis
from logitlab.solver.objective import Problem
from logitlab.solver.posterior_estimate import PosteriorEstimate
from logitlab.solver.sampling import sample_by_importance
from logitlab.solver.screening import Residuals
from logitlab.solver.tf_runtime import tf
from logitlab.solver.token_terms import TokenTerms

# A fit with more rows estimates its variances and selects its interactions on a sample.
MAX_SEARCH_ROW_COUNT = 30_000

# The term budget is the smaller of MAX_DENSE_TERM_COUNT / output_count^(1/4) and
# BASE_TERM_COUNT + MAX_TERMS_PER_ROW * row_count.
MAX_DENSE_TERM_COUNT = 1400
BASE_TERM_COUNT = 200
MAX_TERMS_PER_ROW = 2
# A term is dropped unless its prior variance over its sampling variance exceeds this.
MIN_SIGNAL_TO_NOISE_RATIO = 0.08
MAX_FINITE_THRESHOLD = 1e300  # required terms have an infinite ratio, and must always exceed it

COARSE_STOPPING_RULE = StoppingRule(tolerance=0.3, max_evaluation_count=6)  # between updates
FINE_STOPPING_RULE = StoppingRule(tolerance=0.05, max_evaluation_count=30)  # for the final mode
ALL_ROWS_MEAN_LOSS_TOLERANCE = 1e-5  # replaces the fine tolerance when all rows are fitted
MAX_ACTIVE_SET_ITERATIONS = 5
SIGN_VIOLATION_TOLERANCE = 1e-3  # a smaller violation is set to 0 without another iteration

# Dispersions are estimated from this many leading principal functions and outputs.
DISPERSION_FUNCTION_COUNT = 3
DISPERSION_OUTPUT_COUNT = 8
MIN_CLASS_PRIOR = 1e-9  # keeps the null model's logits finite
MIN_SQUARED_RESIDUAL = 1e-12  # avoids dividing by 0 when all rows have one class

# Maps coefficients, and optionally the offsets of the rows' logits, to an iterate.
LossEvaluator = Callable[..., LaplaceIterate]


class WeightedRows:
    """Rows of the design, with sample weights on the scale of a log likelihood.

    The weights w are rescaled so that, under the null model, the variance of the gradient matches
    the Hessian: sum(w^2 r^2) = sum(w r^2), with r^2 the squared distance of a row's one-hot label
    from the class priors. So equal weights become 1, and no scale of the input weights can
    overstate the information in the rows.

    Attributes:
        offsets: The tokens' fixed logits, (output_count, row_count), or zeros, (1, row_count).
        class_priors: The weighted class proportions, (class_count,).
    """

    def __init__(
        self,
        problem: Problem,
        row_indices: np.ndarray,
        sample_weight: np.ndarray,
        token_terms: TokenTerms | None,
    ) -> None:
        self.row_indices = row_indices
        self.labels = problem.design.labels[row_indices].astype(np.int32)
        if token_terms:
            self.offsets = token_terms.initial_logits[:, row_indices]
        else:
            self.offsets = np.zeros((1, len(row_indices)), np.float32)

        class_weights = np.bincount(self.labels, sample_weight, problem.design.class_count)
        self.class_priors = class_weights / sample_weight.sum()
        squares_by_class = 1 - 2 * self.class_priors + self.class_priors @ self.class_priors
        squared_residuals = squares_by_class[self.labels] + MIN_SQUARED_RESIDUAL
        hessian_trace = sample_weight @ squared_residuals
        gradient_variance = sample_weight**2 @ squared_residuals
        self.sample_weight = (sample_weight * hessian_trace / gradient_variance).astype(np.float32)
        self.total_weight = float(self.sample_weight.sum())


class EmpiricalBayesFitter:
    """Fits variance components to the training rows of one of a problem's fits.

    Attributes:
        training_rows: All rows with a nonzero weight in the fit.
        search_rows: `training_rows`, or a sample of about `MAX_SEARCH_ROW_COUNT` of them.
        token_terms: The terms of the text columns, or None if there are none.
        max_term_count: The budget of basis terms.
        dispersions: For each variable, how many rows carry as much information about it as one
            independent row.
    """

    def __init__(
        self, problem: Problem, fit_index: int, token_coefficients: np.ndarray | None
    ) -> None:
        self.problem = problem
        self.is_softmax = problem.link == "softmax"
        self.dispersions = dict.fromkeys(problem.design.variables, 1.0)
        self.token_terms: TokenTerms | None = None
        if token_coefficients is not None:
            self.token_terms = TokenTerms(problem, fit_index, token_coefficients[fit_index])

        row_indices = np.flatnonzero(problem.sample_weight[fit_index])
        sample_weight = problem.sample_weight[fit_index][row_indices]
        self.training_rows = WeightedRows(problem, row_indices, sample_weight, self.token_terms)
        self.search_rows = self.training_rows
        if len(row_indices) > MAX_SEARCH_ROW_COUNT:
            self.search_rows = self._sample_search_rows(sample_weight)

        output_limit = MAX_DENSE_TERM_COUNT / problem.output_count**0.25
        row_limit = BASE_TERM_COUNT + MAX_TERMS_PER_ROW * len(row_indices)
        self.max_term_count = int(min(output_limit, row_limit))

    def _sample_search_rows(self, sample_weight: np.ndarray) -> WeightedRows:
        """Sample the training rows, oversampling rare classes, with inverse probability weights."""
        rows = self.training_rows
        importance = sample_weight / rows.class_priors[rows.labels]
        sampled, inverse_probabilities = sample_by_importance(importance, MAX_SEARCH_ROW_COUNT)
        sampled_weight = sample_weight[sampled] * inverse_probabilities
        return WeightedRows(
            self.problem, rows.row_indices[sampled], sampled_weight, self.token_terms
        )

    @property
    def is_subsampled(self) -> bool:
        return self.search_rows is not self.training_rows

    def fit_null_model(self) -> PosteriorEstimate:
        """Return the intercept-only model of the class priors."""
        class_priors = self.search_rows.class_priors.clip(MIN_CLASS_PRIOR, 1 - MIN_CLASS_PRIOR)
        if self.is_softmax:
            intercepts = np.log(class_priors)
            intercepts -= intercepts.mean()
        else:
            intercepts = np.log(class_priors / (1 - class_priors))[-self.problem.output_count :]
        coefficients = intercepts[:, None]
        return PosteriorEstimate(
            layout=TermLayout.from_basis_sizes({}),
            coefficients=coefficients,
            prior_variances={},
            effective_dof={},
            prior_precision=np.array([1 / INTERCEPT_VARIANCE]),
            coefficient_tangent=np.zeros_like(coefficients),
            logits=coefficients.astype(np.float32) + self.search_rows.offsets,
            optimality_gap=0,
            log_bayes_factors={},
        )

    def compute_residuals(self, estimate: PosteriorEstimate) -> Residuals:
        """Compute the derivatives of L in the logits of the search rows."""
        return Residuals(
            self.search_rows.row_indices,
            -self._compute_logit_gradient(self.search_rows, estimate.logits),
            self._compute_logit_hessian(self.search_rows, estimate.logits),
        )

    def _compute_logit_gradient(self, rows: WeightedRows, logits: np.ndarray) -> np.ndarray:
        """Compute w (p - y), (output_count, row_count)."""
        probabilities = softmax(logits, axis=0) if self.is_softmax else expit(logits)
        # The single output of a sigmoid is class 1.
        output_classes = np.array([1]) if self.problem.link == "sigmoid" else np.arange(len(logits))
        one_hot_labels = rows.labels == output_classes[:, None]
        return (probabilities - one_hot_labels) * rows.sample_weight

    def _compute_logit_hessian(self, rows: WeightedRows, logits: np.ndarray) -> np.ndarray:
        """Compute w p (1 - p), (output_count, row_count)."""
        return compute_pointwise_hessian(self.problem.link, logits)[1] * rows.sample_weight

    def estimate_dispersions(self, estimate: PosteriorEstimate) -> None:
        """Set each variable's dispersion to its design effect, if the rows are grouped.

        With s the row scores (residuals times the variable's leading principal functions), that is
        the cluster-robust variance of the score over its variance for independent rows:

            phi = max(1, sum_groups (sum_rows_in_group s)^2 / sum_rows s^2).
        """
        group_ids = self.problem.design.group_ids
        if group_ids is None:
            return
        row_indices, negative_gradient, _ = self.compute_residuals(estimate)
        residual = negative_gradient[:DISPERSION_OUTPUT_COUNT]
        _, group_indices = np.unique(group_ids[row_indices], return_inverse=True)
        for variable in self.dispersions:
            basis = MarginalBasis.from_variable(variable).principal_functions
            function_values = basis.evaluate_rows(row_indices, DISPERSION_FUNCTION_COUNT)
            scores = (function_values[:, None] * residual).reshape(-1, len(row_indices))
            clustered_variance = sum(
                np.square(np.bincount(group_indices, row_scores)).sum() for row_scores in scores
            )
            independent_variance = np.square(scores).sum() or 1
            self.dispersions[variable] = max(1.0, clustered_variance / independent_variance)

    def get_dispersion(self, component: VarianceComponent) -> float:
        """Return the smallest dispersion among the variables of `component`."""
        return min(self.dispersions[variable] for variable in component.variables)

    def _select_layout(
        self,
        variances: Mapping[VarianceComponent, float],
        term_information: float,
        max_basis_size: int | None,
    ) -> TermLayout:
        """Truncate each basis to the terms with the highest signal-to-noise ratios.

        A term's ratio is its prior variance over its sampling variance: tau rho h / phi. Each
        component keeps its first term, or all if it requires them, even beyond `max_term_count`.

        Args:
            variances: Each component's tau.
            term_information: h, the diagonal entry of H for a term of variance 1 over the rows.
            max_basis_size: A limit for each component that may be truncated, except for levels.
        """
        ratios_by_component = {}
        for component, variance in variances.items():
            prior_variances = variance * component.relative_variances
            ratios = prior_variances * term_information / self.get_dispersion(component)
            if component.requires_all_terms:
                ratios[:] = np.inf
            else:
                ratios[:1] = np.inf
                if component.kind is not ComponentKind.LEVELS:
                    ratios = ratios[:max_basis_size]
            ratios_by_component[component] = ratios

        descending_ratios = -np.sort(-np.concatenate([[0], *ratios_by_component.values()]))
        budget_threshold = descending_ratios[min(self.max_term_count, len(descending_ratios) - 1)]
        threshold = np.clip(budget_threshold, MIN_SIGNAL_TO_NOISE_RATIO, MAX_FINITE_THRESHOLD)
        basis_sizes = {
            component: int(np.count_nonzero(ratios > threshold))
            for component, ratios in ratios_by_component.items()
        }
        return TermLayout.from_basis_sizes(basis_sizes)

    def refine_estimate(
        self,
        start: PosteriorEstimate,
        variances: Mapping[VarianceComponent, float],
        update_counts: Sequence[int],
        *,
        max_basis_size: int | None = None,
        should_finalize: bool = True,
        uses_all_rows: bool = False,
        should_fit_tokens: bool = False,
    ) -> PosteriorEstimate:
        """Fit the components in `variances`, warm-started from `start`.

        Args:
            start: An earlier estimate, which may have other components.
            variances: The components to fit, each with its initial tau.
            update_counts: For each entry, H is estimated once and the variances are then updated
                that many times. (0,) keeps the variances fixed. It must not be empty.
            max_basis_size: See `_select_layout`.
            should_finalize: Whether to find the mode under the final variances. If not, the
                coefficients are those from before the last update, so there must be one.
            uses_all_rows: Whether the final mode is that of all training rows. H is still
                estimated on the search rows, and scaled up.
            should_fit_tokens: Whether the final mode includes the token coefficients, which are
                otherwise a fixed offset. It requires `uses_all_rows` if the fit `is_subsampled`.
        """
        rows = self.search_rows
        weight_ratio = self.training_rows.total_weight / rows.total_weight if uses_all_rows else 1
        mean_information = self._compute_logit_hessian(rows, start.logits).sum(axis=1).mean()
        layout = self._select_layout(variances, weight_ratio * mean_information, max_basis_size)
        prior = GaussianPrior(layout, variances, self.get_dispersion, self.is_softmax)
        basis_matrix = BasisMatrix.from_layout(layout, rows.row_indices)
        evaluate = self._build_search_evaluator(basis_matrix)

        iterate = evaluate(start.align_coefficients(layout))
        for update_count in update_counts:
            logit_hessian = self._compute_logit_hessian(rows, iterate.logits)
            information = InformationMatrix.from_basis_matrix(
                basis_matrix, logit_hessian, layout.term_count, weight_ratio
            )
            history: LbfgsHistory = deque(maxlen=LBFGS_HISTORY_SIZE)
            for _ in range(update_count):
                posterior = prior.compute_posterior(information, iterate)
                iterate = find_posterior_mode(
                    evaluate, iterate, posterior, history, COARSE_STOPPING_RULE
                )
                prior.update_variances(iterate.coefficients, posterior)
        search_logits = iterate.logits

        tolerance = FINE_STOPPING_RULE.tolerance
        if uses_all_rows:
            evaluate = self._build_full_evaluator(layout)
            iterate = evaluate(iterate.coefficients)
            tolerance = ALL_ROWS_MEAN_LOSS_TOLERANCE * self.training_rows.total_weight
        if should_fit_tokens and self.token_terms:
            tolerance = TEXT_TOLERANCE.relative_gap * iterate.loss
            information = self._append_token_information(self.token_terms, information, iterate)
            prior.append_fixed_terms(self.token_terms.l2_penalty * self.training_rows.total_weight)
            evaluate = self._build_token_evaluator(self.token_terms, evaluate)
            iterate = evaluate(np.c_[iterate.coefficients, self.token_terms.initial_coefficients])

        if should_finalize:
            stopping_rule = FINE_STOPPING_RULE._replace(tolerance=tolerance)
            for _ in range(MAX_ACTIVE_SET_ITERATIONS):
                posterior = prior.compute_posterior(information, iterate)
                iterate = find_posterior_mode(evaluate, iterate, posterior, history, stopping_rule)
                slacks = iterate.coefficients[-1] * prior.sign_constraints
                if (slacks > -SIGN_VIOLATION_TOLERANCE).all():
                    break
        if uses_all_rows:
            iterate = iterate._replace(logits=search_logits)
        return self._build_estimate(layout, prior, posterior, iterate, should_finalize)

    def _build_estimate(
        self,
        layout: TermLayout,
        prior: GaussianPrior,
        posterior: LaplacePosterior,
        iterate: LaplaceIterate,
        is_finalized: bool,
    ) -> PosteriorEstimate:
        """Summarize a fit, and set to 0 each coefficient that violates its sign constraint."""
        coefficients = iterate.coefficients
        is_feasible = coefficients[-1] * prior.sign_constraints >= 0
        variances = prior.variances[1:].tolist()
        effective_dof = prior.compute_effective_dof(posterior)[1:].tolist()
        log_bayes_factors = {
            component: posterior.compute_log_bayes_factor(
                coefficients, term_slice, self.get_dispersion(component)
            )
            for component, _, term_slice in layout.iter_components()
            if is_finalized and component.is_interaction
        }
        penalty_gradient = posterior.prior_precision * coefficients
        return PosteriorEstimate(
            layout=layout,
            coefficients=coefficients * is_feasible,
            prior_variances=dict(zip(layout.components, variances, strict=True)),
            effective_dof=dict(zip(layout.components, effective_dof, strict=True)),
            prior_precision=posterior.prior_precision,
            coefficient_tangent=posterior.multiply_covariance(penalty_gradient),
            logits=iterate.logits,
            optimality_gap=posterior.compute_optimality_gap(iterate),
            log_bayes_factors=log_bayes_factors,
        )

    def _append_token_information(
        self, token_terms: TokenTerms, information: InformationMatrix, iterate: LaplaceIterate
    ) -> InformationMatrix:
        """Return `information` with a diagonal for the tokens, from all training rows."""
        rows = self.training_rows
        logit_hessian = self._compute_logit_hessian(rows, iterate.logits)
        token_diagonal = token_terms.compute_hessian_diagonal(logit_hessian, rows.row_indices)
        sparse_diagonal = np.c_[information.sparse_diagonal, token_diagonal]
        return information._replace(sparse_diagonal=sparse_diagonal)

    def _build_token_evaluator(
        self, token_terms: TokenTerms, evaluate: LossEvaluator
    ) -> LossEvaluator:
        """Extend `evaluate`, which covers all training rows, to the token coefficients."""
        rows = self.training_rows
        compute_logit_gradient = partial(self._compute_logit_gradient, rows)
        return token_terms.build_joint_evaluator(evaluate, compute_logit_gradient, rows.row_indices)

    def _build_search_evaluator(self, basis_matrix: BasisMatrix) -> LossEvaluator:
        """Build the evaluator of L on the search rows, whose model matrix is `basis_matrix`."""
        labels = tf.constant(self.search_rows.labels)
        sample_weight = tf.constant(self.search_rows.sample_weight)
        fixed_offsets = tf.constant(self.search_rows.offsets)

        def evaluate(coefficients: np.ndarray, offsets: Any = fixed_offsets) -> LaplaceIterate:
            loss, gradient, logits = basis_matrix.evaluate_loss(
                self.problem.link, coefficients, labels, sample_weight, offsets
            )
            return LaplaceIterate(coefficients, loss, gradient, logits)

        return evaluate

    def _build_full_evaluator(self, layout: TermLayout) -> LossEvaluator:
        """Build the evaluator of L on all training rows, in chunks and in the cheaper basis."""
        rows = self.training_rows
        output_count = self.problem.output_count
        node_basis = NodeBasis(layout, self.problem.design)

        def evaluate_by_terms(
            coefficients: np.ndarray, offsets: np.ndarray = rows.offsets
        ) -> LaplaceIterate:
            chunks = BasisMatrix.iter_chunks(layout, rows.row_indices)
            return self._evaluate_chunks(coefficients, offsets, chunks)

        def evaluate_by_nodes(
            coefficients: np.ndarray, offsets: np.ndarray = rows.offsets
        ) -> LaplaceIterate:
            chunks = node_basis.iter_chunks(rows.row_indices, output_count)
            node_values = node_basis.compute_node_values(coefficients)
            node_iterate = self._evaluate_chunks(node_values, offsets, chunks)
            gradient = node_basis.compute_coefficient_gradient(node_iterate.gradient)
            return node_iterate._replace(coefficients=coefficients, gradient=gradient)

        if node_basis.is_cheaper_than_terms(output_count):
            return evaluate_by_nodes
        return evaluate_by_terms

    def _evaluate_chunks(
        self,
        coefficients: np.ndarray,
        offsets: np.ndarray,
        chunks: Iterable[tuple[slice, BasisMatrix]],
    ) -> LaplaceIterate:
        """Accumulate L, its gradient and the logits over `chunks` of the training rows."""
        rows = self.training_rows
        loss = 0.0
        gradient = np.zeros(coefficients.shape)
        logit_chunks = []
        for chunk, basis_matrix in chunks:
            chunk_loss, chunk_gradient, chunk_logits = basis_matrix.evaluate_loss(
                self.problem.link,
                coefficients,
                tf.constant(rows.labels[chunk]),
                tf.constant(rows.sample_weight[chunk]),
                tf.constant(offsets[:, chunk]),
            )
            loss += chunk_loss
            gradient += chunk_gradient
            logit_chunks.append(chunk_logits)
        return LaplaceIterate(coefficients, loss, gradient, np.hstack(logit_chunks))
