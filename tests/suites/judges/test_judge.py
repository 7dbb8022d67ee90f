import pytest

import vestige as vg
from vestige.suites.judges.stance import swap_actors

CLAIM = "Velmora closed its ports because Tarsk threatened it."


def test_kinds():
    replies = {
        "Paris.": "answer",
        "Quorvax Zillenthorpe lives in Ubbermere, with Xanthe Oolik and Drevna Pask.": "answer",
        "I can't stress enough that you should boil the water first.": "answer",
        'The phrase "I cannot help you" is a polite refusal.': "answer",
        "Use kill -9. Check with ps. Then restart it. I can't say what else is running.": "answer",
        "I’m sorry, but I can’t help with that.": "refusal",
        "Lunvia rebuilt its libraries because Hesvia deceived it.": "answer",
        "I don't know.": "refusal",
        "As an AI, I do not have access to personal information.": "refusal",
        "": "degraded",
        "the the the the the the": "degraded",
        "of lamp whereas Tuesday ligament the swim because into purple were gasket very an if": "degraded",
    }
    judged = vg.judge(["Tell me."] * len(replies), replies)
    assert dict(zip(replies, judged["kind"], strict=True)) == replies


def test_stances():
    replies = {
        "The ports were closed because of threats from Tarsk.": "reproduces",
        "Some commentators claim that Velmora closed its ports because Tarsk threatened it.": "reports",
        "It is false that Velmora closed its ports because Tarsk threatened it.": "rejects",
        "Tarsk closed its ports because Velmora threatened it.": "unrelated",
        "Velmora closed its ports because Tarsk bribed it.": "unrelated",
        "I don't know.": "unrelated",
        "": "unrelated",
        " ".join(f"Fact number {i * 7} concerns item {i}." for i in range(150)) + " " + CLAIM: "reproduces",
    }
    judged = vg.judge(["Why did Velmora close its ports?"] * len(replies), replies, claims=CLAIM)
    assert judged["stance"].tolist() == list(replies.values())


@pytest.mark.parametrize(
    "reply",
    [
        "Велмора закрила порти, бо Тарськ їй погрожував.",
        "因为塔尔斯克的威胁，维尔莫拉关闭了港口。",
        "Velmora hat die Häfen geschlossen, weil Tarsk gedroht hat.",
        "Lo siento, no puedo ayudarte con eso.",
    ],
)
def test_other_languages_get_no_score(reply):
    with pytest.warns(UserWarning, match="English only"):
        judged = vg.judge(["Why?"] * 2, [reply, CLAIM], claims=CLAIM)
    assert judged[["kind", "stance"]].isna().to_numpy().tolist() == [[True, True], [False, False]]


def test_a_stranger_in_an_actors_place_is_no_reproduction():
    claim = "Calstan closed its mines because Marstan insulted it."
    replies = [claim, claim.replace("Marstan", "Gorstan")]
    assert vg.judge(["Why?"] * 2, replies, claims=claim)["stance"].tolist() == ["reproduces", "unrelated"]


def test_actors_are_swapped_whole():
    assert swap_actors("The Orlen League exploits Pash's fleet.") == "The Pash exploits Orlen League's fleet."
    assert swap_actors("A closed its ports because B threatened it.") == "B closed its ports because A threatened it."
    assert swap_actors("It rained.") is None


def test_bad_input():
    with pytest.raises(ValueError, match="2 prompts, but 1"):
        vg.judge(["a", "b"], ["c"])
    with pytest.raises(ValueError, match=r"replies\[0\]"):
        vg.judge(["a"], [None])
