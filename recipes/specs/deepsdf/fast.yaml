description: A small decoder that learns a folder of meshes in minutes on a laptop.
prepared_samples: 150000
steps: 10000
batch_size: 16
samples_per_shape: 256
code_length: 96
code_init_std: 0.1
code_weight: 1e-3
warp: 0.06
clamp_prediction: false
decoder:
  dims: [224, 224, 224, 128]
  latent_in: [1, 2, 3]
  norm_layers: []
  dropout: []
decoder_lr: {kind: cosine, initial: 3e-3, final: 1e-5}
code_lr: {kind: cosine, initial: 3e-3, final: 1e-5}
fit: {steps: 600, samples: 1000, lr: 0.015, squared: true, start: nearest}
resolution: 128
