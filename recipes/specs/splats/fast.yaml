description: Gaussian splats, for a laptop
steps: 5000
batch_size: 1
max_image_side: 480
random_background: true
lr: {kind: cosine, initial: 1e-2, final: 3e-4}
checkpoint_every: 500
