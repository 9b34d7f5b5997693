# Moosmueller and Cloninger's setting: 1s against 2s, exact transport from a Gaussian, and LDA.
# Their LDA has no shrinkage: add --model.shrinkage 0.
model:
  reference: gaussian
  size: 70
  blur: 0
  head: lda
data:
  dataset: MNIST
  root: data
  classes: [1, 2]
  per_class: 100
  test_per_class: 100
