# The best that we found on validation images for few labels: the digits' edges, straightened and
# sliced, and the nearest subspace. Set --data.per_class, and --data.seed for other draws.
model:
  edges: true
  align: shear
  reference: sliced
  slices: 64
  quantiles: 12
  head: subspace
data:
  dataset: MNIST
  root: data
  per_class: 16
  batch_size: 256
