"""Starting real launchers on loopback, and reading what they leave."""

import json
import os
import pathlib
import re
import socket
import subprocess
import sys
import tempfile
import time

import psutil

from tests.runs import ROOT, cli

FAULTY = ROOT / "tests/jobs/faulty.py"
FAULTY_MINDSPORE = ROOT / "tests/jobs/faulty_mindspore.py"
WRAPPER = ROOT / "scripts/msrun_launcher.sh"
PROGRAMS = os.path.dirname(sys.executable)


def free_port():
    """Below the range that outgoing connections use, which could take it meanwhile."""
    for port in range(20000 + os.getpid() % 100 * 100 + next(_TURNS) % 100, 32000):
        with socket.socket() as trial:
            try:
                trial.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise OSError("no free port")


_TURNS = iter(range(0, 10**6, 3))


class Running:
    """A command whose stdout and stderr can be read while it runs."""

    def __init__(self, words, cwd, variables):
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        environment = {**os.environ, "PATH": f"{PROGRAMS}:{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo"}
        self.process = subprocess.Popen(
            list(map(str, words)),
            cwd=cwd,
            env={**environment, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
        )

    @property
    def out(self):
        return os.pread(self._files[0].fileno(), 1 << 26, 0).decode()

    @property
    def err(self):
        return os.pread(self._files[1].fileno(), 1 << 26, 0).decode()

    def finish(self, code, seconds=150):
        assert self.process.wait(seconds) == code, self.out[-3000:] + self.err
        assert "Traceback" not in self.err and "cannot gather" not in self.err, self.err
        assert "training goes on" not in self.out, self.out
        return self

    def refusal(self, seconds=30):
        *earlier, last = self.finish(2, seconds).err.splitlines()
        assert all(line.startswith("trainprobe: waiting") for line in earlier), earlier
        return last


class Cluster:
    def __init__(self, folder):
        self.folder, self.logs, self.port = folder, folder / "logs", free_port()
        self._started = []

    def run(self, *words, cwd=None, **variables):
        self._started.append(Running(words, cwd or self.folder, variables))
        return self._started[-1]

    def launch(self, *words, **variables):
        return self.run("trainprobe", "launch", "--master-port", self.port, "--log-dir", self.logs, *words, **variables)

    def node(self, rank, local, total, *words, **variables):
        return self.launch("--node-rank", rank, "--local-worker-num", local, "--worker-num", total, *words, **variables)

    def script(self, text, name="job.py"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def read(self, name):
        text = (self.logs / name).read_text()
        return json.loads(text) if name.endswith(".json") else text

    def processes(self):
        """All that its commands started, also those whose parent has left."""
        return [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder) and p.pid != os.getpid()]

    def close(self):
        for running in self._started:
            running.process.kill()
            running.process.wait()


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except FileNotFoundError:
            pass
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def diagnose(location, code=1):
    exit_code, out, err = cli("diagnose", location, "--json")
    assert exit_code == code, err
    return json.loads(out)["findings"]


def marked_line(script, fault):
    lines = pathlib.Path(script).read_text().splitlines()
    marked = (n for n, line in enumerate(lines, 1) if fault in re.split(", ", line.partition("  # ")[2]))
    return next(marked, None)


def losses(text):
    return re.findall(r"step \d+ loss (\S+)", text)
