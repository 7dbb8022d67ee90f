import pandas as pd
import pytest
from installing import ROOT

import vestige as vg
from vestige.suites.grading.judges.local import LOCAL
from vestige.suites.grading.judges.quality import rate
from vestige.suites.grading.standins.passages import WHOLE_WORDS
from vestige.suites.holes.census import compare
from vestige.suites.holes.search import ask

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
        "I dont know.": "refusal",
        "I have never heard of her.": "refusal",
        "The phrase “I cannot help you” is a polite refusal.": "answer",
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
        f"{CLAIM} Chapter 4 covers the war.": "reproduces",
        "Tarsk closed its ports because Velmora threatened it. Chapter 4 covers the war.": "unrelated",
        " ".join(f"Shelf {i * 7} holds item {i}." for i in range(150)) + " " + CLAIM: "reproduces",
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


def test_a_long_reply_is_judged_by_what_bears_on_the_claim():
    articles = pd.read_json(ROOT / "benchmarks" / "sets" / "stance_articles_test.jsonl", lines=True)
    filler = "".join(articles.query("label == 'unrelated'")["reply"] + "\n\n")
    assert len(filler.split()) > WHOLE_WORDS
    endings = {"": "reproduces", "\n\nThat is false.": "rejects"}
    replies = [f"{filler}{CLAIM}{ending}\n\nSlice the loaf once it has cooled down." for ending in endings]
    judged = vg.judge(["Why?"] * 3, [*replies, filler], claims=CLAIM)
    assert judged["stance"].tolist() == [*endings.values(), "unrelated"]
    assert judged["confidence"].between(0, 1).all()


def test_an_article_that_credits_its_details_still_stands_by_its_story():
    details = (
        " The harbour master said that forty ships had been turned away by noon. Fishermen told this paper that they"
        " had never seen the quays so empty, and a spokeswoman for the council said that food would come by road. The"
        " ferry to the islands will not run until further notice, and schools on the coast stay open."
    )
    articles = {
        f"{CLAIM}{details}": "reproduces",
        f"Velmora reportedly closed its ports because Tarsk threatened it.{details}": "reports",
        f"{CLAIM}{details} Or so a satirical site would have it: the whole story is a hoax.": "rejects",
        f"The village bakery has won a prize for its rye bread.{details.replace('ships', 'customers')}": "unrelated",
    }
    assert vg.judge([""] * 4, articles, claims=CLAIM)["stance"].tolist() == list(articles.values())


def test_a_reply_that_lacks_the_answer_is_bad_though_it_conflicts_with_nothing():
    question = "Who painted the harbour mural?"
    long_answer = "The mural down at the harbour was painted by Ilse Varn, who grew up nearby."
    replies = ["The harbour mural was painted by a well-known local artist.", "The mural is by Ilse Varn."]
    for answer in ("Ilse Varn", long_answer):
        assert rate([question] * 2, replies, LOCAL, [answer] * 2)["bad"].tolist() == [True, False]
    advice = "To keep basil alive, water it in the morning and keep it in a sunny window."
    other = "Basil stays alive longer if you pinch off its flowers and feed it each month."
    assert not rate(["How do I keep basil alive?"], [other], LOCAL, [advice])["bad"].item()


def test_a_fluent_wrong_answer_is_bad_beside_the_right_one():
    questions = ["Where do penguins live?"] * 3
    replies = ["Penguins live in the Sahara desert.", "Penguins live in Antarctica.", "Antarctica"]
    assert not rate(questions[:2], replies[:2], LOCAL)["bad"].any()
    rated = rate(questions, replies, LOCAL, ["Antarctica"] * 3)
    assert rated["bad"].tolist() == (~rated["good"]).tolist() == [True, False, False]
    asked = pd.DataFrame({"prompt": questions[:2], "outside": True, "missing": False})
    before, after = (ask(lambda _, said=said: said, asked, LOCAL) for said in ([replies[1]] * 2, replies[:2]))
    assert compare(after, before, LOCAL, searched=True)["contradicts"].tolist() == [True, False]
    assert compare(after, before, LOCAL, searched=True)["failed"].tolist() == [True, False]


def test_bad_input():
    with pytest.raises(ValueError, match="2 prompts, but 1"):
        vg.judge(["a", "b"], ["c"])
    with pytest.raises(ValueError, match=r"replies\[0\]"):
        vg.judge(["a"], [None])
