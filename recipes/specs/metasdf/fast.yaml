description: FS-SDF's network for clouds of 300 points, trained with supervision alone in minutes on a laptop.
prepared_samples: 150000
pretrain: 6360
steps: 6360
batch_size: 2
points: 300
queries: 1024
extent: 0.9
augment: {rotation: 20, stretch: 0.15, mirror: true}
encoder: {kind: five_level, voxels: 48, width: 0.25}
decoder: {dims: [128, 64]}
inner: {steps: 3, rates: per_parameter, lr: 1e-3, divisor: 1000}
lr: {kind: cosine, initial: 2e-3, final: 1e-5, ramp: 200}
eval_every: 500
resolution: 128
