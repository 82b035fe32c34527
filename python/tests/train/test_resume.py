import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import train_runs
from train_runs import losses, scalars, signal_after, summary, tercet

from tercet.model import load
from tercet.train import logs, run_folder

pytestmark = pytest.mark.usefixtures("quick")

VERSION_1 = Path(__file__).with_name("version_1")
CPU = ("--device", "cpu")


def run(*command, threads=1):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
    return subprocess.run(
        [sys.executable, *map(str, command)], env=environment, capture_output=True, text=True, check=False
    )


def stopped(out, flags, step=2):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logs.Logs, "record", signal_after(step, signal.SIGTERM))
        assert tercet("train", *flags, "--out", out) == 128 + signal.SIGTERM
    return out


@pytest.fixture(scope="module")
def _stopped_once(tmp_path_factory, flags):
    return stopped(tmp_path_factory.mktemp("stopped"), flags)


@pytest.fixture
def stopped_run(tmp_path, _stopped_once):
    return Path(shutil.copytree(_stopped_once, tmp_path / "run"))


def assert_same_run(out, whole_run, limit):
    assert losses(out) == pytest.approx(losses(whole_run), rel=limit, abs=0)
    assert summary(out)["heldout_loss"] == pytest.approx(summary(whole_run)["heldout_loss"], rel=limit, abs=0)
    norms, expected = (scalars(folder, "train/gradient_norm") for folder in (out, whole_run))
    assert [step for step, _ in norms] == [1, 2, 3, 4, 5, 6]
    assert dict(norms) == pytest.approx(dict(expected), rel=10 * limit, abs=0)
    torch.testing.assert_close(load(out).state_dict(), load(whole_run).state_dict(), rtol=0, atol=10 * limit)


def test_a_run_that_is_killed_while_it_saves_resumes_on_the_same_curve(tmp_path, flags, whole_run):
    arguments = ("train", *flags, "--save-every", "2", "--out", tmp_path, "--resume")
    killed = run(train_runs.__file__, "second-save", *arguments, threads=torch.get_num_threads())
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(losses(tmp_path)) == 4
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    (half_written := tmp_path / f".model.safetensors.{'0' * 32}").touch()
    assert tercet(*arguments) == 0
    assert not half_written.exists()
    assert_same_run(tmp_path, whole_run, limit=0)
    assert summary(tmp_path)["expert_load"] == summary(whole_run)["expert_load"]
    assert {path.name for path in (tmp_path / "tercet-state").iterdir()} == {"lock", "run.json", "step-6"}


def test_a_run_moves_from_one_rank_to_two_copies_of_two_and_is_killed_and_ends_on_one(stopped_run, whole_run):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "4")
    layout = ("--expert-ranks", "2", "--micro-batch-size", "1", "--save-every", "4")
    killed = run(*torchrun, train_runs.__file__, "5", "train", "--resume", "--out", stopped_run, *CPU, *layout)
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert len(losses(stopped_run)) == 5
    assert len(list(stopped_run.glob("tercet-state/step-4/*.distcp"))) == 4
    assert len(load(stopped_run).blocks[1].experts.down) == 4
    assert tercet("train", "--resume", "--out", stopped_run, *CPU) == 0
    assert_same_run(stopped_run, whole_run, limit=1e-4)


@pytest.mark.gpu
def test_on_a_gpu_a_run_resumes_on_two_ranks_and_is_fine_tuned(tmp_path, flags):
    on_gpu = [*flags, "--model", "tiny", "--device", "cuda"]
    assert tercet("train", *on_gpu, "--out", tmp_path / "whole") == 0
    out = stopped(tmp_path / "run", on_gpu)
    done = run("-m", "tercet", "train", "--resume", "--out", out, "--ranks", "2", "--device", "cuda")
    assert done.returncode == 0, done.stderr
    assert losses(out) == pytest.approx(losses(tmp_path / "whole"), rel=1e-2)
    chats = [[{"role": "user", "content": "ab" * n}, {"role": "assistant", "content": "ok"}] for n in range(40)]
    (tmp_path / "chat.json").write_text(json.dumps(chats))
    assert tercet("finetune", out, "--data", tmp_path / "chat.json", "--steps", "9", "--out", tmp_path / "chat") == 0
    assert summary(tmp_path / "chat")["heldout_loss"] < summary(tmp_path / "chat")["heldout_loss_before"]


