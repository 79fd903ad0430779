description: Gaussian splats at twice the size, for a laptop and a quarter of an hour
steps: 3000
batch_size: 1
max_image_side: 960
random_background: true
depth_weight: 0.8
lr: {kind: cosine, initial: 2e-2, final: 6e-4}
splats:
  budget: 300000
  grow_every: 50
  degrees_from: [0.3, 0.3]
  rough_until: 0.9
  coarse_until: [0.15, 0.5]
  dropout: 0.1
  ssim_weight: 0.3
  normal_weight: 0.02
  distortion_weight: 0.2
  opacity_weight: 0.025
  rates: {positions: 0.03, harmonics: 0.1, cameras: 0.1}
checkpoint_every: 500
aligned_scores: true
resolution: 320
