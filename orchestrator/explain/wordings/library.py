"""How vLLM, XLA and accelerate say that memory ran out, and how pinned host memory does in a device's words."""

from orchestrator.explain.wording import OOM, Wording

_XLA_SIZE = r"(\d{1,20}(?:\.\d{1,6})?(?:[kmgt](?:ib)?|b))"  # as in 6.25G
_EXHAUSTED, _KV_CACHE = ("resource exhausted",), ("v cache", "cache blocks")
_XLA = (
    "Use a smaller batch on each device, recompute activations, use bfloat16, or shard the model and its "
    "optimizer state over more devices."
)
_PINNED = (
    "It is pinned (page-locked) host memory that ran out, and not the device's. Turn pinning off "
    "(pin_memory=False, dataloader_pin_memory=False), or pin less: fewer loader workers, less prefetching and "
    "less offloading. A limit on locked memory (ulimit -l) or WSL can refuse it while the host has room."
)

PINNED = (
    Wording(
        "GPU driver",
        "host",
        r"(?:cuda|hip) (?:runtime)? error (?:\(2\))? : out of memory",
        (*OOM, "error: out of memory"),
        after=r"(?:pin_memory (?!=false)|hostalloc|mallochost|hostregister) (?:(?!, line \d+, in).){0,200}$",
        advice=_PINNED,
    ),
    Wording(
        "GPU driver",
        "host",
        r"(?:cuda|hip) (?:hostalloc|mallochost|hostregister|hostmalloc) [^,]{0,60}? out of memory",
        OOM,
        advice=_PINNED,
    ),
    Wording(
        "XLA",
        "host",
        r"failed to alloc(?:ate)? \d+ bytes on host (?:: cuda_error_out_of_memory: out of memory)?"
        r"|could not allocate pinned host (?:memory)? of size",
        (*OOM, "pinned host"),
        {"requested_bytes": r"alloc(?:ate)? (\d{1,20}) bytes|of size: (\d{1,20})"},
        advice=_PINNED,
    ),
)

LIBRARIES = (
    Wording(
        "vLLM",
        "device",
        r"no available memory for the cache blocks",
        _KV_CACHE,
        advice="The weights left vLLM's share of the device no room for a KV cache. Raise gpu_memory_utilization, "
        "shard the model (tensor_parallel_size), or give vLLM a device that training does not use.",
    ),
    Wording(
        "vLLM",
        "device",
        r"SIZE kv cache is needed, which is larger than the available kv cache memory"
        r"|is larger than the maximum number of tokens that can be stored in kv cache",
        _KV_CACHE,
        {"requested_bytes": r"SIZE kv cache is needed", "free_bytes": r"cache memory \(SIZE"},
        cause="demand",
        advice="vLLM's KV cache cannot hold one sequence of the full length. Lower max_model_len, or raise "
        "gpu_memory_utilization.",
    ),
    Wording(
        "vLLM",
        "device",
        r"free memory on device (?:[a-z]{3,4}:\d{1,4})? \([\d.]+/[\d.]+ gib\) on startup is less than",
        ("free memory on device",),
        {
            "device_index": r"device [a-z]{3,4}:(\d{1,4})",
            "free_bytes": r"\(([\d.]{1,12})/",
            "capacity_bytes": r"/SIZE\)",
            "requested_bytes": r"utilization \([\d.]+, SIZE",
        },
        unit="gib",
        advice="vLLM wants more of the device than was free when it started. Lower gpu_memory_utilization, or "
        "free what holds the rest: another job (nvidia-smi shows it), or training on the same device.",
    ),
    Wording(
        "vLLM",
        "device",
        r"cuda out of memory occurred when warming up",
        OOM,
        advice="vLLM ran out while it warmed up. Lower max_num_seqs or gpu_memory_utilization.",
    ),
    Wording(
        "XLA",
        "device",
        r"ran out of memory in memory space hbm",
        OOM,
        {
            "capacity_bytes": rf"used [\d.]+[kmgt] of {_XLA_SIZE}",
            "shortfall_bytes": rf"capacity by {_XLA_SIZE}",
        },
        cause="demand",
        advice=_XLA,
    ),
    Wording(
        "XLA",
        "device",
        rf"attempting to (?:allocate|reserve) {_XLA_SIZE} (?:at the bottom of memory)? \. that was not possible",
        ("was not possible",),
        {
            "requested_bytes": rf"(?:allocate|reserve) {_XLA_SIZE}",
            "free_bytes": rf"there are {_XLA_SIZE} free",
        },
        advice=_XLA,
    ),
    Wording(
        "XLA",
        "device",
        r"resource_?exhausted: (?:out of memory|failed to allocate request for)",
        (*OOM, *_EXHAUSTED),
        {"requested_bytes": r"(?:to allocate|request for) SIZE", "device_index": r"device ordinal (\d{1,4})"},
        advice=f"{_XLA} On a GPU, XLA takes 75% of the device at its start: see XLA_PYTHON_CLIENT_MEM_FRACTION.",
    ),
    Wording(
        "accelerate",
        "device",
        r"no executable batch size found",
        ("executable batch size",),
        advice="accelerate's batch finder ran out of memory at every size down to 1, so a smaller batch will not "
        "help. Shorten the sequences, recompute activations (gradient checkpointing), use mixed precision, or shard "
        "the model and optimizer; and check that no other process holds the device. Turn auto_find_batch_size off "
        "to see the error with its figures.",
    ),
)
