"""The rows of a solve's ``state``, each a vector over the reference."""

STATE_ROWS = 11
# The reference's own. It wants its weights, unless the transport is unbalanced.
WEIGHT, LOG_WEIGHT, START, WANTED = range(4)
POTENTIAL, SHIFT, STEP, RESIDUAL, CHANGE, TRIAL, METRIC = range(4, STATE_ROWS)
