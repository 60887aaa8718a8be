# NVIDIA GeForce RTX 5090, 32 GB
name: rtx_5090
memory: 31.36GiB
capability: 12.0
multiprocessors: 170
l2_cache: 96MiB
