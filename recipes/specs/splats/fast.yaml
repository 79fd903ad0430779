description: Gaussian splats, for a laptop
batch_size: 1
max_image_side: 480
random_background: true
depth_weight: 0.8
lr: {kind: cosine, initial: 2e-2, final: 6e-4}
splats:
  budget: 120000
  grow_every: 50
  degrees_from: [0.3, 0.3]
  rough_until: 0.9
  dropout: 0.1
  ssim_weight: 0.3
  normal_weight: 0.02
  distortion_weight: 0.2
  opacity_weight: 0.025
  rates: {harmonics: 0.1, cameras: 0.1}
checkpoint_every: 500
aligned_scores: true
resolution: 320
