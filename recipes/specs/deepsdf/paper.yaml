description: DeepSDF as published (Park et al. 2019). It needs a GPU, and `data`.
epochs: 2001
batch_size: 64
samples_per_shape: 16384
code_length: 256
code_bound: 1.0
code_weight: 1e-4
clamp_distance: 0.1
decoder:
  dims: [512, 512, 512, 512, 512, 512, 512, 512]
  latent_in: [4]
  norm_layers: [0, 1, 2, 3, 4, 5, 6, 7]
  dropout: [0, 1, 2, 3, 4, 5, 6, 7]
  dropout_prob: 0.2
decoder_lr: {kind: step, initial: 5e-4, interval: 500, factor: 0.5}
code_lr: {kind: step, initial: 1e-3, interval: 500, factor: 0.5}
fit: {steps: 800, samples: 8000, lr: 5e-3}
scan: {method: original}
checkpoint_every: 10 epochs
snapshot_every: 1000 epochs
snapshots: [100 epochs, 500 epochs]
eval_every: 100 epochs
