description: The fast grid, for a laptop
model: grid
steps: 2500
batch_size: 2048
max_image_side: 480
random_background: true
distortion_weight: 0.005
fade_in_steps: 1000
roughness_weight: 0.005
lr: {kind: cosine, initial: 1e-2, final: 2e-4}
checkpoint_every: 1000
