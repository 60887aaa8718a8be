"""How programs say that a device ran out of memory."""

from orchestrator.explain.wording import ALLOC_FAILED, OOM, TRIED, Wording

_CACHING_ALLOCATOR = {
    "requested_bytes": r"tried to allocate SIZE",
    "device_index": r"gpu (\d{1,4}) (?:;|has a total)",
    "capacity_bytes": r"; SIZE total capacity|total capaci?ty of SIZE",
    "allocated_bytes": r"; SIZE already allocated|allocated memory SIZE is allocated",
    "free_bytes": r"; SIZE free|of which SIZE is free",
    "reserved_bytes": r"; SIZE reserved in total",
    "unallocated_bytes": r"; SIZE cached|and SIZE is reserved by pytorch but unallocated",
    "limit_bytes": r"(?:use|free)[.;] SIZE allowed",
    "process_bytes": r"this process has SIZE memory",
    "private_pool_bytes": r"with SIZE allocated in private pools",
}
_OUTSIDE_TORCH = (
    "This request was made outside PyTorch's allocator, so it cannot use memory that PyTorch has cached: "
    "leave it room, or call torch.cuda.empty_cache() before it."
)

HEADLESS = Wording("torch", "device", r"tried to allocate SIZE [.(] gpu", TRIED, _CACHING_ALLOCATOR)
"""torch's message, where its first words were cut off or rewritten."""

DEVICE = (
    Wording(
        "orchestrator",
        "device",
        r"cpu out of memory\. tried to allocate",
        TRIED,
        {
            "requested_bytes": r"tried to allocate SIZE",
            "allocated_bytes": r"with SIZE allocated",
            "limit_bytes": r"memory\.limit of SIZE",
        },
    ),
    Wording(
        "torch",
        "device",
        r"cuda out of memory\. tried to allocate more than 1 eb",
        TRIED,
        remedy=(
            "No real tensor needs an exabyte, though: the size is corrupt, most often because ranks called "
            "different collectives or one timed out. Look for that first."
        ),
    ),
    Wording(
        "torch CUDA",
        "device",
        r"cuda out of memory\. allocation was preemptively rejected",
        OOM,
        {"requested_bytes": r"requested size: SIZE"},
        cause="limit",
    ),
    *(
        Wording(f"torch {name}", "device", rf"{name.lower()} out of memory", OOM + TRIED, _CACHING_ALLOCATOR)
        for name in ("CUDA", "HIP", "ROCm", "XPU", "NPU")
    ),
    HEADLESS,
    Wording(
        "torch cudaMallocAsync",
        "device",
        r"allocation on device \d* would exceed allowed memory|(?<=memoryerror:) allocation on device",
        ("allocation on device",),
        {
            "device_index": r"on device (\d{1,4}) would",
            "allocated_bytes": r"currently allocated: SIZE",
            "requested_bytes": r"requested: SIZE",
            "capacity_bytes": r"device limit: SIZE",
            "free_bytes": r"according to \w+\): SIZE",
            "limit_bytes": r"memory fraction\): (?!17179869184) SIZE",  # that is 2**64 bytes: no limit
        },
    ),
    Wording(
        "torch MPS",
        "device",
        r"mps backend out of memory",
        OOM + TRIED,
        {
            "requested_bytes": r"tried to allocate SIZE",
            "allocated_bytes": r"mps allocated: SIZE",
        },
        remedy="The GPU shares the Mac's memory: close other programs before you raise "
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO, which can freeze the system.",
    ),
    Wording(
        "torch MPS",
        "device",
        r"error: invalid buffer size: SIZE",
        ("invalid buffer size",),
        {"requested_bytes": r"size: SIZE"},
    ),
    Wording("Metal", "device", r"kiogpucommandbuffercallbackerroroutofmemory", OOM),
    Wording(
        "NCCL",
        "device",
        r"(?:cuda|hip) failure (?:\d+)? out of memory",
        ("failure out of memory",),
        remedy=_OUTSIDE_TORCH,
    ),
    Wording(
        "NCCL",
        "device",
        r"failed to cuda [cm]alloc (?:async)? \d",
        ("failed to cuda",),
        {"requested_bytes": r"alloc (?:async)? SIZE"},
        remedy=_OUTSIDE_TORCH,
        unless=r"cuda failure \d* (?!\d|out of memory)",
    ),
    Wording(
        "Triton",
        "device",
        r"triton error (?:cuda|hip)?: (?:code: 2, messs?age:)? out of memory",
        OOM,
        remedy=_OUTSIDE_TORCH,
    ),
    Wording(
        "ONNX Runtime",
        "device",
        r"failed to allocate memory for requested buffer",
        ("requested buffer",),
        {"requested_bytes": r"buffer of size (\d{1,20})"},
        remedy="ONNX Runtime keeps its own arena: see arena_extend_strategy and gpu_mem_limit.",
    ),
    Wording(
        "ONNX Runtime",
        "device",
        r"available memory of \d+ is smaller than requested bytes",
        ("requested bytes",),
        {
            "requested_bytes": r"requested bytes of (\d{1,20})",
            "free_bytes": r"available memory of (\d{1,20}) is",
        },
        remedy="ONNX Runtime's arena reached its gpu_mem_limit; raise that if the device has room.",
    ),
    Wording(
        "GPU driver",
        "device",
        r"(?:cuda|hip) (?:runtime|driver)? (?:error|failure) (?:\(?2\)?)? : out of memory"
        r"|error=2 : out of memory|cuda_error_out_of_memory|hiperroroutofmemory|cudaerrormemoryallocation"
        r"|cudamalloc failed: out of memory",
        (*OOM, "error: out of memory"),
        remedy=_OUTSIDE_TORCH,
    ),
    Wording(
        "GPU driver",
        "device",
        r"_error_out_of_device_memory|allocation is out of device memory",
        ("out of device",),
    ),
    *(
        Wording(
            name,
            "device",
            rf"{name.lower()}_(?:status_)?(?:internal_error_device_)?alloc(?:ation)?_failed",
            ALLOC_FAILED,
            remedy=_OUTSIDE_TORCH,
        )
        for name in ("cuBLAS", "cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE", "cuRAND", "hipBLAS", "MIOpen")
    ),
    Wording(
        "CuPy",
        "device",
        r"out of memory allocating SIZE \(allocated so far",
        OOM,
        {"requested_bytes": r"allocating SIZE", "allocated_bytes": r"so far: SIZE"},
    ),
    Wording(
        "torch",
        "device",
        r"torch\.(?:cuda\.)?outofmemoryerror|(?<![.])outofmemoryerror:",
        OOM,
        _CACHING_ALLOCATOR,
        shape=r"OutOfMemoryError(?::|\s*$)",
        vague=True,
    ),
)
