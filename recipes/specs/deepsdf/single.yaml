description: A mesh from one cloud alone, with no training set. For predict.
prior: false
resolution: 256
