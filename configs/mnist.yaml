# All ten digits: one 70-point Gaussian reference and a logistic head.
model:
  reference: gaussian
  size: 70
data:
  dataset: MNIST
  root: data
  batch_size: 1024
trainer:
  max_epochs: 10
