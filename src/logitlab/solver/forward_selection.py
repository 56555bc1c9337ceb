"""Forward selection within one fit: first its main effects, then its interactions in rounds.

A gain is an increase in the log marginal likelihood: see `screening`.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from logitlab.design.interaction_priors import (
    MarginalBasis,
    build_interaction_component,
    build_tensor_product,
    get_level_variable,
)
from logitlab.design.priors import (
    ComponentKind,
    VarianceComponent,
    build_random_walk_component,
    compute_knot_positions,
)
from logitlab.design.variables import GridVariable
from logitlab.solver.basis_matrix import BasisMatrix, TermLayout
from logitlab.solver.empirical_bayes import EmpiricalBayesFitter
from logitlab.solver.greedy_selection import CandidatePrior, select_candidates_greedily
from logitlab.solver.laplace import InformationMatrix, LaplacePosterior
from logitlab.solver.posterior_estimate import PosteriorEstimate
from logitlab.solver.screening import (
    LikelihoodGain,
    compute_interaction_gains,
    iter_component_gains,
)

INITIAL_PRIOR_VARIANCES = {
    ComponentKind.LINEAR: 0.1,
    ComponentKind.LEVELS: 0.3,
    ComponentKind.MISSING: 0.3,
    ComponentKind.RANDOM_INTERCEPT: 0.2,
    ComponentKind.CUBIC_SPLINE: 0.2,
    ComponentKind.RANDOM_WALK: 0.05,
}

# Limits as fractions of the fitter's `max_term_count`.
BASE_COMPONENT_FRACTION = 0.75  # on the number of parametric components
SPLINE_COMPONENT_FRACTION = 0.25  # on the number of spline components
SCREENED_PAIR_FRACTION = 0.25  # on the number of pairs that pass screening
CANDIDATE_TERM_FRACTION = 0.5  # on the total terms of the candidates for greedy selection

# Limits on a basis while its variance is still near its initial value.
INITIAL_SPLINE_BASIS_SIZE = 12
INITIAL_INTERACTION_BASIS_SIZE = 24
MAX_TERMS_PER_CANDIDATE = 16  # during greedy selection

WARP_DOF_THRESHOLD = 1.5  # a random walk with more effective degrees of freedom is warped
WARP_FRACTION = 0.5  # see `compute_knot_positions`
CANDIDATE_GAIN_FRACTION = 0.3  # a candidate's screened gain must exceed this times `min_gain`
# Once a fitted gain reaches the strong threshold, interactions below the weak one are pruned.
WEAK_GAIN_THRESHOLD = 1
STRONG_GAIN_THRESHOLD = 30

VariablePair = tuple[int, int]  # indices into the design's variables


class ForwardSelector:
    """Selects the components of one fit. The constructor fits the main effects.

    Args:
        fitter: The fitter of this fit.
        base_components: The parametric components of all variables, which all fits share.
        spline_components: The spline components of all variables, which all fits share.

    Attributes:
        main_effects_estimate: The fit with no interactions.
    """

    def __init__(
        self,
        fitter: EmpiricalBayesFitter,
        base_components: Sequence[VarianceComponent],
        spline_components: Sequence[VarianceComponent],
    ) -> None:
        self.fitter = fitter
        self.variables = fitter.problem.design.variables
        # A round that adds nothing returns the same estimate, whose screening the next one reuses.
        self._screen_interactions_cached = lru_cache(1)(self._screen_interactions)
        self.main_effects_estimate = self._fit_main_effects(base_components, spline_components)

    def _fit_main_effects(
        self,
        base_components: Sequence[VarianceComponent],
        spline_components: Sequence[VarianceComponent],
    ) -> PosteriorEstimate:
        fitter = self.fitter
        max_base_count = int(BASE_COMPONENT_FRACTION * fitter.max_term_count)
        max_spline_count = int(SPLINE_COMPONENT_FRACTION * fitter.max_term_count)
        estimate = fitter.fit_null_model()
        variances = self._select_components(estimate, base_components, max_base_count)

        # Dispersions, and the screening of splines, need the residuals of the parametric fit.
        has_groups = fitter.problem.design.group_ids is not None
        if has_groups or len(spline_components) > max_spline_count:
            estimate = fitter.refine_estimate(
                estimate, variances, update_counts=(1, 1), should_finalize=False
            )
            variances = dict(estimate.prior_variances)
            fitter.estimate_dispersions(estimate)

        variances |= self._select_components(estimate, spline_components, max_spline_count)
        estimate = fitter.refine_estimate(
            estimate,
            variances,
            update_counts=(1, 2),
            max_basis_size=INITIAL_SPLINE_BASIS_SIZE,
            should_finalize=False,
        )
        if spline_components:
            estimate = fitter.refine_estimate(
                estimate, estimate.prior_variances, update_counts=(2,), should_finalize=False
            )
            estimate = _warp_random_walks(estimate)
        return fitter.refine_estimate(estimate, estimate.prior_variances, update_counts=(2,))

    def _select_components(
        self, estimate: PosteriorEstimate, components: Sequence[VarianceComponent], max_count: int
    ) -> dict[VarianceComponent, float]:
        """Return the initial variances of the `max_count` components with the largest gains."""
        if len(components) > max_count:
            residuals = self.fitter.compute_residuals(estimate)
            gains = np.fromiter(iter_component_gains(components, residuals), float)
            best_indices = np.argsort(-gains, kind="stable")[:max_count]
            components = [components[index] for index in best_indices]
        return {component: INITIAL_PRIOR_VARIANCES[component.kind] for component in components}

    @cached_property
    def _marginal_bases(self) -> list[MarginalBasis]:
        """Each variable's margin, warped by its main effect. All fits share the unwarped ones."""
        main_effects = _compute_main_effects(self.main_effects_estimate)
        shared_margins = self.fitter.problem.design.memo.get_or_compute(
            MarginalBasis, lambda: list(map(MarginalBasis.from_variable, self.variables))
        )
        return [
            MarginalBasis.from_variable(variable, main_effects[variable], WARP_FRACTION)
            if variable in main_effects
            else shared_margin
            for variable, shared_margin in zip(self.variables, shared_margins, strict=True)
        ]

    @cached_property
    def _variable_indices(self) -> dict[GridVariable, int]:
        return {variable: index for index, variable in enumerate(self.variables)}

    def _get_variable_indices(self, component: VarianceComponent) -> list[int]:
        return [self._variable_indices[variable] for variable in component.variables]

    def get_interaction_variances(self, estimate: PosteriorEstimate) -> dict[VariablePair, float]:
        """Return the prior variance of each interaction in `estimate`."""
        variances = {}
        for component in estimate.interactions:
            first, second = self._get_variable_indices(component)
            variances[first, second] = estimate.prior_variances[component]
        return variances

    def fit_interactions(self, pair_variances: Mapping[VariablePair, float]) -> PosteriorEstimate:
        """Fit the main effects and exactly these interactions, from the given initial variances."""
        return self._extend_estimate(self.main_effects_estimate, pair_variances, (1, 2))

    def add_interactions(
        self, estimate: PosteriorEstimate, min_gain: float, max_interaction_count: int
    ) -> PosteriorEstimate:
        """Add the interactions whose conditional gain exceeds `min_gain`, and refit.

        Args:
            estimate: The current fit. It is returned if nothing is added.
            min_gain: The threshold on the gain in log marginal likelihood.
            max_interaction_count: The limit on the total, including those in `estimate`.
        """
        max_added_count = max_interaction_count - len(estimate.interactions)
        if max_added_count <= 0:
            return estimate
        if self.fitter.is_softmax:  # gains sum over K logits, which have K - 1 differences
            min_gain /= 1 - 1 / len(estimate.coefficients)
        screened_gains = {
            pair: gain
            for pair, gain in self._screen_interactions_cached(estimate).items()
            if gain.log_bayes_factor > CANDIDATE_GAIN_FRACTION * min_gain
        }
        pair_variances = self._select_pairs(estimate, screened_gains, min_gain, max_added_count)
        if not pair_variances:
            return estimate
        return self._extend_estimate(estimate, pair_variances, (1,))

    def _extend_estimate(
        self,
        estimate: PosteriorEstimate,
        pair_variances: Mapping[VariablePair, float],
        initial_update_counts: Sequence[int],
    ) -> PosteriorEstimate:
        """Add interactions to `estimate`, and fit first with limited bases and then without."""
        margins = self._marginal_bases
        variances = dict(estimate.prior_variances)
        for (first, second), variance in pair_variances.items():
            variances[build_interaction_component(margins[first], margins[second])] = variance
        estimate = self.fitter.refine_estimate(
            estimate,
            variances,
            initial_update_counts,
            max_basis_size=INITIAL_INTERACTION_BASIS_SIZE,
            should_finalize=False,
        )
        return self.fitter.refine_estimate(estimate, estimate.prior_variances, update_counts=(2,))

    def prune_interactions(
        self, estimate: PosteriorEstimate, uses_all_rows: bool = False
    ) -> PosteriorEstimate:
        """Remove the interactions whose fitted gain is below `WEAK_GAIN_THRESHOLD`, and refit.

        An interaction can seem useful only because a strong one was missing, or only on the search
        rows. So this prunes if `estimate` has a strong interaction, or if it `uses_all_rows`.
        """
        gains = estimate.log_bayes_factors
        if not uses_all_rows and max(gains.values(), default=0) < STRONG_GAIN_THRESHOLD:
            return estimate
        weak_interactions = {
            component for component, gain in gains.items() if gain < WEAK_GAIN_THRESHOLD
        }
        if not weak_interactions:
            return estimate
        variances = {
            component: variance
            for component, variance in estimate.prior_variances.items()
            if component not in weak_interactions
        }
        update_counts = (0,) if uses_all_rows else (1,)
        return self.fitter.refine_estimate(
            estimate, variances, update_counts, uses_all_rows=uses_all_rows
        )

    def _screen_interactions(
        self, estimate: PosteriorEstimate
    ) -> dict[VariablePair, LikelihoodGain]:
        """Return the best pairs that are not in `estimate`, by descending marginal gain."""
        squared_effect_sizes = np.zeros(len(self.variables))
        for component, coefficients in estimate.coefficients_by_component.items():
            squared_size = np.sum(coefficients**2) / component.repeat_count
            squared_effect_sizes[self._get_variable_indices(component)] += squared_size
        gains, variances = compute_interaction_gains(
            self._marginal_bases,
            np.sqrt(squared_effect_sizes),
            self.fitter.compute_residuals(estimate),
            np.array(list(self.fitter.dispersions.values())),
        )
        for first, second in self.get_interaction_variances(estimate):
            gains[first, second] = gains[second, first] = 0

        pairs = np.argwhere(gains > 0)
        order = np.argsort(-gains[pairs[:, 0], pairs[:, 1]], kind="stable")
        max_pair_count = int(SCREENED_PAIR_FRACTION * self.fitter.max_term_count)
        return {
            (first, second): LikelihoodGain(gains[first, second], variances[first, second])
            for first, second in pairs[order[:max_pair_count]].tolist()
        }

    def _select_pairs(
        self,
        estimate: PosteriorEstimate,
        screened_gains: Mapping[VariablePair, LikelihoodGain],
        min_gain: float,
        max_count: int,
    ) -> dict[VariablePair, float]:
        """Select up to `max_count` pairs whose gain exceeds `min_gain`, with their variances.

        A gain is conditional on the dense terms of `estimate` and on the pairs selected before it.
        Random slopes have too many terms for that, so their screened gain is used.
        """
        selected: list[tuple[VariablePair, LikelihoodGain]] = []
        candidates: dict[VariablePair, VarianceComponent] = {}
        term_budget = CANDIDATE_TERM_FRACTION * self.fitter.max_term_count
        for pair, gain in screened_gains.items():
            first, second = (self._marginal_bases[index] for index in pair)
            if get_level_variable(first.variable, second.variable):
                if gain.log_bayes_factor > min_gain:
                    selected.append((pair, gain))
            elif term_budget > 0:
                candidates[pair] = build_tensor_product(
                    first.principal_functions, second.principal_functions, MAX_TERMS_PER_CANDIDATE
                )
                term_budget -= candidates[pair].max_basis_size

        if candidates:
            pairs = list(candidates)
            components = list(candidates.values())
            information, score = self._compute_conditional_statistics(estimate, components)
            priors = [
                CandidatePrior(component.relative_variances, self.fitter.get_dispersion(component))
                for component in components
            ]
            selections = select_candidates_greedily(information, score, priors, min_gain)
            for index, gain in itertools.islice(selections, max_count):
                selected.append((pairs[index], gain))

        selected.sort(key=lambda selection: -selection[1].log_bayes_factor)
        return {pair: float(gain.prior_variance) for pair, gain in selected[:max_count]}

    def _compute_conditional_statistics(
        self, estimate: PosteriorEstimate, candidates: Sequence[VarianceComponent]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the information and score of `candidates`, given the dense terms of `estimate`.

        With m the model's terms and c the candidates', the information is the Schur complement

            H_cc - H_cm (H_mm + Lambda_m)^-1 H_mc.

        The score needs no such correction, because `estimate` is at its mode.

        Returns:
            The information, (output_count, term_count, term_count), and the score,
            (output_count, term_count), of the candidates' terms.
        """
        residuals = self.fitter.compute_residuals(estimate)
        basis_sizes = {
            component: basis_size
            for component, basis_size, _ in estimate.layout.iter_components()
            if not component.level_variable
        }
        basis_sizes |= {candidate: candidate.max_basis_size for candidate in candidates}
        layout = TermLayout.from_basis_sizes(basis_sizes)
        basis_matrix = BasisMatrix.from_layout(layout, residuals.row_indices)
        blocks = InformationMatrix.from_basis_matrix(
            basis_matrix, residuals.hessian_diagonal, layout.term_count
        ).dense_blocks

        model_terms = slice(estimate.layout.dense_term_count)
        candidate_terms = slice(model_terms.stop, None)
        model_information = InformationMatrix(
            dense_blocks=[block[model_terms, model_terms] for block in blocks],
            sparse_diagonal=np.empty((len(blocks), 0)),
        )
        posterior = LaplacePosterior(
            model_information, estimate.prior_precision[model_terms], is_softmax=False
        )
        schur_complements = []
        for block, factor in zip(blocks, posterior.inverse_cholesky_factors, strict=True):
            whitened = factor @ block[model_terms, candidate_terms]
            schur_complements.append(
                block[candidate_terms, candidate_terms] - whitened.T @ whitened
            )
        score = basis_matrix.transpose_matvec(residuals.negative_gradient)[:, candidate_terms]
        return np.array(schur_complements), score


def _warp_random_walks(estimate: PosteriorEstimate) -> PosteriorEstimate:
    """Concentrate each random walk's variance where its main effect changes, to allow jumps.

    Returns:
        A warm start for `refine_estimate`. Its layout, coefficients and prior variances refer to
        the warped components, and its other fields are those of `estimate`.
    """
    main_effects = _compute_main_effects(estimate)
    basis_sizes = {}
    variances = {}
    coefficient_blocks = [estimate.coefficients[:, :1]]
    for component, basis_size, term_slice in estimate.layout.iter_components():
        variable = component.variables[0]
        variance = estimate.prior_variances[component]
        coefficients = estimate.coefficients[:, term_slice]
        if (
            component.kind is ComponentKind.RANDOM_WALK
            and estimate.effective_dof[component] > WARP_DOF_THRESHOLD
            and not variable.monotonic_direction
        ):
            node_values = component.build_grid(coefficients).node_values
            positions = compute_knot_positions(variable, main_effects[variable], WARP_FRACTION)
            component = build_random_walk_component(variable, positions)
            basis_size = component.max_basis_size
            # The new functions are orthonormal under the node mass, so this is a projection.
            coefficients = (node_values * variable.node_mass) @ component.factors[0].node_values.T
        basis_sizes[component] = basis_size
        variances[component] = variance
        coefficient_blocks.append(coefficients)
    return replace(
        estimate,
        layout=TermLayout.from_basis_sizes(basis_sizes),
        coefficients=np.hstack(coefficient_blocks),
        prior_variances=variances,
    )


def _compute_main_effects(estimate: PosteriorEstimate) -> dict[GridVariable, np.ndarray]:
    """Return the effect of each variable with knots, (output_count, node_count).

    `estimate` must have no interactions.
    """
    main_effects: dict[GridVariable, np.ndarray] = {}
    for component, coefficients in estimate.coefficients_by_component.items():
        variable = component.variables[0]
        if variable.axis.knots:
            node_values = component.build_grid(coefficients).node_values
            main_effects[variable] = main_effects.get(variable, 0) + node_values
    return main_effects
