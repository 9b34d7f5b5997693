# mnist.yaml, solved on the GeomLoss back end.
model:
  reference: gaussian
  size: 70
  backend: geomloss
data:
  dataset: MNIST
  root: data
  batch_size: 1024
trainer:
  max_epochs: 10
