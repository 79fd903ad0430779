description: Generated mushrooms from 200 points each, learnt in a minute.
generated_shapes: 24
prepared_samples: 30000
pretrain: 600
steps: 1000
batch_size: 2
points: 200
queries: 512
extent: 0.9
augment: {rotation: 15, stretch: 0.1, mirror: true}
encoder: {kind: five_level, voxels: 32, width: 0.25}
decoder: {dims: [64, 64]}
inner: {steps: 3, lr: 2e-3, divisor: 1000}
lr: {kind: cosine, initial: 1.5e-3, final: 1e-5, ramp: 100}
eval_every: 250
resolution: 96
