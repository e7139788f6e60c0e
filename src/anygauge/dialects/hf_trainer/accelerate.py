"""accelerate's launcher config. `accelerate launch` starts our ranks as torchrun does, so no job reads it."""

from typing import Any

from pydantic import PositiveInt

from anygauge.dialects.dialect import Dialect
from anygauge.dialects.reading import Reading
from anygauge.dialects.rules import into, no_effect, table

_PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp8": "fp8", "no": "auto"}

_KEYS = table(
    {
        "num_processes": into("launch.procs", PositiveInt, 1),
        "num_machines": into("launch.nodes", PositiveInt, 1),
        "mixed_precision": into("train.precision", Any, "no"),
        "use_cpu": into("launch.device", bool),
        "fsdp_config.fsdp_offload_params": into("parallel.offload_optimizer", bool),
    },
    no_effect(
        "the ranks are divided by the `parallel` keys",
        "distributed_type dynamo_backend fsdp_config.* deepspeed_config.* dynamo_config.* mpirun_config.*",
    ),
    no_effect(
        "it is the launcher's own",
        """compute_environment debug downcast_bf16 machine_rank main_training_function main_process_ip main_process_port
        rdzv_backend same_network gpu_ids enable_cpu_affinity tpu_env tpu_use_cluster tpu_use_sudo""",
    ),
)


def _translate(file: Reading) -> None:
    file.settings |= {
        "launch.nodes": file["num_machines"],
        "launch.procs": max(1, file["num_processes"] // file["num_machines"]),
        "launch.device": "cpu" if file["use_cpu"] else None,
        "train.precision": file.choose("mixed_precision", _PRECISIONS),
        "parallel.offload_optimizer": file["fsdp_config.fsdp_offload_params"] or None,
    }


DIALECT = Dialect("a launcher config of accelerate", _KEYS, _translate, is_job=False)
