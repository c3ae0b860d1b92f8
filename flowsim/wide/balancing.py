"""Translate the neurons of a sample so that the sampling noise in their logits cancels.

The logits of m random neurons are a function of the conjugacy class of abc⁻¹, up to noise of size
√m. Those of N weighted neurons have noise of size m/√N. The flow cancels that noise with a residual
that is not invariant either, which makes the fastest blocks blow up early and so lowers ν.

For group elements g, h and k, the *translation*

    u(a) → u(g a h),   v(b) → v(h⁻¹ b k),   w(c) → w(g c k)

preserves a neuron's law, its shares, and its flow under an invariant residual. It only permutes the
noise that the neuron adds to the logits. So each pair of neurons may take the translation that
minimises the total noise, and coordinate descent over the pairs chooses them.

The noise S is measured as ⟨S, K⁻¹S⟩, where K is the tangent kernel of standard normal neurons. That
is the squared displacement of the weights that cancels S. Up to a factor, K⁻¹ removes the mean over
c, keeps the component that depends on all of a, b and c, and scales by about 2/n the components
that do not depend on a or on b.
"""

import numpy as np

from flowsim.groups import Group

# The noise falls by only about a tenth in a further pass of the coordinate descent.
_PASS_COUNT = 4
_MARGINAL_WEIGHT = 2  # n times the factor of K⁻¹ on the components that lack a or b


def translate_neurons(weights: np.ndarray, elements: np.ndarray, group: Group) -> np.ndarray:
    """Translate each neuron of `weights` (3, m, n) by its `elements` (3, m) of `group`: g, h, k."""
    g, h, k = elements[..., None]
    table = group.table
    x = np.arange(group.order)
    factors = (g, h), (group.inverses[h], k), (g, k)
    index = np.array([table[table[left, x], right] for left, right in factors])
    return np.take_along_axis(weights, index, axis=2)


def balance_pairs(
    initial_weights: np.ndarray,
    predicted_weights: np.ndarray,
    counts: np.ndarray,
    group: Group,
    random: np.random.RandomState,
) -> tuple[np.ndarray, np.ndarray]:
    """Translate pairs of neurons until their logits have no more noise than the full network's.

    Args:
        initial_weights: (3, pairs, 2, n), at t = 0.
        predicted_weights: (3, pairs, 2, n), at the time at which the noise is to cancel.
        counts: (pairs,): how many pairs each represents. Those with count 1 are not translated,
            since the full network has their noise too.
        group: The group of order n.
        random: The source of the candidates for h.

    Returns:
        The translated `initial_weights`, and the imbalance (classes,): the noise that is left in
        each class's component of the logits, over its expected value without translations.
    """
    initial_weights = initial_weights.copy()
    predicted_weights = predicted_weights.astype(np.float32)  # which is twice as fast
    scale = _MARGINAL_WEIGHT / group.order
    weighted_pairs = np.flatnonzero(counts > 1)
    gradient = np.zeros((group.order,) * 3)  # K⁻¹S
    pair_variances = np.zeros((len(counts), len(group.ranks)))
    for pair in weighted_pairs:
        term = _precondition_logits(predicted_weights[:, pair], scale)
        pair_variances[pair] = _measure_noise(term, scale, group)
        gradient += counts[pair] * term
    gradient = _remove_invariant_part(gradient, group).astype(np.float32)
    sample_variances = np.square(counts, dtype=float)[:, None] * pair_variances
    network_variance = (counts @ pair_variances).sum()
    variance = _measure_noise(gradient, scale, group).sum()
    largest_first = np.argsort(-sample_variances.sum(axis=1))[: len(weighted_pairs)]
    for pair in np.tile(largest_first, _PASS_COUNT):
        if variance <= network_variance:
            break
        predicted = predicted_weights[:, pair]
        count = float(counts[pair])
        term = _precondition_logits(predicted, scale)
        gradient -= count * term
        elements, change = _find_translation(predicted, gradient, group, random)
        if change < 0:
            variance += 2 * count * float(change)
            for weights in (initial_weights[:, pair], predicted):
                weights[:] = translate_neurons(weights, elements[:, None], group)
            term = _precondition_logits(predicted, scale)
        gradient += count * term
    imbalance = _measure_noise(gradient, scale, group) / (sample_variances.sum(axis=0) + 1e-300)
    return initial_weights, imbalance


def _scale_marginals(tensor: np.ndarray, scale: float) -> np.ndarray:
    """Multiply by `scale` the components of `tensor` (n, n, ...) that lack a or b, or both."""
    n = len(tensor)
    without_b = tensor.sum(axis=1, keepdims=True) * ((scale - 1) / n)
    without_a = tensor.sum(axis=0) * ((scale - 1) / n)
    return tensor + without_b + (without_a - without_a.sum(axis=0) / n)


def _precondition_logits(weights: np.ndarray, scale: float) -> np.ndarray:
    """Return K⁻¹f (n, n, n) for the logits f of `weights` (3, m, n)."""
    u, v, w = weights
    n = w.shape[1]
    activations = _scale_marginals(np.square(u.T[:, None] + v.T), scale)
    centred = w - w.sum(axis=1, keepdims=True) / n
    return (activations.reshape(n * n, -1) @ centred).reshape(n, n, n)


def _remove_invariant_part(logits: np.ndarray, group: Group) -> np.ndarray:
    """Project out of `logits` (n, n, n) each class's character of abc⁻¹."""
    quotients = group.table[group.table[:, :, None], group.inverses]
    means = np.bincount(quotients.ravel(), logits.ravel()) / group.order**2
    characters = group.characters / np.linalg.norm(group.characters, axis=1, keepdims=True)
    return logits - (characters @ means @ characters)[quotients]


def _measure_noise(gradient: np.ndarray, scale: float, group: Group) -> np.ndarray:
    """Return ⟨S, K⁻¹S⟩ (classes,) for `gradient` = K⁻¹S (n, n, n), split by the class along c."""
    coefficients = gradient.astype(float) @ group.basis.T
    terms = np.einsum("abc,abc->c", coefficients, _scale_marginals(coefficients, 1 / scale))
    return np.add.reduceat(terms, np.cumsum(group.ranks) - group.ranks)


def _find_translation(
    weights: np.ndarray, gradient: np.ndarray, group: Group, random: np.random.RandomState
) -> tuple[np.ndarray, float]:
    """Minimise ⟨`gradient`, f⟩ over g and k, for a random h, where f is the logits of `weights`.

    Return (g, h, k) and the change of that inner product. All n² candidates together cost O(n⁴).
    """
    u, v, w = weights
    n = group.order
    table = group.table
    h = random.randint(n)
    u_candidates = u.take(table[table, h], axis=1)  # neuron, g, a
    v_candidates = v.take(table[table[group.inverses[h]]].T, axis=1)  # neuron, k, b
    w_candidates = w.take(table, axis=1).take(table, axis=1)  # neuron, g, c, k
    contracted = (u_candidates @ gradient.reshape(n, -1)).reshape(-1, n, n, n)
    terms = (2 * v_candidates)[:, None] @ contracted
    terms += (np.square(u_candidates) @ gradient.sum(axis=1))[:, :, None]
    terms += (np.square(v_candidates) @ gradient.sum(axis=0))[:, None]
    overlaps = np.einsum("igkc,igck->gk", terms, w_candidates)
    g, k = divmod(overlaps.argmin(), n)
    activations = np.square(u[:, :, None] + v[:, None]).reshape(-1, n * n)
    return np.array([g, h, k]), overlaps[g, k] - np.vdot(activations @ gradient.reshape(-1, n), w)
