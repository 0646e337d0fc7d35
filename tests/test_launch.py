"""The launch scripts, with stand-ins for gcloud and Slurm that note how they were called."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent.parent / "scripts"
FLAGS = ["--workdir", "gs://bucket/my run", "--data", "hi=$(echo no)/*.txt"]


def stand_in(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def launch(folder, script, *arguments):
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run([SCRIPTS / script, *arguments], env=environment, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout.splitlines()


def test_every_tpu_host_gets_the_checkout_and_the_flags_as_typed(tmp_path):
    stand_in(tmp_path / "gcloud", f'cd {tmp_path}; if [ $4 = scp ]; then cp "$5" .; else bash -c "${{@: -1}}"; fi')
    stand_in(tmp_path / "python3", "true")
    stand_in(tmp_path / "iptx_jax/.venv-uv/bin/pip", "true")
    stand_in(tmp_path / "iptx_jax/.venv-uv/bin/uv", "test -f pyproject.toml -a -f .python-version")
    stand_in(tmp_path / "iptx_jax/.venv/bin/iptx", 'printf "%s\\n" "$@"')
    assert launch(tmp_path, "launch_tpu.sh", "pod", "zone", *FLAGS) == (0, ["run", "--distributed", *FLAGS])


@pytest.mark.parametrize(
    ("ending", "status", "after"),
    [("exit 0", 0, []), ("exit 1", 1, []), ("sleep 0.2; kill $PPID; sleep 1; echo saved", 143, ["saved", "requeue 7"])],
)
def test_a_slurm_job_is_queued_again_only_when_its_time_is_up(tmp_path, ending, status, after):
    stand_in(tmp_path / "srun", f'printf "%s\\n" "$@"; {ending}')
    stand_in(tmp_path / "scancel", 'test "$*" = "--signal=TERM 7" || echo wrong')
    stand_in(tmp_path / "scontrol", 'echo "$@"')
    assert launch(tmp_path, "launch_slurm.sh", *FLAGS) == (status, ["iptx", "run", "--distributed", *FLAGS, *after])
