description: The fast grid on a generated scene
generated_views: 40
model: grid
grid: {resolution: 96, growth_steps: 300}
steps: 800
batch_size: 2048
random_background: true
distortion_weight: 0.005
fade_in_steps: 300
roughness_weight: 0.005
lr: {kind: cosine, initial: 1e-2, final: 2e-4}
eval_every: 200
resolution: 96
