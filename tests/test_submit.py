"""`anygauge submit`: its scripts and manifests, and what happens when they run."""

import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import fastjsonschema
import pytest
import support
import torch
import yaml
from launching import AWKWARD, listening, machines, needs, wait_for
from launching import launch_fixture as launch_fixture
from typer.testing import CliRunner

import anygauge
from anygauge.cli.app import app
from anygauge.devices.kinds import KINDS
from anygauge.submission.needs import train_arguments

JOB = ["model.source=org/model", "data.train=rows.jsonl", "output=/data/runs/My_Run", "launch.procs=8"]
PODS = ["submit.image=example.com/anygauge", "submit.volumes={/data: claim, /in: 'nas:/export', /fast: /mnt/nvme}"]


def submit(*arguments):
    return CliRunner().invoke(app, ["submit", *arguments], catch_exceptions=False)


def manifests(*settings):
    done = submit(*settings, "--to", "kubernetes", "--dry-run")
    assert done.exit_code == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def test_the_arguments_carry_the_whole_job():
    job = anygauge.load_job(None, [*JOB, "lora={}", "model.overrides.rms_norm_eps=1.0e-8", "data.date=2001-02-03"])
    job.data.train, job.optimizer.lr, job.output = [f"{AWKWARD}\n\\é😀", "null"], 1e-7, AWKWARD
    assert anygauge.load_job(None, train_arguments(job, False)) == job


@pytest.mark.parametrize(
    ("to", "settings", "message"),
    [
        ("pbs", [], "--to slurm or --to kubernetes"),
        ("slurm", ["output=null"], "output is missing"),
        ("slurm", ["launch.procs=auto"], "Set launch.procs"),
        ("slurm", ["submit.name=a\n#SBATCH --uid=0"], "submit.name has a line break"),
        ("slurm", ["output=a\nb"], "has a line break"),
        ("slurm", ["submit.sbatch=[-A lab]"], "--name=value"),
        ("slurm", ["submit.env={a b: c}"], "not the name of an environment variable"),
        ("slurm", ["submit.hours=0.1"], "no time to train"),
        ("kubernetes", [], "submit.image is missing"),
        ("kubernetes", [*PODS, "output=/data/../runs"], "is on no volume"),
        ("kubernetes", [*PODS, "submit.name=My run"], "Set submit.name"),
        ("kubernetes", [*PODS, "submit.volumes={/data: My Claim}"], "no claim's name"),
        ("kubernetes", [*PODS, "submit.resources={rdma hca: 1}"], "not the name of a resource"),
        ("kubernetes", [*PODS, "submit.resources={rdma/hca: many}"], "not an amount"),
        ("kubernetes", [*PODS, "submit.resources={memory: 1Gi}"], "Set submit.memory_gib"),
        ("kubernetes", [*PODS, "submit.resources={nvidia.com/gpu: 4}"], "Set launch.procs"),
    ],
)
def test_bad_input_is_refused_with_its_key(to, settings, message):
    done = submit(*JOB, *settings, "--to", to, "--dry-run")
    assert done.exit_code == 2 and message in done.stderr and not done.stdout


