# The most accurate linear head that we found on the validation split: the digits' edges,
# straightened and sliced, which makes 4,096 features.
model:
  edges: true
  align: shear
  reference: sliced
  slices: 256
  quantiles: 16
  lr: 0.008
  weight_decay: 0.1
data:
  dataset: MNIST
  root: data
  batch_size: 512
trainer:
  max_epochs: 15
