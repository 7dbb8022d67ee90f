import socket
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
from servers import mock_server

import vestige as vg
from vestige.suites.grading.judges.rubrics import parse_option

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_requests_are_concurrent_retried_and_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-server")
    together, failures = threading.Barrier(3, timeout=20), {"a": [429, 500]}

    def respond(prompt):
        if failures.get(prompt):
            return failures[prompt].pop()
        together.wait()
        return prompt.upper() + "\r\n"

    with mock_server(respond) as (url, seen):
        endpoint = vg.Endpoint(url, "m", store=tmp_path)
        assert endpoint.complete(["a", "b", "c", "a"]) == ["A\r\n", "B\r\n", "C\r\n", "A\r\n"]
        assert endpoint.complete(["c", "a"]) == ["C\r\n", "A\r\n"]
    assert len(seen) == 5
    assert {key for _, key in seen} == {"Bearer none"}


@pytest.mark.parametrize("fault", [500, 400, b"not json", b'{"choices": []}', b"{}"])
def test_a_failed_request_is_missing_and_not_cached(tmp_path, fault):
    with mock_server(lambda prompt: fault if prompt == "bad" else "ok") as (url, _), pytest.warns(match="1 of 2"):
        assert vg.Endpoint(url, "m", retries=1, store=tmp_path).complete(["bad", "good"]) == [None, "ok"]
    assert len(list(tmp_path.rglob("*.txt"))) == 1


def test_a_wrong_key_stops_the_run():
    with mock_server(lambda _: 401) as (url, seen), pytest.raises(OSError, match="401"):
        vg.Endpoint(url, "m", api_key="secret", concurrency=1).complete([str(i) for i in range(200)])
    assert len(seen) < 200
    assert "secret" not in repr(vg.Endpoint(url, "m", api_key="secret"))


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("**Refusal**.", "refusal"),
        ("<think>answer?</think>\nLabel: refusal", "refusal"),
        ("Not a refusal", None),
        ("answer or refusal", None),
        (None, None),
    ],
)
def test_only_a_bare_option_is_read(text, option):
    assert parse_option(text, ("answer", "refusal")) == option


def test_an_endpoint_judges_and_what_cannot_be_parsed_is_missing():
    def respond(prompt):
        return "Hard to say" if "murky" in prompt else "reports" if '"claim"' in prompt else "answer"

    with mock_server(respond) as (url, _), pytest.warns(match="1 of 2 replies were not judged"):
        judged = vg.judge(["?", "?"], ["clear", "murky"], claims="A hit B.", judge=vg.Endpoint(url, "m"))
    assert judged.iloc[0].tolist()[:2] == ["answer", "reports"]
    assert judged.iloc[1].isna().tolist() == [True, True, False, True]


@pytest.mark.slow
def test_a_real_server(tmp_path):
    prompt = "What is the capital of France?"
    expected = vg.generate(vg.load(SMOL, device="cpu"), prompt, chat=True, max_new_tokens=8)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", SMOL, "--host=127.0.0.1", f"--port={port}"]
    log = tmp_path / "server.log"
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--device=cpu", "--dtype=float32"], stdout=output, stderr=output) as server,
    ):
        try:
            for _ in range(240):
                assert server.poll() is None, log.read_text()
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.5)
            endpoint = vg.Endpoint(f"http://127.0.0.1:{port}/v1", SMOL, concurrency=1)
            assert endpoint.complete([prompt], max_tokens=8) == expected
            with warnings.catch_warnings(action="ignore"):
                row = vg.judge([prompt], ["Paris."], judge=endpoint).iloc[0]
        finally:
            server.kill()
    # A model this small seldom keeps to the format. Either it did, or the row says that it did not.
    assert (row["kind"] in ("answer", "refusal", "degraded")) != (
        row["note"] == f"the judge {SMOL} gave no usable kind"
    )
