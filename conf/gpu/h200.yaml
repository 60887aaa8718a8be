# NVIDIA H200, 141 GB
name: h200
memory: 139.72GiB
capability: 9.0
multiprocessors: 132
l2_cache: 60MiB
