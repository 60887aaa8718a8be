width: 128
layers: 2
batch: 2048
steps: 30
lr: 1e-3
compile: false