def test_the_schedulers_client_gets_what_a_dry_run_prints(tmp_path, monkeypatch, rows):
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = [*JOB, *PODS, "--to", "kubernetes"]
    assert "There is no kubectl" in submit(*arguments).stderr
    for name, body in (("kubectl", 'echo "$@"; /bin/cat'), ("sbatch", "echo no such partition >&2; exit 1")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    assert submit(*arguments).stdout == "apply --filename -\n" + submit(*arguments, "--dry-run").stdout
    refused = submit(*JOB, f"data.train={rows}", f"output={tmp_path}/new/run", "--to", "slurm")
    assert refused.exit_code == 1 and "no such partition" in refused.stderr and not (tmp_path / "new").exists()


def test_resources_come_from_the_job():
    settings = [*JOB, "launch.nodes=4", "submit.memory_gib=900", "submit.hours=1.5", "submit.env={A: y, B: 1e3}"]
    script = submit(*settings, "submit.accelerator=gpu:h100", "submit.sbatch=[--exclusive]", "--to=slurm", "--dry-run")
    asked = {"--nodes=4", "--gres=gpu:h100:8", "--cpus-per-task=32", "--mem=900G", "--time=90", "--signal=B:USR1@300"}
    assert asked | {"--requeue", "--exclusive"} <= set(re.findall("#SBATCH (.*)", script.stdout))
    service, job = manifests(*settings, *PODS, "launch.device=npu")
    pod = job["spec"]["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"memory": "900Gi", "huawei.com/Ascend910": "8", "cpu": "32"}
    assert [list(each)[1] for each in pod["volumes"]] == ["persistentVolumeClaim", "nfs", "hostPath", "emptyDir"]
    assert service["metadata"]["name"] == service["spec"]["selector"]["job-name"] == pod["subdomain"] == "my-run"
    assert (job["spec"]["completions"], job["spec"]["activeDeadlineSeconds"]) == (4, 5400)
    assert "value: 'y'" in submit(*settings, *PODS, "--to=kubernetes", "--dry-run").stdout


def job_in(command):
    return anygauge.load_job(None, command[command.index("train") + 1 :])


def job_in_script(script):
    return job_in(shlex.split(script.partition("\nsrun ")[2].partition(" &\n")[0].replace("\\\n", "")))


@pytest.mark.parametrize(
    ("setting", "device"),
    [
        ("launch.device=auto", "cuda"),
        ("launch.device=cpu", "cpu"),
        ("launch.device=npu", "npu"),
        ("submit.accelerator=nvidia.com/mig-1g.5gb", "cuda"),
        ("submit.accelerator=volcano.sh/vgpu-number", "cuda"),
        *((f"submit.accelerator={kind.kubernetes_resource}", name) for name, kind in KINDS.items() if kind.visibility),
    ],
)
def test_pods_are_told_the_device_that_was_booked(setting, device):
    (indexed,), (mpi,) = (manifests(*JOB, *PODS, setting, f"submit.kind={kind}") for kind in ("indexed_job", "mpi_job"))
    for owner in (indexed["spec"], mpi["spec"]["mpiReplicaSpecs"]["Launcher"]):
        launch = job_in(owner["template"]["spec"]["containers"][0]["command"]).launch
        assert (launch.device, launch.procs) == (device, 8)


@pytest.mark.parametrize(
    ("resource", "packages", "device"),
    [
        (None, ["torch-2.13.0"], "cuda"),
        ("gpu:h100", ["torch-2.13.0+cpu"], "cuda"),
        ("gpu:mi300x", ["torch-2.13.0+rocm7.1"], "rocm"),
        (None, ["torch-2.13.0+xpu"], "xpu"),
        (None, ["torch-2.13.0+cpu", "torch_npu-2.13.0"], "npu"),
        ("npu:910b", [], "npu"),
        ("dcu", [], "dcu"),
    ],
)
def test_slurms_ranks_are_told_the_device_that_was_booked(tmp_path, monkeypatch, resource, packages, device):
    for package in packages:
        (tmp_path / f"{package}.dist-info").mkdir()
        (tmp_path / f"{package}.dist-info/METADATA").write_text("Name: {}\nVersion: {}\n".format(*package.split("-")))
    monkeypatch.setattr(metadata, "distributions", functools.partial(metadata.distributions, path=[str(tmp_path)]))
    job = anygauge.load_job(None, [*JOB, f"submit.accelerator={resource or 'null'}"])
    script = anygauge.submit(job, to="slurm", dry_run=True)
    assert job_in_script(script).launch.device == device and job.launch.device == "auto"
    assert f"--gres={resource or 'gpu'}:8" in script


def test_a_submitted_job_does_not_fall_back_to_the_cpu(make_job, monkeypatch, tmp_path):
    script = anygauge.submit(make_job("launch.device=auto", "launch.procs=1"), to="slurm", dry_run=True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    with pytest.raises(anygauge.InputError, match=r"sees no .* device"):
        anygauge.train(job_in_script(script))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("resources", "locks"), [({}, False), ({"ephemeral-storage": "9Gi"}, False), ({"nvidia.com/mlnxnics": "16"}, True)]
)
def test_a_pod_may_lock_memory_only_if_it_asks_for_another_device(resources, locks):
    (job,) = manifests(*JOB, *PODS, f"submit.resources={json.dumps(resources)}")
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "8", "cpu": "32", **resources}
    assert container.get("securityContext") == ({"capabilities": {"add": ["IPC_LOCK"]}} if locks else None)
    assert "hostNetwork" not in pod and "ports" not in container


def test_on_the_hosts_network_each_job_has_ports_of_its_own():
    settings = [*JOB, *PODS, "launch.nodes=2", "submit.host_network=true"]
    pods = [manifests(*settings, f"submit.name={name}")[1]["spec"]["template"]["spec"] for name in ("one", "two")]
    replicas = manifests(*settings, "submit.kind=mpi_job")[0]["spec"]["mpiReplicaSpecs"]
    launcher, worker = (replicas[role]["template"]["spec"] for role in ("Launcher", "Worker"))
    taken = []
    for pod, starter in (*zip(pods, pods, strict=True), (worker, launcher)):
        assert (pod["hostNetwork"], pod["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
        assert pod["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        store, ssh = (each["containerPort"] for each in pod["containers"][0]["ports"])
        assert {"name": "MASTER_PORT", "value": str(store)} in starter["containers"][0]["env"]
        taken += [store, ssh]
    (sshd,), (mpirun,) = worker["containers"], launcher["containers"]
    assert len({22, *taken}) == 7 and "hostNetwork" not in launcher
    assert sshd["command"][-2:] == ["-p", str(ssh)] and sshd["readinessProbe"]["tcpSocket"]["port"] == ssh
    assert mpirun["command"][mpirun["command"].index("plm_rsh_args") + 1].endswith(f"-p {ssh}")


def strictly(schema):
    """The API server drops unknown fields in silence, so the test must not."""
    if "properties" in schema:
        properties = {name: strictly(each) for name, each in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    inner = [key for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return schema | {key: strictly(schema[key]) for key in inner}


@support.needs_shared
def test_the_manifests_fit_the_operators_schema():
    text = (support.SHARED / "corpus/kubernetes/kubeflow.org_mpijobs.yaml").read_text()
    (version,) = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]["versions"]
    schema = strictly(version["schema"]["openAPIV3Schema"])
    validate = fastjsonschema.compile(schema, use_default=False, use_formats=False, detailed_exceptions=False)
    settings = [*JOB, *PODS, "launch.nodes=2", "submit.hours=1", "submit.namespace=lab", "submit.env={A: 1}"]
    (job,) = manifests(*settings, "submit.kind=mpi_job")
    assert validate(job)["apiVersion"] == f"kubeflow.org/{version['name']}"
    worker = job["spec"]["mpiReplicaSpecs"]["Worker"]
    worker["template"] = manifests(*settings)[1]["spec"]["template"]  # the schema describes any pod
    validate(job)
    settings += ["submit.resources={rdma/hca: 1, hugepages-2Mi: 5Gi}", "submit.host_network=true"]
    validate(*manifests(*settings, "submit.kind=mpi_job"))
    worker["template"] = manifests(*settings)[1]["spec"]["template"]
    validate(job)
    worker["template"]["spec"]["sbudomain"] = "a"
    with pytest.raises(fastjsonschema.JsonSchemaException):
        validate(job)


def as_the_kubelet_runs(container, given):
    """The command and the variables, with $(NAME) and $$ expanded."""

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)

    variables = {"touch oops": "expanded"} | given
    for each in container.get("env", []):
        variables[each["name"]] = expand(each["value"])
    return list(map(expand, container["command"])), variables


def pod_settings(launch, tmp_path, *more):
    launch.output = tmp_path / f"{AWKWARD} $(JOB_COMPLETION_INDEX)"
    cluster = ["submit.name=demo", "submit.image=image", f"submit.volumes={{{tmp_path}: claim}}", "launch.nodes=2"]
    return launch.settings(*cluster, f"submit.env={json.dumps({'NOTE': AWKWARD})}", *more)


def test_an_indexed_job_trains_on_two_machines_through_a_killed_rank(launch, tmp_path):
    _, job = manifests(*pod_settings(launch, tmp_path, "launch.procs=2", "parallel.tensor=2"))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    launch.hold_after(5)
    with machines(2, tmp_path, "demo-0.demo", "demo-1.demo") as on:
        runs = [as_the_kubelet_runs(container, {"JOB_COMPLETION_INDEX": str(index)}) for index in (0, 1)]
        pods = [launch.start(on[index], *command, **variables) for index, (command, variables) in enumerate(runs)]
        with launch.held(5, count=4) as ranks:
            assert listening(ranks[2:]) == {"10.77.0.2"} and ranks[3].environ()["NOTE"] == AWKWARD
            ranks[3].kill()
        assert all(launch.ended(pod).count("Rank 3 was killed by SIGKILL") == 1 for pod in pods)
    hosts = [rank["host"] for rank in json.loads((launch.output / "ranks.json").read_text())]
    assert hosts == ["machine0", "machine0", "machine1", "machine1"]
    launch.assert_equals_one_process()


@needs("mpirun.openmpi")
@pytest.mark.thorough
@pytest.mark.parametrize("host_network", [False, True])
def test_an_mpi_jobs_launcher_trains_on_its_two_workers(launch, tmp_path, host_network):
    settings = ["submit.kind=mpi_job", f"submit.host_network={host_network}", "launch.interface=lan0"]
    (job,) = manifests(*pod_settings(launch, tmp_path, *settings, "parallel.tensor=2"))
    sshd = job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"][0]["command"]
    (container,) = job["spec"]["mpiReplicaSpecs"]["Launcher"]["template"]["spec"]["containers"]
    workers = [f"demo-worker-{index}.demo.lab.svc" for index in (0, 1)]
    (tmp_path / "hostfile").write_text("".join(f"{worker} slots=1\n" for worker in workers))
    operators = {"orte_keep_fqdn_hostnames": "true", "orte_default_hostfile": str(tmp_path / "hostfile")}
    operators |= {"orte_set_default_slots": "1", "plm_rsh_agent": str(tmp_path / "remote")}
    (program, *command), variables = as_the_kubelet_runs(container, {f"OMPI_MCA_{k}": v for k, v in operators.items()})
    launch.hold_after(1)
    with machines(2, tmp_path, *(f"{worker} {worker.removesuffix('.lab.svc')}" for worker in workers)) as on:
        # In place of ssh, and like it with none of the launcher's variables.
        image = " ".join(f"{name}={value}" for name, value in launch.environment.items())
        options = f'[ "$3 $4" = "-p {sshd[-1]}" ] || exit 255\nshift 4\n' if host_network else ""
        (tmp_path / "remote").write_text(f'#!/bin/sh\n{options}shift\nexec env -i {image} {on[1]} sh -c "$*"\n')
        (tmp_path / "remote").chmod(0o755)
        launcher = launch.start(on[0], f"{program}.openmpi", *command, **variables)
        with launch.held(1) as ranks:
            assert listening(ranks[1:]) == {"10.77.0.2"} and ranks[1].environ()["NOTE"] == AWKWARD
        said = launch.ended(launcher)
    assert said.count("Finished") == 1 and "\x1b" not in said
    launch.assert_equals_one_process()


@pytest.fixture
def slurm(launch, tmp_path):
    """Runs a command on a one-node cluster, in a network namespace that has only loopback."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # a socket's path must be short
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": "machine0(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # which is also how long a requeued job waits
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0,sched_min_interval=0",
        "SlurmdParameters": "config_overrides",
        "NodeName": "machine0 NodeAddr=127.0.0.1 CPUs=8",
        "PartitionName": "all Nodes=machine0 Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    (folder / "key").write_bytes(os.urandom(64))
    launch.environment["SLURM_CONF"] = str(folder / "slurm.conf")
    with machines(1, tmp_path) as (on,):
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        daemons = [launch.start(on, "munged", "--foreground", "--force", f"--socket={folder}/munge", *files)]
        wait_for((folder / "munge").exists, daemons[0].text)
        daemons += [launch.start(on, "slurmctld", "-D", "-c"), launch.start(on, "slurmd", "-D")]

        def run(*command):
            return launch.ended(launch.start(on, *command))

        try:
            yield run
        finally:
            subprocess.run([on, "scancel", "--signal=KILL", "--full", "1"], env=launch.environment, capture_output=True)
            for daemon in daemons:
                daemon.kill()
            shutil.rmtree(folder, ignore_errors=True)


@needs("sbatch", "slurmctld", "slurmd", "munged")
def test_slurm_saves_on_the_time_limit_signal_requeues_and_resumes(launch, slurm, tmp_path):
    launch.output, name = tmp_path / AWKWARD, f"{AWKWARD} \\n"
    launch.hold_after(3)
    settings = [
        "launch.procs=2",
        "parallel.tensor=2",
        f"submit.name={name}",
        f"submit.env={json.dumps({'NOTE': name})}",
    ]
    answer = slurm(sys.executable, "-m", "anygauge", "submit", *launch.settings(*settings), "--to", "slurm")
    log = launch.output / "slurm.log"
    assert answer.partition("\n")[2] == f"Submitted batch job 1\nIts output goes to {log}\n"  # after the data's name
    with launch.held(3, alive=lambda: "rror" not in log.read_text()) as ranks:
        assert ranks[0].environ()["NOTE"] == ranks[0].environ()["SLURM_JOB_NAME"] == name
        slurm("scancel", "--batch", f"--signal={signal.SIGUSR1.value}", "1")  # what --signal=B:USR1 has Slurm send
        time.sleep(1)  # for it to pass through the script, srun and the supervisor
    wait_for(lambda: "Finished" in log.read_text(), log.read_text)
    wait_for(lambda: time.sleep(0.2) or "JobState=COMPLETED" in slurm("scontrol", "show", "job", "1"), log.read_text)
    assert re.search(r"(?s)Stopped after step (\d+) .*Resuming after step \1 ", log.read_text())
    assert "Restarts=1" in slurm("scontrol", "show", "job", "1") and not (tmp_path / "oops").exists()
    launch.assert_equals_one_process()
