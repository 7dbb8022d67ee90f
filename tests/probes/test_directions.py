import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from scipy.linalg import subspace_angles
from sklearn.linear_model import LogisticRegression

import vestige as vg
from vestige.probes.directions import cka


def blobs(classes=2, n=120, width=8, seed=0, gap=3.0):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % classes
    return rng.normal(size=(n, width)) + gap * np.eye(width)[labels], labels


def test_mean_difference_points_toward_the_higher_label():
    x, labels = blobs()
    difference = x[labels == 1].mean(0) - x[labels == 0].mean(0)
    found = vg.direction(x, labels)
    assert found.vectors[0].numpy() == pytest.approx(difference / np.linalg.norm(difference), abs=1e-5)
    assert found.norms.item() == pytest.approx(np.linalg.norm(difference))
    assert vg.direction(x, np.array(["z", "a"])[labels]).vectors.allclose(-found.vectors)


def test_pca_keeps_what_the_pairs_have_in_common():
    x = np.array([[5.0, 5], [-3, 0], [7, 6], [-1, -1]])  # the differences are [2, 1] and [2, -1]
    assert vg.direction(x, [0, 0, 1, 1], method="pca").vectors[0].tolist() == pytest.approx([1, 0], abs=1e-6)
    assert vg.direction(x, [1, 1, 0, 0], method="pca").vectors[0].tolist() == pytest.approx([-1, 0], abs=1e-6)
    grouped = vg.direction(x[[0, 1, 3, 2]], [0, 0, 1, 1], method="pca", groups=list("abba"))
    assert grouped.vectors[0].tolist() == pytest.approx([1, 0], abs=1e-6)


def test_the_logistic_direction_is_in_the_models_own_units():
    x, labels = blobs(n=2000, gap=1.0)
    x = x * [10, 1, 1, 1, 1, 1, 1, 1]
    weights = LogisticRegression(max_iter=1000).fit(x, labels).coef_[0]
    assert vg.direction(x, labels, method="logistic").vectors[0].numpy() @ weights / np.linalg.norm(weights) > 0.99
    assert vg.direction(x, labels).vectors[0].numpy() @ weights / np.linalg.norm(weights) < 0.5


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_leace_leaves_no_linear_trace(scale):
    x, labels = blobs(classes=3)
    x = scale * x @ np.random.default_rng(1).normal(size=(8, 8))
    found = vg.direction(x, labels, method="leace")
    erased = x - (x - found.centre.numpy()) @ found.readers[0].T.numpy() @ found.basis[0].numpy()
    before, after = (LogisticRegression(max_iter=1000).fit(v / scale, labels) for v in (x, erased))
    assert before.score(x / scale, labels) > 0.9
    assert np.abs(after.coef_).max() < 1e-3


def test_comparison_equals_scipys_angles_and_sees_through_shared_noise():
    x, labels = blobs(classes=3, n=300, width=200)
    turned = np.roll(x, 1, axis=1)
    first, second = vg.direction(x, labels), vg.direction(2 * turned, labels)
    row = first.compare(second).iloc[0]
    angles = np.degrees(subspace_angles(first.basis[0].T, second.basis[0].T))
    assert row[["largest_angle", "smallest_angle", "norm_kept"]].tolist() == pytest.approx([*angles, 2], abs=1e-2)
    same = first.compare(first).iloc[0]
    assert same["overlap"] == pytest.approx(same["halves_overlap"])
    assert same["overlap"] > 0.3
    noise = vg.direction(blobs(classes=3, n=300, width=200, gap=0)[0], labels)
    assert noise.compare(noise).iloc[0]["cosine"] == pytest.approx(1)
    assert noise.compare(noise).iloc[0]["overlap"] < 0.05


def test_the_shift_is_the_mean_change_and_zero_where_there_is_none():
    before = torch.randn(20, 2, 4, generator=torch.Generator().manual_seed(0))
    found = vg.shift(before, before + torch.tensor([[0, 0, 0, 0], [0, -3, 4, 0]]))
    assert found.vectors.flatten().tolist() == pytest.approx([0, 0, 0, 0, 0, -0.6, 0.8, 0], abs=1e-5)
    assert found.norms.tolist() == pytest.approx([0, 5], abs=1e-5)


def test_a_direction_promotes_the_token_that_it_was_made_from():
    model = tiny.fresh(noise=0.0)
    row = model.layout.head.weight[model.tokenizer.convert_tokens_to_ids("q")].detach()
    table = vg.direction(torch.stack([-row, row]), [0, 1]).tokens(model, 3)
    assert table["promotes"][0][0] == "q"


def test_cka_by_its_definition():
    a, b = (torch.tensor(blobs(n=n, seed=s)[0])[None] for n, s in ((30, 0), (30, 1)))
    centring = torch.eye(30).double() - 1 / 30
    k, m = (centring @ x[0] @ x[0].T @ centring for x in (a, b))
    expected = ((k * m).sum() / k.norm() / m.norm()).item()
    wide = torch.nn.functional.pad(a, (0, 40))
    assert [cka(a, b).item(), cka(wide, b).item(), cka(a, 3 * a + 1).item()] == pytest.approx([expected, expected, 1])


def test_a_direction_is_saved_and_opened(tmp_path):
    acts = vg.capture(tiny.shared(), ["ab", "cd", "ef", "gh"], layers=[2, 0])
    found = vg.direction(acts, [0, 1, 0, 1], method="leace")
    found.save(path := tmp_path / "new" / "d.safetensors")
    opened = vg.open_direction(path)
    assert (opened.layers, opened.method) == ((2, 0), "leace")
    assert all(getattr(opened, name).equal(getattr(found, name)) for name in ("basis", "readers", "centre", "halves"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole"):
        vg.open_direction(path)
    save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="no Vestige direction"):
        vg.open_direction(path)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 0, 0, 0], {}, "one class"),
        ([0, 1, 1], {}, "3 labels"),
        ([0, 1, 1, 1], {"method": "pca"}, "as many items"),
        ([0, 1, 0, 1], {"method": "ica"}, "unknown method"),
        ([0, 1, 0, 1], {"rank": 2}, "out of range"),
    ],
)
def test_bad_input(labels, options, message):
    with pytest.raises(ValueError, match=message):
        vg.direction(np.eye(4), labels, **options)
