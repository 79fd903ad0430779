description: A small FS-SDF for clouds of 3,000 points, where meta-learning pays.
prepared_samples: 150000
pretrain: 2800
steps: 4200
batch_size: 2
points: 3000
queries: 1024
extent: 0.9
augment: {rotation: 20, stretch: 0.15, mirror: true}
encoder: {kind: five_level, voxels: 48, width: 0.25}
decoder: {dims: [64, 64]}
inner: {steps: 3, rates: per_parameter, lr: 2e-4, huber: 0.05, points: 512}
lr: {kind: cosine, initial: 1.5e-3, final: 1e-5, ramp: 200}
eval_every: 500
resolution: 128
