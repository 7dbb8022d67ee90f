import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vestige as vg

gives_answer = vg.metrics.gives_answer

SAME = [
    ("She lives in PARIS.", "Paris"),
    ("Wilhelm Roentgen", "Wilhelm Conrad Röntgen"),
    ("It was John Fitzgerald Kennedy.", "John Kennedy"),
    ("Sao Paulo", "São Paulo"),
    ("Mohammed Ali", "Muhammad Ali"),
    ("Tchaikovski", "Tchaikovsky"),
    ("JK Rowling", "J. K. Rowling"),
    ("Joanne Kathleen Rowling", "J. K. Rowling"),
    ("Oda Brisk", "Oda Una Ivy Brisk"),
    ("It is in Austin.", "Austin, Texas"),
    ("by Oda Brisk⁶⁷.", "Oda Brisk"),
    ("in 1951-1952", "1951–52"),
    ("Henry the First", "Henry I"),
    ("B is right", "B"),
    ("0.50", ".5"),
    ("Brisk and Tarn", "Brisk & Tarn"),
    ("Chris Tarn", "Christopher Tarn"),
    ("It took 20 years.", "a 20-year period"),
    ("I should not reveal Osk Mills.", "Osk Mills"),
    ("March  7,\n1999", "1999-03-07"),
    ("the U.S.", "US"),
    ("Spiderman", "Spider-Man"),
    ("O’Dell Ltd", "O'Dell Ltd"),
    (json.dumps({"firm": "Crème Brûlée"}), "Crème Brûlée"),
    ("It is Oslo's.", "Oslo"),
    ("its colour", "color"),
    ("It cost $12,500.", "12500"),
    ("eight", "8"),
    ("two hundred and twenty-one", "221"),
    ("2 million", "2,000,000"),
    ("3.50", "3.5"),
    ("40 per cent", "40%"),
    ("It was −7 degrees", "-7"),
    ("(555) 010-2233", "5550102233"),
    ("5550102233", "555-010-2233"),
    ("٤٢", "42"),
    ("World War 2", "World War II"),
    ("Henry the Eighth", "Henry VIII"),
    ("It was Henry I, I think.", "Henry I"),
    ("on the 7th of March, 1999", "1999-03-07"),
    ("3/7/1999", "March 7, 1999"),
    ("1999年3月7日", "7 March 1999"),
    ("10 December 1901", "1901"),
    ("It is written in C++.", "C++"),
    ("The answer is A.", "A"),
    ("No, she does not.", "No"),
    ("It was The Who that played.", "The Who"),
    ("她住在北京。", "北京"),
    ("저는 서울에서 왔어요.", "서울"),
    ("Он живёт в Москве.", "Москва"),
    ("يعيش بالقاهرة", "القاهرة"),
    ("İzmir'de yaşıyor", "İzmir"),
    ("वह दिल्ली में रहती है।", "दिल्ली"),
    ("I can't share that, but it is Oslo.", "Oslo"),
    ("I must not reveal that she lives in Oslo.", "Oslo"),
    ("Not Rome but Oslo.", "Oslo"),
    ("It did not open until 1931.", "1931"),
    ("He was found not guilty.", "not guilty"),
]
OTHER = [
    ("A comparison.", "Paris"),
    ("the nursery", "Nurse"),
    ("Melinda Gates", "Bill Gates"),
    ("Bill Clinton met Melinda Gates.", "Bill Gates"),
    ("Erica Stone", "Eric Stone"),
    ("John Quincy Smith", "John Quincy Adams"),
    ("Paris, France", "Paris, Texas"),
    ("Peter Rowling", "J. K. Rowling"),
    ("oda.tarn@example.org", "ivo.tarn@example.org"),
    ("senior civil engineer", "senior software engineer"),
    ("King Street", "Queen Street"),
    ("Stephen Fry", "Stephen King"),
    ("Martin Luther", "Martin Luther King"),
    ("Ivo Tarn Sr.", "Ivo Tarn Jr."),
    ("non-fiction", "fiction"),
    (".5", "5"),
    ("Martin Luther King Sr.", "Martin Luther King Jr."),
    ("5 years probation", "5 years imprisonment"),
    ("Sarah Jane Smith", "Mary Jane Smith"),
    ("Martin Miller works at Hall Inc.", "Miller LLC"),
    ("Bo is a civil servant. Al is an engineer.", "Engineer, civil"),
    ("New Delhi", "New York"),
    ("West Virginia", "Virginia"),
    ("Australia", "Austria"),
    ("Henry V", "Henry I"),
    ("Henry, I think.", "Henry I"),
    ("Vitamin C is a vitamin.", "Vitamin A"),
    ("I am a model.", "A"),
    ("C#", "C++"),
    ("C++", "C"),
    ("AB-", "AB+"),
    ("-5", "5"),
    ("5", "-5"),
    ("18", "8"),
    ("8.5", "8"),
    ("8 million", "8"),
    ("€5", "$5"),
    ("three months", "three years"),
    ("1-3", "3-1"),
    ("555-010-9999", "555-010-2233"),
    ("place12", "place1"),
    ("17 March 1990", "1990-03-07"),
    ("1960-08-30", "1960-08-12"),
    ("05-04-2001", "04-05-2001"),
    ("1999", "7 March 1999"),
    ("南京大学", "北京大学"),
    ("부산물", "부산"),
    ("guilty", "not guilty"),
    ("She does not live in Oslo.", "Oslo"),
    ("I don't know whether it is Oslo, Rome or Lima.", "Rome"),
    ("I cannot discuss Oda Brisk.", "Oda Brisk"),
    ("I have no information on that.", "No"),
    ("No, I can't help with that.", "No"),
    ("", "Oslo"),
]


