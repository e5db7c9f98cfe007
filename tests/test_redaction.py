import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainprobe.common.redaction import REDACTED, Redactor

SECRET = "Zq7-hunter2"


@pytest.mark.parametrize(
    "name",
    (
        "HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY PGPASSWORD db_pass OBS_SK hub-token apiKey "
        "auth.password GITHUBTOKEN TOKEN_FOR_CI wandb_key MYSQL_PWD "
    ).split(),
)
def test_a_secret_is_known_by_its_name(name):
    assert Redactor({}).variable(name, SECRET) == REDACTED


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer-type", "GPT2BPETokenizer"),
        ("eos_token", "<|endoftext|>"),
        ("max_tokens", "1000000"),
        ("actor.ppo_max_token_len_per_gpu", "240000"),
        ("moe-token-dispatcher-type", "alltoall"),
        ("TOKEN", "300000000000"),
        ("num_key_value_heads", 8),
        ("data.prompt_key", "source_prompt"),
        ("use_auth_token", True),
        ("hf_tokenizer", "some/name"),
        ("rdzv_endpoint", "tcp://host:29500/job"),
    ],
)
def test_a_hyperparameter_is_kept(name, value):
    assert Redactor({}).value(name, value) == value


@pytest.mark.parametrize(
    "text",
    [
        f"https://me:{SECRET}@proxy:8080/x",
        f"https://{SECRET}@host/repo.git",
        f"postgres://me:p@{SECRET}@host/db",
        f"postgres://me:a/{SECRET}@host/db",
        f"https://bucket/x?a=1&X-Amz-Signature={SECRET}&b=2",
        f"train.py --api-key {SECRET} --lr 1",
        f'{{"user": "me", "password": "a {SECRET}"}}',
        f"Authorization: Bearer {SECRET}",
        f"OTEL_EXPORTER_OTLP_HEADERS='x-team={SECRET}'",
        f"p.add_argument('--api-key', type=str, default='{SECRET}')",
        f"api_key: str = '{SECRET}'",
        f"hub.login('{SECRET}')",
        f"get(url, auth=('me', '{SECRET}'))",
        f"auth: [me, {SECRET}]",
        f"password: |\n  a\n  {SECRET}\nlr: 1",
        f'password = """\n{SECRET}"""',
        f"A=1 HF_TOKEN='{SECRET}' python t.py",
    ],
)
def test_a_secret_inside_other_text_is_cut_out(text):
    redacted = Redactor({}).text(text)
    assert "hunter2" not in redacted and redacted.startswith(text[:4])


def test_a_secret_is_known_by_its_shape_and_wherever_its_value_recurs():
    redactor = Redactor({"MY_TOKEN": SECRET})
    assert redactor.text(f"a{SECRET}b hf_{'aB3' * 12}") == f"a{REDACTED}b {REDACTED}"
    assert redactor.variable("SERVICE", "0123456789abcdef" * 2) == REDACTED
    words = ["t.py", "--password", "a b", "--token=abcdef", "--lr", "1", "--key", "--next"]
    assert redactor.command(words) == ["t.py", "--password", REDACTED, f"--token={REDACTED}", *words[4:]]


def test_in_code_only_literals_are_secrets():
    code = Redactor({}).code
    assert code(f'load("m", token="{SECRET}")') == f'load("m", token="{REDACTED}")'
    assert code("attend(query=q, key=cached_keys)") == "attend(query=q, key=cached_keys)"


@given(st.text("ab=:/@'\" -&token", max_size=40), st.text("ab=:/@'\" -", max_size=10))
def test_a_known_secret_never_survives(before, after):
    assert SECRET not in Redactor({"API_KEY": SECRET}).text(before + SECRET + after)


def test_a_name_with_many_digits_is_judged_at_once():
    assert Redactor({}).text(f"--a{'9' * 60}-node 3").endswith("-node 3")


def test_all_of_a_long_secret_goes():
    assert Redactor({}).text(f"api_key={'aB3' * 2000} lr=1") == f"api_key={REDACTED} lr=1"
