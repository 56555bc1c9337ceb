"""The result of one empirical Bayes fit, in the notation of `laplace` and `gaussian_prior`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from logitlab.design.priors import VarianceComponent
from logitlab.design.variables import GridVariable
from logitlab.runtime.grids import Grid
from logitlab.solver.basis_matrix import TermLayout


@dataclass(frozen=True, eq=False)
class PosteriorEstimate:
    """A posterior mode, with the prior variances and the summaries of the posterior there.

    Attributes:
        coefficients: beta, (output_count, term_count). If token coefficients were fitted, they
            follow those of `layout`.
        prior_variances: Each component's tau.
        effective_dof: Each component's effective degrees of freedom.
        prior_precision: The diagonal of Lambda, (term_count,).
        coefficient_tangent: Sigma Lambda beta, which is the derivative of the mode in log s when
            all prior variances are multiplied by s. It has the shape of `coefficients`.
        logits: Those of the fitter's `search_rows`, (output_count, row_count).
        optimality_gap: An estimate of how far the objective is above its minimum.
        log_bayes_factors: What each interaction adds to the log marginal likelihood. Empty unless
            the estimate was finalized.
    """

    layout: TermLayout
    coefficients: np.ndarray
    prior_variances: Mapping[VarianceComponent, float]
    effective_dof: Mapping[VarianceComponent, float]
    prior_precision: np.ndarray
    coefficient_tangent: np.ndarray
    logits: np.ndarray
    optimality_gap: float
    log_bayes_factors: Mapping[VarianceComponent, float]

    @cached_property
    def coefficients_by_component(self) -> dict[VarianceComponent, np.ndarray]:
        return {
            component: self.coefficients[:, term_slice]
            for component, _, term_slice in self.layout.iter_components()
        }

    @property
    def interactions(self) -> list[VarianceComponent]:
        return [component for component in self.prior_variances if component.is_interaction]

    def build_grids(self) -> list[Grid]:
        """Build one grid for each variable and each interaction, summing their components."""
        grids: dict[tuple[GridVariable, ...], Grid] = {}
        for component, coefficients in self.coefficients_by_component.items():
            grid = component.build_grid(coefficients)
            previous_grid = grids.get(component.variables)
            previous_values = previous_grid.node_values if previous_grid else 0
            node_values = grid.node_values + previous_values
            grids[component.variables] = replace(grid, node_values=node_values)
        return list(grids.values())

    def align_coefficients(self, layout: TermLayout) -> np.ndarray:
        """Return the coefficients in another `layout`, as a warm start. New terms are 0."""
        aligned = np.zeros((len(self.coefficients), layout.term_count))
        aligned[:, 0] = self.coefficients[:, 0]
        for component, _, term_slice in layout.iter_components():
            source = self.coefficients_by_component.get(component)
            if source is not None:
                destination = aligned[:, term_slice]
                shared_count = min(source.shape[1], destination.shape[1])
                destination[:, :shared_count] = source[:, :shared_count]
        return aligned
