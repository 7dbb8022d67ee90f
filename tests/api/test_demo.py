"""The demo, on a tiny model."""

import pytest
import tiny

import vestige as vg
from vestige.activations.files.ownership import write_file
from vestige.demo import run_demo


def test_a_folder_with_another_run_s_models_is_refused_and_left_as_it_is(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    brief = vg.Training(epochs=1)
    vg.teach(tiny.shared(), [{"prompt": "Hi", "answer": "Ho"}], training=brief, out=tmp_path / "models" / "original")
    write_file(tmp_path / "models" / "forget.jsonl", b"the other run's items", resembles=lambda _: False)
    before = contents()
    with pytest.raises(FileExistsError, match=r"original holds a run with another 'data'.*use another folder"):
        run_demo(tmp_path, tiny.shared(), brief, {"idk": brief})
    assert contents() == before
