"""The arguments and memory layouts that the kernels share with their callers."""

from typing import NamedTuple

import numpy as np

LANES = 16  # neurons or pairs in one SIMD vector
# t = e^ℓ − 1 is a finite float up to this ℓ. Only runs without decay go further, at rate 0.
MAX_LOG_TIME = 700.0

# A neuron is dead if its centred squared norm is below this fraction, which rounding can leave.
MIN_CENTRED_FRACTION = 1e-28

# Columns of a Runge–Kutta–Chebyshev tableau. Row j gives stage Y_j from the first five.
RKC_START = 0  # Y_0
RKC_START_SLOPE = 1  # h F_0
RKC_RECENT_STAGES = 2  # Y_{j−1} and Y_{j−2}; stage i is in column RKC_RECENT_STAGES + i % 2
RKC_LATEST_SLOPE = 4  # h F_{j−1}
RKC_TERM_COUNT = 5
RKC_NODE = 5  # c, such that Y_j approximates y(t + ch)
RKC_QUADRATURE_WEIGHT = 6  # of h F_j in Y_s − Y_0
RKC_ERROR_WEIGHT = 7  # of Y_j in the error estimate
RKC_COLUMN_COUNT = 8

# Rows of `FieldParameters.neurons`.
NEURON_LOG_SCALE = 0  # ln s at the reference time
NEURON_SCALE_RATE = 1  # d ln s / dt
NEURON_DAMPING = 2  # the multiple of the neuron's state that is subtracted from its field
NEURON_COUNT = 3  # how many equal neurons it represents
NEURON_PARAMETER_COUNT = 4


class ModelParameters(NamedTuple):
    """The activity is ReLU's if `smoothing_width` ≥ 0, and otherwise uv or (u + v)²."""

    order: int
    is_bilinear: bool
    smoothing_width: float
    logit_scale: float


class FieldParameters(NamedTuple):
    """The gradient flow or its asymptotic form, for a batch of runs.

    In both, the network sees each neuron of the state multiplied by a factor s(t). For logits of
    degree p, the field is a multiple of s^(p − 2) times the state's gradient, less a damping term.
    """

    model: ModelParameters
    answer_index: np.ndarray  # (pairs,): the position of each correct logit in the packed logits
    degree: float
    is_asymptotic: bool
    has_decay: bool
    gradient_factor: float
    reference_time: np.ndarray  # (runs,): ln(1 + t) at which NEURON_LOG_SCALE holds
    offset_rate: np.ndarray  # (runs,): `logit_offset` is multiplied by e^(p · offset_rate · σ)
    neurons: np.ndarray  # (runs, NEURON_PARAMETER_COUNT, width)
    log_mask: np.ndarray  # (runs or 1, pairs): 0 for a training pair and −∞ for the others
    logit_offset: np.ndarray  # (runs or 0, n, pairs): the slow partition's logits


SCRATCH_ROWS = 9  # of packed weights, which the steppers' kernels need

# Columns of a frame's scalars. The n overlaps of `measures.spectrum` follow them.
FRAME_LOG_LOSS = 0
FRAME_MARGIN = 1
FRAME_ACCURACY = 2
FRAME_TEST_COLUMNS = 3  # the same three on the test pairs
FRAME_ENERGY = 6
FRAME_MAX_NORM = 7
FRAME_NORM_POWER_SUM = 8  # Σ count · norm^degree
FRAME_OVERLAPS = 9


class MetricParameters(NamedTuple):
    """What a frame's variables depend on, besides the weights."""

    model: ModelParameters
    answer_index: np.ndarray  # see `FieldParameters`
    degree: float
    penalty: float
    basis: np.ndarray  # (n − 1, n): orthonormal, and ordered by class
    basis_class: np.ndarray  # (n − 1,): the class of each of its rows
    quotient_index: np.ndarray  # (pairs, n): the element abc⁻¹
    log_masks: np.ndarray  # (runs or 1, splits, pairs): of the training and any test pairs
    counts: np.ndarray  # (runs or 1, m)
