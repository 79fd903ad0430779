description: Gaussian splats of a generated scene
generated_views: 40
steps: 3000
batch_size: 1
random_background: true
lr: {kind: cosine, initial: 1e-2, final: 3e-4}
eval_every: 500
resolution: 96