def test_the_latest_run_resumes_without_its_flags_or_its_data(tmp_path, monkeypatch, flags, whole_run, capsys):
    monkeypatch.chdir(tmp_path)
    assert tercet("train", "--resume") == 1
    assert "no run to resume" in capsys.readouterr().err
    shutil.copy(flags[1], "text.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(logs.Logs, "record", signal_after(3, signal.SIGINT))
        assert tercet("train", *flags, "--data", "text.jsonl") == 128 + signal.SIGINT
    Path("text.jsonl").unlink()
    assert tercet("train", "--resume", *CPU) == 0
    assert "resumed after step 3" in capsys.readouterr().out
    assert_same_run(Path("runs/latest"), whole_run, limit=0)
    assert tercet("train", "--resume", *CPU) == 0
    assert "is finished" in capsys.readouterr().out


@pytest.mark.parametrize("lost", [["step-2"], ["step-2", "tokens"]])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(stopped_run, whole_run, lost):
    for name in lost:
        shutil.rmtree(stopped_run / "tercet-state" / name)
    for file in filter(Path.is_file, stopped_run.iterdir()):
        file.unlink()
    assert tercet("train", "--resume", "--out", stopped_run, *CPU) == 0
    assert losses(stopped_run) == losses(whole_run)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["train"], "continue it with --resume"),
        (["train", "--resume", "--steps", "7"], "began with --steps 6, and cannot resume with 7"),
        (["train", "--resume", "--learning-rate", "0.1"], "began without --learning-rate"),
        (["train", "--resume", "--data", __file__], "text.jsonl as its data"),
        (["finetune", "--resume"], "a run of `tercet train`"),
    ],
)
def test_another_run_is_not_taken_for_this_one(stopped_run, capsys, arguments, cause):
    assert tercet(*arguments, "--out", stopped_run) == 1
    assert cause in capsys.readouterr().err
    assert len(losses(stopped_run)) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tercet-state/run.json", '{"version": 2}', "is version 2, and this release reads version 1"),
        ("tercet-state/step-2/progress.json", "{", "is damaged"),
        ("tercet-state/step-2/__0_0.distcp", "", "cannot read"),
        ("tercet-state/step-2/.metadata", "", "cannot read"),
        ("metrics.jsonl", "", "has 0 steps"),
    ],
)
def test_damage_is_named_and_the_model_is_kept(stopped_run, capsys, name, content, cause):
    before = load(stopped_run).state_dict()
    (stopped_run / name).write_text(content)
    assert tercet("train", "--resume", "--out", stopped_run, *CPU) == 1
    assert cause in capsys.readouterr().err
    torch.testing.assert_close(load(stopped_run).state_dict(), before, rtol=0, atol=0)


def test_a_shard_that_still_parses_is_found_damaged(stopped_run, capsys):
    shard = stopped_run / "tercet-state/step-2/__0_0.distcp"
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    assert tercet("train", "--resume", "--out", stopped_run, *CPU) == 1
    assert "fails its checksum" in capsys.readouterr().err


def test_resuming_runs_no_code_from_the_folder(stopped_run, capsys):
    class Marker:
        def __reduce__(self):
            return open, (str(stopped_run / "ran"), "w")

    (stopped_run / "tercet-state/step-2/.metadata").write_bytes(pickle.dumps(Marker()))
    assert tercet("train", "--resume", "--out", stopped_run, *CPU) == 1
    assert "no part of a checkpoint's index" in capsys.readouterr().err
    assert not (stopped_run / "ran").exists()


def test_a_run_that_failed_in_its_first_step_is_not_mistaken_and_blocks_nothing(
    tmp_path, monkeypatch, flags, whole_run, capsys
):
    def exhausted(_):
        raise torch.OutOfMemoryError("none left")

    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    run_folder.LATEST.symlink_to(whole_run)
    with monkeypatch.context() as patch:
        patch.setattr("tercet.train.loop.Trainer.step", exhausted)
        assert tercet("train", *flags) == 1
    assert "try --micro-batch-size" in capsys.readouterr().err
    (failed,) = Path("runs").glob("[0-9]*")
    assert tercet("train", "--resume") == 1
    assert f"the newest run, {failed}," in capsys.readouterr().err
    assert tercet("train", *flags, "--steps", "1", "--batch-size", "1", "--out", failed) == 0


def test_two_processes_cannot_resume_one_run(stopped_run, capsys):
    with run_folder.locked(stopped_run):
        assert tercet("train", "--resume", "--out", stopped_run) == 1
    assert "another process is training" in capsys.readouterr().err


def test_a_folder_without_state_is_left_alone(stopped_run, capsys):
    shutil.rmtree(stopped_run / "tercet-state")
    assert tercet("train", "--resume", "--out", stopped_run) == 1
    assert "cannot be resumed" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_runs_that_version_1_stopped_end_as_they_would_have(tmp_path, command):
    out = Path(shutil.copytree(VERSION_1 / command, tmp_path / command))
    assert tercet(command, "--resume", "--out", out, *CPU) == 0
    assert losses(out) == pytest.approx(json.loads((VERSION_1 / "losses.json").read_text())[command], rel=1e-4)
