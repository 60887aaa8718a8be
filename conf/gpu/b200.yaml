# NVIDIA B200, 180 GB
name: b200
memory: 178.35GiB
capability: 10.0
multiprocessors: 148
l2_cache: 126MiB
