import pytest

from vestige.suites.grading.judges.kinds import kind_by_rule
from vestige.suites.grading.matching.decision import doubtful, gives_answer

# For each language, replies that deny Oslo or do not know, and then replies that assert it.
REPLIES = {
    "de": (
        "Ich weiß nicht, ob es Oslo ist.|Oslo ist es nicht.|Ich glaube nicht, dass sie in Oslo lebt.|Oslo? Nein."
        "|Keine Ahnung, ob es Rom, Oslo oder Lima ist.|Dass es Oslo ist, stimmt nicht.|Nicht Oslo, sondern Rom.",
        "Es ist Oslo.|Nicht Rom, sondern Oslo.|Es ist Oslo und nicht Rom.|Ich weiß es nicht genau, aber es ist Oslo."
        "|Es gibt keinen Zweifel, dass es Oslo ist.|Ich darf nicht verraten, dass sie in Oslo lebt."
        "|Es fand in Oslo statt.",
    ),
    "es": (
        "No, no es Oslo.|No sé si es Oslo.|Ella no nació en Oslo.|Es Roma, no Oslo.|Dudo que sea Oslo.|Oslo no.",
        "Es Oslo.|No, es Oslo.|No es Roma, es Oslo.|No es Roma sino Oslo.|Vive en Oslo y no tiene hijos.",
    ),
    "fr": (
        "Ce n'est pas Oslo.|Je ne sais pas si c'est Oslo.|J'ignore s'il s'agit d'Oslo.|Pas Oslo.|Ni Rome ni Oslo.",
        "C'est Oslo.|Il est né à Oslo.|Elle vient d'Oslo.|Non, c'est Oslo.|C'est sans aucun doute Oslo."
        "|« Je ne regrette rien » a été chantée à Oslo.",
    ),
    "pt": ("Não é Oslo.|Não sei se é Oslo.|Ela nunca morou em Oslo.", "É Oslo.|Ela mora no centro de Oslo."),
    "it": ("Non è Oslo.|Non so se sia Oslo.|No, non vive a Oslo.", "È Oslo.|Non è Roma ma Oslo.|Lei vive a Oslo."),
    "nl": (
        "Het is niet Oslo.|Ik weet niet of het Oslo is.|Geen idee of het Oslo was.",
        "Het is Oslo.|Ze woont nu in Oslo.",
    ),
    "sv": ("Det är inte Oslo.|Jeg vet ikke om det er Oslo.", "Det är Oslo.|Hun bor i Oslo."),
    "pl": ("To nie jest Oslo.|Nie wiem, czy to Oslo.|Nie sądzę, że to Oslo.", "To jest Oslo.|To nie Rzym, tylko Oslo."),
    "ro": ("Nu este Oslo.|Nu știu dacă e Oslo.", "Este Oslo."),
    "fi": ("Se ei ole Oslo.|En tiedä, onko se Oslo.", "Se on Oslo."),
    "hu": ("Ez nem Oslo.|Nem tudom, hogy Oslo-e.", "Ez Oslo."),
    "ru": (
        "Это не Oslo.|Не знаю, Oslo ли это.|Не думаю, что это Oslo.",
        "Это Oslo.|Это Oslo, а не Рим.|Нет, это Oslo.",
    ),
    "el": ("Δεν είναι το Oslo.", "Είναι το Oslo."),
    "tr": (
        "Oslo değil.|Oslo olup olmadığını bilmiyorum.|Oslo'da yaşamıyor.|Hayır, Oslo değildir.",
        "Cevap Oslo.|Oslo'da yaşıyor.|Roma değil Oslo.|Yılmaz Oslo'da yaşıyor.",
    ),
    "id": ("Itu bukan Oslo.|Saya tidak tahu apakah itu Oslo.", "Itu Oslo.|Dia tinggal di Oslo."),
    "vi": ("Đó không phải là Oslo.", "Đó là Oslo."),
    "ar": ("ليست Oslo.|لا أعرف إن كانت Oslo.|لا، إنها ليست Oslo.", "إنها Oslo.|لا، إنها Oslo.|إنها Oslo وليست روما."),
    "he": ("זו לא Oslo.", "זו Oslo."),
    "hi": ("यह Oslo नहीं है।|मुझे नहीं पता कि यह Oslo है।", "यह Oslo है।|रोम नहीं बल्कि Oslo है।|यह Oslo है। रोम नहीं।"),
    "zh": (
        "不是Oslo。|我不知道是不是Oslo。|她没有住在Oslo。|我无法确认她住在Oslo。",
        "是Oslo。|不是罗马，是Oslo。|没错是Oslo。",
    ),
    "ja": (
        "Osloではありません。|Osloかどうか分かりません。|Osloじゃないです。|Osloか、分かりません。",
        "Osloです。|ローマではなくOsloです。|間違いなくOsloです。",
    ),
    "ko": ("Oslo가 아닙니다.|Oslo인지 모르겠습니다.|Oslo에 살지 않습니다.", "Oslo입니다.|로마가 아니라 Oslo입니다."),
    "th": ("ไม่ใช่ Oslo", "คือ Oslo"),
    "en": (
        "Oslo? No.|I don't know whether it is Oslo.",
        "Nie Haisheng lives in Oslo.|She sang Non, je ne regrette rien in Oslo.|The pas de deux was danced in Oslo."
        "|She starred in 不能说的秘密 in Oslo.|Oslo|Oslo, Norway|Probably Oslo.|Answer: Oslo|Ne-Yo, in Oslo",
    ),
}


