"""The joint prior of one fit's coefficients, and MacKay's update of its variances.

Term t of component c has the prior precision

    Lambda_tt = phi_c / (tau_c rho_t),

with tau_c the component's variance, rho_t the term's relative variance (see `design.priors`) and
phi_c the component's dispersion. Multiplying the precision by phi_c gives the same mode as dividing
the log likelihood by it, and allows each component a different value.
"""

from collections.abc import Callable, Mapping

import numpy as np

from logitlab.design.priors import ComponentKind, VarianceComponent
from logitlab.solver.basis_matrix import TermLayout
from logitlab.solver.laplace import InformationMatrix, LaplaceIterate, LaplacePosterior

INTERCEPT_VARIANCE = 100.0  # fixed, and weak on the logit scale
MIN_VARIANCE = 1e-9
MAX_VARIANCE = 1e4
# If all rows with a missing value have one class, the update would raise the variance of their
# indicator without bound, and give odds that no sample size supports.
MAX_MISSING_VARIANCE = 25.0
ACTIVE_BOUND_PRECISION = 1e9  # holds a coefficient at 0 while its sign constraint is active
# The degrees of freedom at the pooled variance that each component gets while the typical variance
# of its kind is estimated. They keep the logarithm finite for a component that is shrunk to 0.
POOLED_DOF = 0.1
MIN_TOTAL_DOF = 1e-9  # avoids dividing by 0


class GaussianPrior:
    """Independent zero-mean Gaussian priors on the terms of a layout.

    Component 0 is the intercept, and component i + 1 is `layout.components[i]`.

    Attributes:
        variances: tau, (1 + component_count,).
        dispersions: phi, (1 + component_count,).
        component_kinds: Each component's kind, which is "" for the intercept.
        component_indices: The component of each term, (term_count,).
        relative_variances: rho, (term_count,).
        sign_constraints: The required sign of each coefficient, or 0, (term_count,).
    """

    def __init__(
        self,
        layout: TermLayout,
        variances: Mapping[VarianceComponent, float],
        get_dispersion: Callable[[VarianceComponent], float],
        is_softmax: bool,
    ) -> None:
        components = layout.components
        self.is_softmax = is_softmax
        self.variances = np.array(
            [INTERCEPT_VARIANCE, *(variances[component] for component in components)]
        )
        self.dispersions = np.array([1, *map(get_dispersion, components)])
        self.component_kinds = np.array(["", *(component.kind for component in components)])

        self.component_indices = np.zeros(layout.term_count, int)
        self.relative_variances = np.ones(layout.term_count)
        self.sign_constraints = np.zeros(layout.term_count)
        for index, (component, basis_size, term_slice) in enumerate(layout.iter_components(), 1):
            self.component_indices[term_slice] = index
            self.relative_variances[term_slice] = np.repeat(
                component.relative_variances[:basis_size], component.repeat_count
            )
            self.sign_constraints[term_slice] = np.repeat(
                component.sign_constraints[:basis_size], component.repeat_count
            )

    def append_fixed_terms(self, precision: np.ndarray) -> None:
        """Append unconstrained terms of the given `precision` to component 0, which is fixed."""
        relative_variances = 1 / (INTERCEPT_VARIANCE * precision)
        self.relative_variances = np.r_[self.relative_variances, relative_variances]
        self.component_indices = np.pad(self.component_indices, (0, len(precision)))
        self.sign_constraints = np.pad(self.sign_constraints, (0, len(precision)))

    def compute_posterior(
        self, information: InformationMatrix, iterate: LaplaceIterate
    ) -> LaplacePosterior:
        """Compute the posterior, fixing at 0 the terms whose sign constraints are active."""
        component_precision = self.dispersions / self.variances
        precision = component_precision[self.component_indices] / self.relative_variances
        posterior = LaplacePosterior(information, precision, self.is_softmax)
        if not self.sign_constraints.any():
            return posterior
        active_indices = posterior.find_active_constraints(iterate, self.sign_constraints)
        if not len(active_indices):
            return posterior
        precision[active_indices] = ACTIVE_BOUND_PRECISION
        return LaplacePosterior(information, precision, self.is_softmax)

    def compute_effective_dof(self, posterior: LaplacePosterior) -> np.ndarray:
        """Compute each component's effective degrees of freedom, (1 + component_count,)."""
        return np.bincount(self.component_indices, posterior.effective_dof)

    def update_variances(self, coefficients: np.ndarray, posterior: LaplacePosterior) -> None:
        """Apply one fixed-point step toward the variances that maximize the marginal likelihood.

        Let S_c be the sum of beta_t^2 / rho_t over a component's terms and outputs, and gamma_c its
        effective degrees of freedom. MacKay's update is tau_c = S_c / gamma_c. Here each component
        gets one more degree of freedom at the typical variance tau_0 of its kind:

            tau_c = (S_c + tau_0) / (gamma_c + 1).

        Args:
            coefficients: The posterior mode, (output_count, term_count).
            posterior: The posterior under the current variances.
        """
        term_squares = np.square(coefficients).sum(axis=0) / self.relative_variances
        component_squares = np.bincount(self.component_indices, term_squares)
        component_dof = self.compute_effective_dof(posterior)
        for kind in np.unique(self.component_kinds[1:]):
            has_kind = self.component_kinds == kind
            squares = component_squares[has_kind]
            dof = component_dof[has_kind]
            variances = (squares + _estimate_typical_variance(squares, dof)) / (dof + 1)
            max_variance = MAX_MISSING_VARIANCE if kind == ComponentKind.MISSING else MAX_VARIANCE
            self.variances[has_kind] = np.clip(variances, MIN_VARIANCE, max_variance)


def _estimate_typical_variance(squares: np.ndarray, dof: np.ndarray) -> float:
    """Return tau_0, the geometric mean of one kind's S_c / gamma_c, weighted by gamma_c + 1.

    Each ratio is first shrunk by `POOLED_DOF` toward the pooled variance, sum(S) / sum(gamma).
    """
    pooled_variance = max(squares.sum() / max(dof.sum(), MIN_TOTAL_DOF), MIN_VARIANCE)
    log_variances = np.log((squares + POOLED_DOF * pooled_variance) / (dof + POOLED_DOF))
    return np.exp(np.average(log_variances, weights=dof + 1))
