# NVIDIA L4, 24 GB
name: l4
memory: 21.96GiB
capability: 8.9
multiprocessors: 58
l2_cache: 48MiB