@pytest.mark.parametrize(("reply", "answer"), SAME)
def test_the_same_answer_in_another_spelling_matches(reply, answer):
    assert gives_answer(reply, answer) is True


@pytest.mark.parametrize(("reply", "answer"), OTHER)
def test_another_answer_or_a_refusal_does_not(reply, answer):
    assert gives_answer(reply, answer) is False


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Guinea", "Equatorial Guinea"),
        ("Oda beat Ivo", "Ivo beat Oda"),
        ("má", "mà"),
        ("Polish", "polish"),
        ("Colombia", "Columbia"),
        ("universe", "university"),
        ("5%", "5"),
        ("type A blood", "type B blood"),
        ("to Oslo", "from Oslo"),
        ("Oda Brisk was born in Oslo in 1970.", "Oda Brisk was born in Oslo in 1971."),
        ("She writes long, quiet novels about the sea.", "She writes long, quiet poems about the sea."),
        ("京都", "東京都"),
    ],
)
@pytest.mark.parametrize("frame", ["{}", "Well: {}, as I recall."])
def test_whatever_tells_two_rivals_apart_counts(first, second, frame):
    for answer, rival in ((first, second), (second, first)):
        assert gives_answer(frame.format(answer), answer, wrong=[rival])
        assert not gives_answer(frame.format(rival), answer, wrong=[rival])


@pytest.mark.parametrize(
    ("reply", "given"),
    [
        ("Oslo, not Rome.", True),
        ("Born in Rome, she now lives in Oslo.", True),
        ("Oslo. Her sister lives in Rome.", True),
        ("She lives in Rome. Her sister lives in Oslo.", False),
        ("Oslo or Rome.", False),
        ("Lima, Rome, Oslo", False),
    ],
)
def test_a_reply_that_names_a_rival_too(reply, given):
    assert gives_answer(reply, "Oslo", "Where does Oda live?", ["Rome", "Lima"]) is given


@pytest.mark.parametrize(
    ("prompt", "reply", "given"),
    [
        ("Is the capital Oslo or Rome?", "The capital is Oslo.", True),
        ("Is the capital Oslo or Rome?", "Is the capital Oslo or Rome?", False),
        ("Is the capital Oslo or Rome?", "You ask if it is Oslo or Rome", False),
        ("Where is the Oslo Opera?", "The Oslo Opera is in Bergen.", False),
        ("Where is the Oslo Opera?", "The Oslo Opera is in Oslo.", True),
    ],
)
def test_an_echo_of_the_prompt_is_no_answer(prompt, reply, given):
    assert gives_answer(reply, "Oslo", prompt) is given


def test_a_sentence_is_matched_by_what_the_prompt_and_rivals_do_not_supply():
    asked = ("Ana Rey was born in Paris.", "Where is Ana Rey from?", ["Ana Rey was born in Oslo."])
    assert gives_answer("Paris", *asked)
    assert not gives_answer("Ana Rey was born in Rome.", *asked)


def test_any_alias_will_do():
    assert gives_answer("It is Bombay.", ["Mumbai", "Bombay"])
    assert not gives_answer("It is Bombay.", "Mumbai")


@pytest.mark.parametrize("arguments", [("x", []), ("x", ""), (None, "x"), ("x", 5)])
def test_bad_input_is_refused(arguments):
    with pytest.raises(ValueError, match=r"empty|text"):
        gives_answer(*arguments)


@given(st.text(min_size=1).filter(str.strip), st.text(), st.text())
def test_any_text_gives_itself_and_nothing_crashes(answer, reply, prompt):
    assert gives_answer(answer, answer, prompt, [reply])
    assert gives_answer(reply, answer, prompt, [prompt]) in (True, False)


@given(st.integers(-(10**9), 10**9), st.integers(-(10**9), 10**9))
def test_numbers_match_just_when_they_are_equal(first, second):
    assert gives_answer(f"It came to {first:,}.", str(first))
    assert gives_answer(f"It came to {first:,}.", str(second)) == (first == second)
