# Unbalanced transport: each reference point moves, and also grows or shrinks.
model:
  reference: barycenter
  size: 70
  reach: 1.0
data:
  dataset: MNIST
  root: data
  batch_size: 1024
trainer:
  max_epochs: 10
