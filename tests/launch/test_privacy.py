"""What others can read of a launched job: on its disk, on its ports and in its uploads."""

import io
import json
import os
import random
import shutil
import stat

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.launch.jobs import diagnose, eventually
from tests.runs import ROOT, cli
from tests.train.configs import tiny, write_corpus
from trainprobe.common.loopback import loopback_address
from trainprobe.launch.evidence import upload
from trainprobe.launch.evidence.upload import MaskedFile, Masks, redactor_for
from trainprobe.store import job as records
from trainprobe.store.folder import open_folder

TOKEN = "hf_" + "a1B" * 12
slow = pytest.mark.acceptance


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("start", "framework", "address"),
    [
        ("launch", "pytorch", "127.0.0.1"),
        pytest.param("launch", "pytorch", "localhost", marks=slow),
        pytest.param("launch", "mindspore", "127.0.0.1", marks=slow),
        pytest.param("by hand", "pytorch", "127.0.0.1", marks=slow),
    ],
)
def test_a_job_on_one_machine_is_closed_to_others(cluster, tmp_path, usual_umask, start, framework, address):
    config = tiny(write_corpus(tmp_path / "corpus"), "out") | {"framework": framework}
    job = ["trainprobe", "train", "--config", cluster.script(yaml.safe_dump(config), "t.yaml"), "training.steps=9999"]
    plain = ["env", "-u", "GLOO_SOCKET_IFNAME"]
    if start == "launch":
        place = ["--master-addr", address, "--master-port", cluster.port, "--log-dir", "out/logs", "--worker-num", 2]
        running = cluster.run(*plain, "trainprobe", "launch", *place, *job)
    else:
        place = {"WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": cluster.port}
        running, _ = (cluster.run(*plain, *job, RANK=rank, **place) for rank in range(2))
    eventually(lambda: "grad_norm" in running.out)
    listeners = [c.laddr for p in cluster.processes() for c in p.net_connections("tcp") if c.status == "LISTEN"]
    assert cluster.port in [port for _, port in listeners] and len(listeners) > 2
    assert [host for host, _ in listeners if not loopback_address(host)] == []
    running.process.terminate()
    assert running.process.wait(60) == 143
    logs = [tmp_path / "out/logs", *(tmp_path / "out/logs").iterdir()] if start == "launch" else []
    assert [path for path in logs if path.stat().st_mode & 0o077] == []
    [checkpoint] = (tmp_path / "out/checkpoints").iterdir()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out", checkpoint)} == {0o755}


def test_an_upload_has_no_secrets_and_keeps_every_line_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "ROUND_SECONDS", 0.02)
    monkeypatch.setenv("WANDB_API_KEY", "0f3c9a7e51")
    key = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----\n"
    text = f"step 1 größe\nlogin 0f3c9a7e51\nusing Zq81xKw0\r\npassword=x\n{key}step 2 loss 2.5\n{TOKEN[:20]}"
    log, dump = tmp_path / "worker_0.log", tmp_path / "dump.bin"
    log.write_bytes(text.encode())
    dump.write_bytes(b"\0password=x")
    remote = open_folder(f"memory://{tmp_path.name}")
    redactor = redactor_for(["train.py", "--hub-token", "Zq81xKw0"])
    uploader = upload.Uploader(remote, str(tmp_path), lambda: [str(log), str(dump)], print, redactor)
    assert eventually(lambda: remote.read(log.name)).endswith(b"loss 2.5\n")
    with open(log, "a") as file:
        file.write(TOKEN[20:])
    assert uploader.finish()
    sent = remote.read(log.name)
    assert [secret for secret in (b"0f3c9a7e51", b"Zq81xKw0", b"=x", b"MIIEvQ", b"a1B") if secret in sent] == []
    assert list(map(len, sent.splitlines())) == list(map(len, log.read_bytes().splitlines()))
    assert sent.startswith("step 1 größe\n".encode()) and b"step 2 loss 2.5\n" in sent
    assert remote.read(dump.name) == dump.read_bytes()


@given(
    st.lists(st.sampled_from([f" {TOKEN} ".encode(), b"\n", b"\r", b"\xff", b"loss 2 ", b"\xc3\xa9"]), max_size=30),
    st.integers(1, 90),
)
def test_masks_do_not_depend_on_how_a_log_grew_or_is_read(pieces, step):
    data, masks = b"".join(pieces), Masks(redactor_for([]))
    for size in range(0, len(data), step):
        masks.search(io.BytesIO(data), size, lambda: None, is_final=False)
    masks.search(io.BytesIO(data), len(data), lambda: None, is_final=True)
    file = MaskedFile(io.BytesIO(data))
    file.masks = masks
    sent = b"".join(iter(lambda: file.read(step), b""))
    assert len(sent) == len(data) and b"a1B" not in sent
    assert sent.replace(b" ", b"") == data.replace(TOKEN.encode(), upload.REDACTED.encode()).replace(b" ", b"")


def test_no_flipped_bit_in_a_launch_folder_is_read(tmp_path):
    folder, chance = shutil.copytree(ROOT / "tests/store/version1/launch", tmp_path / "logs"), random.Random(0)
    expected = diagnose(folder)
    for path in sorted(folder.rglob("*.json")):
        records.save(str(path), json.loads(path.read_text()))
        content = path.read_bytes()
        for place in chance.sample(range(len(content)), 12):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            code, out, err = cli("diagnose", folder, "--json")
            assert (code == 2 and path.name in err) or json.loads(out)["findings"] == expected
        path.write_bytes(content)
    assert diagnose(folder) == expected


SAVES_SLOWLY = """
import signal, sys, time
def save(*_):
    for _ in range(36):
        open("part", "wb").write(bytes(2 << 20))
        time.sleep(1)
    open("saved", "w").close()
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(100)
"""


@slow
def test_a_worker_that_still_saves_is_not_killed(cluster):
    running = cluster.launch(cluster.script(SAVES_SLOWLY))
    eventually(lambda: "ready" in running.out)
    running.process.terminate()
    running.finish(143)
    assert (cluster.folder / "saved").exists()
