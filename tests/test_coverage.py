"""The benchmark that counts public jobs, and its reading of shell scripts."""

import subprocess
import sys

import pytest
from shell_commands import commands
from support import ROOT

SCRIPT = """\
#!/bin/bash
LAYERS=${LAYERS:-4}; WIDTH=$((LAYERS * 8 + $LAYERS))
SIZE=small
NAME="a b"  # it's a comment
case $SIZE in
  large) HEADS=8 ;;
  small) HEADS=2 ;;
esac
ARGS=(--num-layers $LAYERS  # another
  --name "$NAME" --pattern '[0]*1')
if [ "$SIZE" = large ] || [ $LAYERS -gt 3 ]; then ARGS+=(--deep); else ARGS+=(--flat); fi
[ -n "$NOT_SET" ] && ARGS+=(--never)
MORE="--hidden-size ${WIDTH} \\
  --heads $HEADS"
start() {
  show train.py "${ARGS[@]}" $MORE $NOT_SET_EITHER --last "$1" \\
    | cat
}
start 7
"""
MODEL = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --max-position-embeddings 8"
JOB = f"torchrun pretrain_gpt.py {MODEL} --micro-batch-size 1 --train-iters 1 --lr"


def test_a_script_is_read_as_bash_reads_it(tmp_path):
    (tmp_path / "job.sh").write_text(SCRIPT)
    shown = subprocess.run(
        ["bash", "-c", 'show() { printf "%s\\n" "$@"; }; . ./job.sh'],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
    )
    assert [word for word in commands(tmp_path / "job.sh")[0][1:] if word != "UNKNOWN"] == shown.stdout.splitlines()


@pytest.mark.thorough
def test_verdicts_are_counted_and_nothing_is_run(tmp_path):
    scripts = {"good": "1", "copy": "1", "bad": "1 --fp4", "unread": "$(touch ran)"}
    scripts["good only with a prefix"] = "1 --data-path prefix --handler-name AlpacaPretrainHandler"
    for name, ending in scripts.items():
        (tmp_path / f"{name}.sh").write_text(f"{JOB} {ending} 2>&1 | tee log")
    command = [sys.executable, ROOT / "benchmarks/coverage.py", tmp_path]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert ["all", "all", "33%", "1", "0", "2", "0", "1"] in [line.split() for line in printed.splitlines()]
    assert "FP4 is not supported" in printed
    assert not (tmp_path / "ran").exists()
