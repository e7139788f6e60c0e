"""The device a job runs on, the type it computes in, and the memory it has."""

import platform
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from anygauge.job.errors import InputError
from anygauge.job.schema import LaunchSection, Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_CGROUP_FILES = (  # limit, statistics, and the line that counts memory which can't be reclaimed; v2 then v1
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat", "total_rss"),
)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str
    scales_loss: bool = False
    notes: tuple[str, ...] = ()

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def choose_compute(launch: LaunchSection, precision: Precision) -> Compute:
    device = torch.device("cuda", torch.cuda.current_device()) if _uses_gpus(launch) else torch.device("cpu")
    native = native_precisions(device)
    if precision not in ("auto", *native):
        note = f"This device has no fast {precision} arithmetic, so the run computes in fp32."
        return Compute(device, "fp32", precision == "fp16", (note,))
    chosen = native[0] if precision == "auto" else precision
    return Compute(device, chosen, chosen == "fp16")


def local_ranks(launch: LaunchSection) -> int:
    if not _uses_gpus(launch):
        return 1 if launch.procs == "auto" else launch.procs
    gpus = torch.cuda.device_count()
    if launch.procs != "auto" and launch.procs > gpus:
        raise InputError(
            f"launch.procs is {launch.procs}, but there are {gpus} GPUs. Lower it, or set launch.device=cpu."
        )
    return gpus if launch.procs == "auto" else launch.procs


def take_device(launch: LaunchSection, local_rank: int) -> torch.device:
    if not _uses_gpus(launch):
        return torch.device("cpu")
    if local_rank >= (gpus := torch.cuda.device_count()):
        raise InputError(f"Local rank {local_rank} has no GPU: there are {gpus}. Start fewer ranks on each machine.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _uses_gpus(launch: LaunchSection) -> bool:
    if launch.device == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"launch.device is cuda, but torch {torch.__version__} sees no CUDA device. "
            "Install a CUDA build of torch, or set launch.device=cpu."
        )
    return launch.device != "cpu" and torch.cuda.is_available()


def native_precisions(device: torch.device) -> tuple[str, ...]:
    """The types that the hardware multiplies directly, best first. Emulating another is many times slower."""
    if device.type == "cuda":
        return ("bf16", "fp16", "fp32") if torch.cuda.is_bf16_supported(including_emulation=False) else ("fp16", "fp32")
    has = torch.cpu.get_capabilities().get
    bf16 = ("bf16",) if has("amx_bf16") or has("avx512_bf16") else ()
    fp16 = ("fp16",) if has("amx_fp16") or has("avx512_fp16") else ()
    return (*bf16, "fp32", *fp16)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = int(psutil.virtual_memory().available)
    for limit_file, statistics_file, used in _CGROUP_FILES:  # a container sees the host's memory
        if Path(limit_file).exists() and (limit := Path(limit_file).read_text().strip()).isdigit():
            statistics = dict(line.split() for line in Path(statistics_file).read_text().splitlines())
            free = min(free, int(limit) - int(statistics.get(used, 0)))
    return free
