description: A space of generated mushrooms, learnt in a minute.
generated_shapes: 36
test_share: 0.12
prepared_samples: 40000
steps: 2000
batch_size: 16
samples_per_shape: 256
code_length: 16
code_init_std: 0.1
clamp_prediction: false
decoder:
  dims: [96, 96, 96, 96]
  latent_in: [2]
  norm_layers: []
  dropout: []
decoder_lr: {kind: step, unit: step, initial: 3e-3, interval: 400, factor: 0.5}
code_lr: {kind: step, unit: step, initial: 3e-3, interval: 400, factor: 0.5}
eval_every: 1000
eval_resolution: 64
fit: {steps: 200, samples: 2000, lr: 0.01, start: nearest}
resolution: 128
