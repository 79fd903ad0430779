description: Generated mushrooms from 200 points each, learnt in a minute.
generated_shapes: 24
prepared_samples: 30000
pretrain: 450
steps: 600
batch_size: 4
points: 200
queries: 512
extent: 0.9
augment: {rotation: 15, stretch: 0.1, mirror: true}
encoder: {kind: five_level, voxels: 16, width: 0.25}
decoder: {dims: [64, 64]}
inner: {steps: 3, lr: 2e-3, divisor: 1000}
lr: {kind: cosine, initial: 3e-3, final: 1e-5, ramp: 100}
eval_every: 150
resolution: 96
