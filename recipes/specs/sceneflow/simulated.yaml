description: The pillar network on simulated LiDAR
simulated: {streets: 600}
network: {kind: pillars}
rigid_first: true
points: null
batch_size: 2
steps: 16000
augment:
  together: {angle: 3.1416, shift: 1, scale: [0.9, 1.1]}
lr: {kind: cosine, initial: 3e-3, ramp: 100}
checkpoint_every: 1000
eval_every: 4000
