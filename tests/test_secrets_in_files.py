"""No secret of a script or a config reaches a pack or a report, and no setting is taken for one."""

import json
import os
import stat
import time

import pytest

from tests.runs import cli
from trainprobe.common.redaction import REDACTED, Redactor
from trainprobe.formats.settings.files import read_files

SECRETS = [
    ("a.yaml", "p: [{ParameterKey: DbPassword, ParameterValue: CANARY}]\ndb: Server=a;Pwd=CANARY2;"),
    ("a.sh", "python t.py --use_wandb CANARY0123456789abcdef0123456789abcdef01"),
    ("a.yaml", "env:\n- {name: WANDB_API_KEY, value: CANARY}"),
    ("a.yaml", "env:\n- value: CANARY\n  name: HF_TOKEN\ncopy: x-CANARY"),
    ("a.json", '{"environment": [{"Key": "DB_PASS", "Value": "CANARY"}]}'),
    ("a.yaml", "tokens: {hf: CANARY}"),
    ("a.yaml", "keys:\n  mine: CANARY7"),
    ("a.yaml", "auth:\n  wandb: canary"),
    ("a.toml", "[access_tokens]\nfirst = 'CANARY'"),
    ("a.yaml", "kind: Secret\nstringData: {anything: CANARY}"),
    ("a.yaml", "args: [--n, 1, --api-key, CANARY]"),
    ("a.yaml", "a: https://hooks.slack.com/services/T0/B0/CANARY"),
    ("a.yaml", "a: https://discord.com/api/webhooks/1/CANARY"),
    ("a.yaml", "a: https://open.feishu.cn/open-apis/bot/v2/hook/CANARY"),
    ("a.yaml", "a: https://oapi.dingtalk.com/robot/send?access_token=CANARY"),
    ("a.yaml", "a: https://corp.webhook.office.com/webhookb2/CANARY@x/IncomingWebhook/CANARY"),
    ("a.yaml", "a: https://api.telegram.org/bot12:CANARY-CANARY-CANARY-1/sendMessage"),
    ("a.yaml", "alert_url: https://example.com/CANARY"),
    ("a.yaml", "run: |\n  wandb login --relogin CANARY\n  docker login -u me -p CANARY2\n  curl -u me:CANARY3 x"),
    ("a.sh", """python t.py --env '[{"name": "HF_TOKEN", "value": "CANARY"}]' --x '{"tokens": {"hf": "CANARY2"}}'"""),
    ("a.sh", """ray job submit --runtime-env-json '{"env_vars": {"HF_TOKEN": "CANARY"}}' -- python t.py --x CANARY"""),
    ("a.py", "os.environ.setdefault('HF_TOKEN', 'CANARY')\nt = os.getenv('HF_TOKEN', 'CANARY2') or 1"),
    ("a.py", "wandb.login('CANARY')\ntokens = dict(hf='CANARY2')"),
]
SETTINGS = [
    "tokens: {bos: <s>, sep: '[SEP]', budget: 1000000}",
    "tokens: 10B",
    "keys: [image, label]",
    "env: [{name: LR, value: 0.1}]",
    "special_tokens: {pad_token: <|end_of_text|>}",
    "chosen_key: chosen",
    "rate_key: sample_rate\nrows: [{key: quality}]",
    "data: https://example.com/sets/hooked/train.json",
    "hooks: [{type: EMAHook}]",
]


def values_of(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    return read_files([str(tmp_path / name)], Redactor({})).settings


@pytest.mark.parametrize(("name", "text"), SECRETS)
def test_a_secret_is_left_out(name, text, tmp_path):
    found = str(values_of(tmp_path, name, text))
    assert "canary" not in found.lower() and REDACTED in found


@pytest.mark.parametrize("text", SETTINGS)
def test_a_setting_stays(text, tmp_path):
    assert REDACTED not in str(values_of(tmp_path, "a.yaml", text))


@pytest.mark.parametrize("piece", ["https://a/", "name: ", "value: '", "a={", "curl ", "login ", "hook", "'"])
def test_a_long_line_takes_little_time(piece):
    start = time.process_time()
    Redactor({}).code(Redactor({}).text(piece * (20_000 // len(piece))))
    assert time.process_time() - start < 2


@pytest.mark.parametrize("options", [[], ["--diff"], ["-o", "out"], ["--all", "--to", "any"]])
def test_migrate_reports_no_secret(options, tmp_path, monkeypatch):
    files = {
        "a.py": "x = load(token='CANARY1').cuda()  # password: CANARY2\nos.system('HF_TOKEN=CANARY3 a'); x.cuda()",
        "a.sh": "export A_KEY=CANARY4\nHF_TOKEN=CANARY5 CUDA_VISIBLE_DEVICES=0 python t.py --api-key CANARY6",
        "a.yaml": "- name: HF_TOKEN\n  value: CANARY7\n- {device: cuda, tokens: {hf: CANARY8}}",
        "Dockerfile": "ENV HF_TOKEN CANARY9\nENV CUDA_VISIBLE_DEVICES 0",
    }
    (tmp_path / "p").mkdir()
    for name, text in files.items():
        (tmp_path / "p" / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    _, out, err = cli("migrate", "p", "--json", *options)
    assert "CANARY" not in out + err and REDACTED in out and json.loads(out)["files"] == 4


@pytest.mark.parametrize("exists", [False, True])
def test_a_migrated_copy_is_as_private_as_its_source(exists, tmp_path):
    (tmp_path / "p/keys").mkdir(parents=True)
    (tmp_path / "p/fixed").mkdir()
    modes = {"keys/a.py": 0o600, "fixed/b.txt": 0o640, "keys": 0o700, "fixed": 0o555, ".": 0o700}
    for name, mode in modes.items():
        if not (tmp_path / "p" / name).is_dir():
            (tmp_path / "p" / name).write_text("x.cuda()")
        (tmp_path / "p" / name).chmod(mode)
    if exists:
        (tmp_path / "out").mkdir(0o755)
    assert cli("migrate", tmp_path / "p", "-o", tmp_path / "out")[0] == 0
    assert {name: stat.S_IMODE(os.stat(tmp_path / "out" / name).st_mode) for name in modes} == modes
