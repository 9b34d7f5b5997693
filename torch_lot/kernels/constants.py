"""Constants that the torch, Numba and Triton implementations of entropic transport share.

Distances are in standardized units, and steps of a potential are in units of epsilon.
"""

TINY = 1e-30  # added to a divisor, so that 0 / 0 is 0 in float32 and float64
FLOAT32_EPSILON = 2.0**-23
FLOAT64_EPSILON = 2.0**-52

# The blur. A learned one is `blur * exp(BLUR_CHANGE_RATE * blur_change)`, clamped to the range.
BLUR_RANGE = 1e-6, 1e6
BLUR_CHANGE_RATE = 5.0

# Standardization.
DEGENERATE_SCALE = 1e-6  # the scale of a measure whose points all coincide
ZERO_RADIUS = 1e-6  # a smaller radius counts as 0, where the norm is not differentiable
BULK_FRACTION = 0.9  # an outlier is over OUTLIER_RADIUS_RATIO times further from the center...
OUTLIER_RADIUS_RATIO = 100.0  # ...than the nearest BULK_FRACTION of the mass
OUTLIER_TRIM_ROUNDS = 4  # each round excludes the outliers of one more order of magnitude
# Outliers balance the bulk about the mean. So the largest radius exceeds OUTLIER_MIN_RADIUS, and
# the bulk lies within BULK_CENTER_OFFSET plus BULK_WIDTH_FACTOR times the largest radius.
OUTLIER_MIN_RADIUS = 4.0
BULK_CENTER_OFFSET = 0.6
BULK_WIDTH_FACTOR = 2.2 / OUTLIER_RADIUS_RATIO
MAX_RADIUS_GAP_BITS = 10  # a larger gap between log2 radii is compressed by a power of two
MAX_UNCOMPRESSED_RADIUS = 2.0**MAX_RADIUS_GAP_BITS

# Epsilon scaling. It starts at INITIAL_EPSILON_FACTOR times the product of the two variances,
# times LOW_DIMENSION_LIMIT / dim if that is smaller than 1.
INITIAL_EPSILON_FACTOR = 0.02
LOW_DIMENSION_LIMIT = 8
EPSILON_DECAY_FACTOR = 4.0  # the ratio of the epsilons of consecutive stages
STAGE_TOLERANCE = 0.1  # the L1 marginal error that ends an early stage
LINEAR_POTENTIAL_RADIUS = 4.0  # beyond this radius the initial potential grows linearly

# The semi-dual ascent.
INITIAL_TRUST_RADIUS = 3.0
OVERSHOOT_RATIO = 2.0  # backtrack if the directional derivative ends below -this times its start
BACKTRACK_DECAY_ITERATIONS = 50.0  # OVERSHOOT_RATIO is halved by then, which breaks any cycle
CURVATURE_DAMPING = 1e-5  # the curvature assumed on a plateau, over the reference weights
ABSORPTION_THRESHOLD = 18.0  # the largest log scaling at which flushed Gibbs entries are negligible

# The stopping rule.
MAP_ERROR_FACTOR = 10.0  # times tol: the bound on a map's error, in RMS radii
NEGLIGIBLE_WEIGHT_FACTOR = 1e-3  # of the mean weight: lighter points do not tighten the tolerance
UNMATCHED_MASS_FACTOR = 1e-3  # times the tolerance: the heaviest point that may receive no mass
TOLERANCE_FLOOR_FACTOR = 100.0  # times machine epsilon: the least tolerance, unless tol is less
MAX_FLOAT32_LOGIT = 3e4  # float32 rounds a larger logit by over 0.002
NEWTON_RESERVED_ITERATIONS = 2000  # of max_iter, if that is at least five times as large

# The backward pass.
BACKWARD_TOLERANCE_FACTOR = 0.01  # times tol: gradients are more sensitive to marginals than maps
FALLBACK_ERROR_FACTOR = 5.0  # times tol: a larger error estimate needs float64 and Newton steps
MARGINAL_ROUNDING_FACTOR = 10.0  # times machine epsilon: the assumed relative error of a marginal
EDGE_ERROR_FACTOR = 10.0  # a gradient's relative error, per marginal error over total edge weight
MAX_DIFFERENTIABLE_RADIUS = 1e20  # the rounding of a further point exceeds the others' gradients
# Times the reference weights, the ridge removes the Laplacian's null space.
FLOAT32_RIDGE = 1e-8
FLOAT64_RIDGE = 1e-15

# Newton refinement, in float64.
WEIGHT_PERTURBATION = 1e-10  # relative; it makes edges that float64 cannot resolve carry mass
MAX_LOG_PLAN_GROWTH = 1.5  # of an entry in one step; below 1.79, every step increases the dual
NEWTON_STEP_TOLERANCE = 3e-3  # the error that remains after such a step is about its square
PLATEAU_STEP_LENGTH = 1e3  # a safe step of this length means that a component has no edges
MAX_NEWTON_STEPS = 1000
