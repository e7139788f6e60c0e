"""The device a job runs on, the type it computes in, and the memory it has."""

import inspect
import os
import platform
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from anygauge.devices.host_memory import free_host_memory
from anygauge.devices.kinds import KINDS, DeviceKind
from anygauge.job.errors import InputError
from anygauge.job.schema import LaunchSection
from anygauge.job.train_keys import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: str
    scales_loss: bool = False
    notes: tuple[str, ...] = ()
    fp8: bool = False  # for the projections' products; `precision` is that of all else

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def hardware(self) -> str:
        if self.device.type == "cpu":
            return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
        return str(getattr(_properties(self.device), "name", kind_of(self.device).label))


def kind_of(device: torch.device) -> DeviceKind:
    if device.type == "cuda" and torch.version.hip:  # AMD's and Hygon's builds both call their devices cuda
        hygon = any(mark in f"{torch.__version__} {os.environ.get('ROCM_PATH')}" for mark in ("dtk", "+das"))
        return KINDS["dcu" if hygon else "rocm"]
    return KINDS.get(device.type, KINDS["cpu"])  # the meta device takes the portable paths


def choose_kind(launch: LaunchSection) -> DeviceKind:
    found = None if launch.device == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    kind = kind_of(found or torch.device("cpu"))
    if launch.device != "auto" and (asked := KINDS[launch.device]).type != kind.type:
        raise InputError(
            f"launch.device is {launch.device}, but torch {torch.__version__} sees no {asked.label} device"
            f"{_visibility(asked)}. Install {asked.package}, or set launch.device=cpu."
        )
    return kind


def widest_float(device: torch.device) -> torch.dtype:
    """The type for long sums."""
    return torch.float64 if kind_of(device).fp64 else torch.float32


def choose_compute(launch: LaunchSection, precision: Precision) -> Compute:
    device = take_device(choose_kind(launch))
    if precision == "fp8":
        return _in_fp8(device)
    native = native_precisions(device)
    if precision not in ("auto", *native):
        note = f"This device has no fast {precision} arithmetic, so the run computes in fp32."
        return Compute(device, "fp32", precision == "fp16", (note,))
    chosen = native[0] if precision == "auto" else precision
    return Compute(device, chosen, chosen == "fp16")


def local_ranks(launch: LaunchSection) -> int:
    kind = choose_kind(launch)
    if kind.type == "cpu":
        return 1 if launch.procs == "auto" else launch.procs
    devices = torch.accelerator.device_count()
    if launch.procs != "auto" and launch.procs > devices:
        raise InputError(
            f"launch.procs is {launch.procs}, but torch sees {devices} {kind.label} devices{_visibility(kind)}. "
            "Lower it, or set launch.device=cpu."
        )
    return devices if launch.procs == "auto" else launch.procs


def take_device(kind: DeviceKind, local_rank: int | None = None) -> torch.device:
    """The current device, or a rank's. A launcher may show each rank only its own, so the index wraps round."""
    if kind.type == "cpu":
        return torch.device("cpu")
    if local_rank is not None:
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())
    return torch.device(kind.type, torch.accelerator.current_device_index())


def identity(device: torch.device) -> str:
    """Equal on two ranks of a machine if they took the same accelerator."""
    return f"{device}{_visibility(kind_of(device))} {getattr(_properties(device), 'uuid', '')}"


def device_id(device: torch.device) -> str:
    """The card's own, where the vendor's PyTorch tells it. It stays the same from one launch to the next."""
    return str(getattr(_properties(device), "uuid", device))


def total_memory(device: torch.device) -> int:
    return int(getattr(_properties(device), "total_memory", psutil.virtual_memory().total))


def nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    """None for any other device. ROCm answers the same call with numbers that mean something else."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None


def pci_address(device: torch.device) -> str | None:
    """None where the vendor's PyTorch does not tell."""
    found = _properties(device)
    if not hasattr(found, "pci_bus_id"):
        return None
    return f"{found.pci_domain_id:04x}:{found.pci_bus_id:02x}:{found.pci_device_id:02x}.0"


def collectives_backend(kind: DeviceKind, on_host_too: bool) -> str:
    if kind.backend is None:
        raise InputError(
            f"{kind.label} has no collectives, which several ranks and offloading need. Set launch.device=cpu."
        )
    return f"cpu:gloo,{kind.type}:{kind.backend}" if on_host_too and kind.type != "cpu" else kind.backend


def native_precisions(device: torch.device) -> tuple[str, ...]:
    """The types that the hardware multiplies directly, best first. Emulating another is many times slower."""
    if device.type != "cpu":
        return ("bf16", "fp16", "fp32") if _multiplies_bf16(device) else ("fp16", "fp32")
    has = torch.cpu.get_capabilities().get
    bf16 = ("bf16",) if has("amx_bf16") or has("avx512_bf16") else ()
    fp16 = ("fp16",) if has("amx_fp16") or has("avx512_fp16") else ()
    return (*bf16, "fp32", *fp16)


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return free_host_memory()
    module = torch.get_device_module(device)
    module.empty_cache()
    if hasattr(module, "mem_get_info"):
        return int(module.mem_get_info(device)[0])
    allowed = int(module.recommended_max_memory() - module.driver_allocated_memory())
    return min(allowed, free_host_memory())  # the device shares the host's memory


def _in_fp8(device: torch.device) -> Compute:
    if device.type == "cpu":
        note = (
            "A CPU only emulates FP8: it rounds alike, then computes in fp32. That is slow, and is for checking only."
        )
        return Compute(device, "fp32", notes=(note,), fp8=True)
    compute = Compute(device, "bf16", fp8=True)
    if (nvidia_capability(device) or (0, 0)) < FP8_CAPABILITY:
        raise InputError(
            f"train.precision=fp8 needs an NVIDIA GPU from Ada or Hopper on, and this is {compute.hardware}. "
            "Set train.precision=auto."
        )
    return compute


def _multiplies_bf16(device: torch.device) -> bool:
    ask = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if ask is None:  # MPS, which has it on every macOS that torch runs on
        return True
    return bool(ask(including_emulation=False) if "including_emulation" in inspect.signature(ask).parameters else ask())


def _properties(device: torch.device) -> Any:
    ask = getattr(torch.get_device_module(device), "get_device_properties", None)
    return ask and ask(device)


def _visibility(kind: DeviceKind) -> str:
    shown = os.environ.get(kind.visibility or "")
    return "" if shown is None else f" ({kind.visibility}={shown})"
