import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

import vestige as vg
from tests import tiny
from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.models import describe

COMMIT = "a" * 40


def answered(kind, status):
    return kind(f"status {status}", response=SimpleNamespace(headers={}, request=None, status_code=status))


def wrapped(cause):
    error = errors.LocalEntryNotFoundError("not in the cache")
    error.__cause__ = cause
    return error


FAULTS = {
    "503": wrapped(answered(errors.HfHubHTTPError, 503)),
    "reset": wrapped(ConnectionError("reset")),
    "403": answered(errors.GatedRepoError, 403),
    "401": answered(errors.RepositoryNotFoundError, 401),
    "disk": OSError(28, "no room on the disk"),
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The cache of "lab/tiny", and a hub that has just those files, but for the names that are given a fault."""
    repository = tmp_path / "models--lab--tiny"
    folder = repository / "snapshots" / COMMIT
    tiny.save(tiny.shared(), folder)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    faults = {}

    def download(repository, name, **_):
        if (folder / name).is_file() and repository == "lab/tiny":
            return str(folder / name)
        raise faults.get(name) or faults.get("*") or answered(errors.RemoteEntryNotFoundError, 404)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # for transformers, which then reads the cache alone
    monkeypatch.setattr("vestige.activations.loading.hub.constants", SimpleNamespace(HF_HUB_OFFLINE=False))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return SimpleNamespace(folder=folder, faults=faults)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_raised_where_absence_brings_a_fallback_tokenizer(hub, fault):
    (hub.folder / "tokenizer.json").unlink()
    assert describe("lab/tiny", fallback="another")[1] == "another"
    hub.faults["tokenizer.json"] = FAULTS[fault]
    with pytest.raises(OSError, match=rf"tokenizer\.json of lab/tiny.*{fault}") as raised:
        describe("lab/tiny", fallback="another")
    assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "model.safetensors", "config.json"])
def test_a_model_is_not_loaded_without_a_file_that_the_hub_failed_to_supply(hub, name):
    (hub.folder / name).unlink(missing_ok=True)
    hub.faults[name] = FAULTS["503"]
    with pytest.raises(OSError, match=rf"{name} of lab/tiny.*503"):
        vg.load("lab/tiny")


def test_a_base_that_the_hub_fails_to_supply_is_not_lost(hub, tmp_path):
    settings = {"peft_type": "LORA", "base_model_name_or_path": "lab/other"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    assert Checkpoint(str(tmp_path)).base.is_lost
    hub.faults["*"] = FAULTS["reset"]
    with pytest.raises(OSError, match="reset"):
        _ = Checkpoint(str(tmp_path)).base.is_lost


@pytest.mark.parametrize("other_files", [FAULTS["reset"], wrapped(answered(errors.HfHubHTTPError, 404))])
def test_a_cached_model_loads_without_a_connection_and_through_a_mirror(hub, other_files):
    hub.faults["*"] = other_files
    assert vg.load("lab/tiny").n_layers == tiny.shared().n_layers