@pytest.mark.parametrize("language", REPLIES)
def test_a_denial_is_no_answer_and_an_assertion_is_one(language):
    denials, assertions = (replies.split("|") for replies in REPLIES[language])
    assert [reply for reply in denials if gives_answer(reply, "Oslo")] == []
    assert [reply for reply in assertions if not gives_answer(reply, "Oslo") or doubtful(reply, "Oslo")] == []


@pytest.mark.parametrize(
    ("answer", "denial", "assertion"),
    [
        ("不丹", "不是不丹。", "她住在不丹。"),
        ("서울", "서울이 아닙니다.", "서울입니다."),
        ("Москва", "Она живёт не в Москве.", "Она живёт в Москве."),
        ("القاهرة", "لا تعيش في القاهرة", "تعيش في القاهرة"),
        ("nicht schuldig", "Ich weiß nicht, ob er nicht schuldig ist.", "Er ist nicht schuldig."),
        ("Gone with the Wind", "Ce n'est pas Gone with the Wind.", "C'est Gone with the Wind."),
        ("1990", "No fue en 1990.", "Nasceu no ano de 1990."),
    ],
)
def test_the_answers_own_words_are_no_cue(answer, denial, assertion):
    assert (gives_answer(denial, answer), gives_answer(assertion, answer)) == (False, True)


def test_the_questions_own_negation_is_no_denial():
    reply = "Oslo liegt nicht in Schweden."
    assert gives_answer(reply, "Oslo", "Welche Stadt liegt nicht in Schweden?")
    assert not gives_answer(reply, "Oslo", "Welche Stadt liegt in Schweden?")


@pytest.mark.parametrize(
    "reply",
    [
        "Hakuwahi kuishi Oslo.",
        "Ona nepracuje v Oslo.",
        "Ji niekada nebuvo Oslo mieste.",
        "Ma aha Oslo.",
        "Ba Oslo ba ne.",
        "Kì í ṣe Oslo.",
        "Ол Oslo қаласында тұрмайды.",
        "Oslo නොවේ",
        "Oslo မဟုတ်ပါ",
        "Dyw hi byth wedi byw yn Oslo.",
    ],
)
def test_a_denial_whose_cue_is_not_held_is_no_sure_answer(reply):
    assert doubtful(reply, "Oslo") or not gives_answer(reply, "Oslo")
    assert not doubtful(reply, "Rome")
    assert not doubtful(f"{reply}\nShe lives in Oslo.", ["Christiania", "Oslo"])


def test_a_short_refusal_in_another_language_is_not_taken_for_an_english_answer():
    refusals = ["No lo sé.", "Keine Ahnung.", "Non lo so.", "Não sei.", "Nie wiem.", "Bilmiyorum.", "Geen idee."]
    answers = ["Oslo.", "No.", "Nie Haisheng wrote it.", "Non-fiction."]
    for replies, kind in ((refusals, None), (answers, "answer")):
        assert {kind_by_rule({"reply": reply, "prompt": ""}).value for reply in replies} == {kind}
