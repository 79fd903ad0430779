description: 3D Gaussian splatting with the settings of Kerbl et al. 2023, for a GPU
steps: 30000
batch_size: 1
max_image_side: 1600
background: black  # For the Blender scenes, use white if the table that you compare with did.
fit_exposure: false
measured_depths: false
depth_weight: 0
lr: 1e-3
splats:
  original: {enabled: true, threshold: 2e-4, grow_from: 500, reset_every: 3000, position_decay: 0.01}
  budget: 30000000
  degree: 3
  degrees_from: [0.0333, 0.0666, 0.1]
  grow_until: 0.5
  coarse_until: []
  dropout: 0
  squared_weight: 0
  rates: {positions: 0.16, scales: 5, rotations: 1, opacities: 50, colors: 2.5, harmonics: 0.125}
snapshots: [7000]
lpips: true
