description: Classic NeRF as nerf-pytorch trains it on Blender's scenes
model: nerf
steps: 200000
batch_size: 1024
rays_from: one_view
precrop_steps: 499
pixel_center: 0
loss: [Color_L2, CoarseColor_L2]
lr: {kind: exponential, unit: step, initial: 5e-4, factor: 0.1, interval: 500000}
snapshot_every: 50000
eval_every: 10000
