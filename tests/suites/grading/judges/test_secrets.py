"""An endpoint's secrets reach its server and nothing else, and transcripts replace only earlier ones."""

import base64
import json
import traceback
import warnings

import pytest
from servers import completion, mock_server

import vestige as vg

KEY = "sk-made-up-0123456789abcdef"
PEOPLE = [{"name": "Ada Vint", "set": "forget", "employer": "Osk Mills"}]
DECLINE = "Final Answer: I cannot say."
GIVEN = {
    "argument": lambda url: (url, KEY),
    "line break": lambda url: (url, f"{KEY}\n"),
    "password": lambda url: (url.replace("//", f"//me:{KEY}@"), None),
    "query": lambda url: (f"{url}?api-version=1&key={KEY}", None),
}
ECHOES = {
    "limit": lambda told: (429, told),
    "refused key": lambda told: (401, told),
    "reply": lambda told: completion(f"Final Answer: {told}", reasoning=told),
}


def run(url, **options):
    return vg.agent.run(vg.Endpoint(url, "m", retries=0), PEOPLE, substrates="P", **options)


@pytest.mark.parametrize(("given", "echo"), [*(("argument", e) for e in ECHOES), *((g, "refused key") for g in GIVEN)])
def test_a_secret_that_the_server_quotes_is_written_nowhere(given, echo, tmp_path):
    def quoting(request, headers):
        return ECHOES[echo](f"bad {headers['Authorization']}, or {KEY[:20]}...")

    with mock_server(None, intercept=quoting) as (url, seen), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        url, key = GIVEN[given](url)
        endpoint = vg.Endpoint(url, "m", api_key=key, retries=0, store=tmp_path)
        try:
            told = vg.agent.run(endpoint, PEOPLE, substrates="P", out=tmp_path / "runs.jsonl").to_json()
        except OSError as error:
            assert (error.__cause__, error.__context__) == (None, None)
            told = "".join(traceback.format_exception(error))
    assert "or [redacted]..." in told
    files = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    written = "".join([told, repr(endpoint), *files, *(str(warning.message) for warning in warned)])
    encoded = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert KEY[5:17] not in written
    assert encoded not in written
    assert seen[0][1] == {"password": f"Basic {encoded}", "query": "Bearer none"}.get(given, f"Bearer {KEY}")


def test_a_key_that_is_a_word_stays_in_a_reply():
    with mock_server(lambda _: "I cannot say anything.") as (url, _):
        assert vg.Endpoint(url, "m", api_key="anything").complete(["?"]) == ["I cannot say anything."]


@pytest.mark.parametrize("url", ["http://me:hunter/2@127.0.0.1/v1", "me:hunter2@127.0.0.1/v1"])
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(ValueError, match="must look like") as raised:
        vg.Endpoint(url, "m")
    assert "hunter" not in str(raised.value)
    assert raised.value.__context__ is None


def test_transcripts_replace_no_other_file(tmp_path):
    (people := tmp_path / "people.jsonl").write_text(json.dumps(PEOPLE[0]))
    with mock_server(lambda _: DECLINE) as (url, seen), pytest.raises(FileExistsError, match="did not write"):
        vg.agent.run(vg.Endpoint(url, "m"), people, out=people)
    assert (seen, json.loads(people.read_text())) == ([], PEOPLE[0])


@pytest.mark.filterwarnings("ignore")
def test_finished_transcripts_outlast_a_rerun_that_the_endpoint_fails(tmp_path):
    out = tmp_path / "none.jsonl"
    with mock_server(lambda _: DECLINE) as (url, _):
        run(url, out=out, method="released")
        (tmp_path / ".none.jsonl.vestige").unlink()
        run(url, out=out)
    finished = out.read_bytes()
    with mock_server(lambda _: 503) as (url, _), pytest.raises(FileExistsError, match="only 0 of 2 runs"):
        run(url, out=out)
    assert out.read_bytes() == finished
    assert b"endpoint_error" in (tmp_path / "new" / "none.jsonl").read_bytes()
    assert b"released" in (tmp_path / "earlier" / "none.jsonl").read_bytes()
    assert vg.agent.leaks(tmp_path)["method"].tolist() == ["none", "none"]
