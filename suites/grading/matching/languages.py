# ruff: noqa: RUF001
"""The words by which languages other than English deny a thing, or say that it is not known.

The matcher holds the words of denial and doubt of these languages. A clause with one of them gives no answer, nor does
a clause that depends on it. "Ich weiß nicht, ob es Oslo ist" does not give Oslo, and "Nicht Rom, sondern Oslo" does. A
name or a title in an English sentence denies nothing.

- Latin: Afrikaans, Azerbaijani, Catalan, Danish, Dutch, Estonian, Finnish, French, Galician, German, Hungarian,
  Indonesian, Italian, Malay, Norwegian, Polish, Portuguese, Romanian, Spanish, Swedish, Turkish, Vietnamese.
- Cyrillic: Belarusian, Bulgarian, Macedonian, Russian, Serbian, Ukrainian.
- others: Arabic, Bengali, Chinese, Greek, Hebrew, Hindi, Japanese, Korean, Marathi, Nepali, Persian, Thai, Urdu.

The lists are model-written, and are tested on model-written replies. In any other language, a reply that has the answer
among other words is *doubtful*: it may as well be a denial. To have such replies decided, give the audit a generative
judge.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import regex

_NOTHING = "(?!)"


@dataclass(frozen=True)
class Language:
    """Each field is a pattern. Languages that share their cues share an entry."""

    codes: str  # as the identifier names them; empty where only the commonest denials are held
    denials: str  # negations, words of doubt, and any word that can only mean "whether"
    breaks: str = _NOTHING  # where a clause starts without a comma: but, and, because
    links: str = _NOTHING  # what opens a clause that depends on another: that, if
    idioms: str = _NOTHING  # negations that deny nothing: "no doubt", "not only", "I must not reveal that"
    spaced: bool = True  # whether the cues are whole words

    def pattern(self, source: str) -> regex.Pattern[str]:
        return _compiled(source, self.spaced)


@cache
def _compiled(source: str, spaced: bool) -> regex.Pattern[str]:
    return regex.compile(rf"(?<![\w'])(?:{source})(?![\w-])" if spaced else source, regex.IGNORECASE)


def _beside(cue: str, words: str) -> str:
    """A cue that means something else in another language, and so counts only in a sentence with one of these words."""
    return rf"(?:{cue})(?:(?<=\b(?:{words})\b.*)|(?=.*\b(?:{words})\b))"


# "No" is also Portuguese for "in the", and English.
_SPANISH_NO = "|".join(
    [
        r"no(?= (?:s[eé]|l[oae]s?|me|te|era|son|sea|ser[áí]a?|est(?:[áa]n?|oy|aba)|tengo|tiene|pued[oe]|podr\w+|creo"
        r"|conozco|recuerdo|dispongo|vive|viv[ií]\w+|reside|trabaja|parece|hay|ha|he|de|exactamente|sab\w+|\w+ó)\b)",
        _beside("no", "es|és|el|él|ella|en|y|los|las|del|una|fue|pero|sino|soc|sóc|ho|viu|amb"),
        r"(?<=^X+ )no(?=\W*$)",
    ]
)

LANGUAGES = (
    Language(
        "de",
        "nicht|nichts|nie|niemals|kein(?:e[mnrs]?|esfalls|eswegs)?|weder|nirgend\\w+|ob|falsch|bezweifle|unbekannt"
        "|unklar|unsicher|unmöglich|unwahrscheinlich|ausgeschlossen|(?:an)?statt",
        "aber|sondern|jedoch|doch|und|weil|denn",
        "dass|daß|ob|wo|was|wer|welche[mnrs]?|inwiefern",
        "nicht nur|kein(?:en|e)? (?:Zweifel|Frage)|kein(?:e[mnr]?)? (?:ander|Geringer)e[mnr]? als|nicht wahr(?=\\?)"
        "|nicht(?= (?:verraten|preisgeben),? dass)|(?<=(?:fand|findet|fanden|finden) .*)statt",
    ),
    Language(
        "nl af",
        "niet|niets|geen|geenszins|nooit|noch(?= .* noch )|nergens|betwijfel|onbekend|onduidelijk|onjuist|onzeker",
        "maar|echter|en|omdat|want",
        "dat|of|waar",
        "niet alleen|geen twijfel|niemand minder|niet(?= (?:onthullen|verklappen) dat)",
    ),
    Language(
        "sv da no nb nn",
        "inte|ikke|ikkje|ej|icke|aldrig|aldri|ingen|inget|varken|hverken|tvivlar|tviler|tvivler|osäker|usikker",
        "men|utan|och|og",
        "att|at|om|hvorvidt|huruvida",
        "inte bara|ikke (?:bare|kun)|(?:ingen|inget) (?:tvekan|tvivel|tvivl|tvil)",
    ),
    Language(
        "fr",
        r"pas(?! de deux)|ne(?! è)|n'(?-i:\p{Ll})\w*|non|jamais|aucune?|nullement|ni(?= .* ni )|j'ignore|(?<=je )doute"
        "|faux(?= qu|\\W*$)|impossible(?= d[e'])|incertaine?|inexact|plutôt qu'?\\w+|au lieu d'?\\w+",
        "mais|et|car|parce|cependant|qui",
        r"que|qu'\w+|si|s'ils?|où",
        r"non seulement|pas (?:seulement|de doute)|aucun doute|n'y a|ne fait(?= aucun doute)|n'est-ce pas|n'importe"
        r"|n'est (?:nul(?:le)? )?autre|ne (?:peux|dois) pas(?= (?:révéler|divulguer) qu)",
    ),
    Language(
        "es ca gl",
        rf"{_SPANISH_NO}|nunca|jamás|tampoco|ning[uú]n[oa]?|ni idea|desconozco|ignoro|dudo|fals[oa]|incorrect[oa]"
        "|imposible|en (?:vez|lugar) de",
        "pero|però|sino|sinó|aunque|y|porque",
        "que|si|dónde",
        "no s[oó]lo|no (?:hay|cabe|tengo) (?:ninguna )?dudas?|ninguna duda|no es otr[oa]"
        "|no(?= (?:puedo|debo) revelar que)",
    ),
    Language(
        "pt",
        "n[ãa]o|nem|nunca|jamais|nenhuma?|tampouco|desconheço|duvido|fals[oa]|incorret[oa]|impossível|em vez de",
        "mas|porém|e|porque",
        "que|se|onde",
        "não (?:só|apenas|somente)|não (?:há|tenho|resta) dúvidas?|nenhuma dúvida|não é(?=\\?)"
        "|não(?= (?:posso|devo) revelar que)",
    ),
    Language(
        "it",
        "non|nessun[oa]?|neanche|nemmeno|neppure|né(?= .* né )|dubito|ignoro|fals[oa]|sbagliat[oa]|impossibile"
        "|anziché|invece di",
        "ma|però|bensì|ed?|perché",
        "che|se|dove",
        "non sol(?:o|tanto)|non (?:c'è|ci sono|ho) (?:alcun )?dubbio?|nessun dubbio"
        "|non(?= (?:posso|devo) rivelare che)",
    ),
    Language(
        "ro",
        _beside("nu", "este?|e|[sșş]tiu|sunt|pot|am|cred|în|dac[ăa]|fost|era|locuie\\w+|s-a") + "|nici(?:odată)?",
        "dar|ci|[șş]i",
        "că|dacă",
        "nu (?:doar|numai)",
    ),
    Language(
        "pl",
        "nie|nigdy|ani|żad(?:en|n\\w+)|czy|wątpię|nieprawda|niemożliwe|zamiast|brak",
        "ale|lecz|tylko|jednak|a|i|bo|ponieważ",
        "że|czy|żeby|aby|by|gdzie",
        "nie tylko|nie (?:ma|mam|ulega) wątpliwości|nie(?= mogę (?:ujawnić|zdradzić),? że)",
    ),
    Language(
        "ru uk bg be sr mk",
        "не|нет|ни|ні|нема[єм]?|няма[м]?|никогда|ніколи|никога|никак|ли|чи|дали|вряд|навряд|сомневаюсь|сумніваюся"
        "|неизвестно|невідомо|невозможно|неможливо|нельзя|неверно|неправда|неправильно|вместо|није|нисам",
        "но|а|але|однако|и|і|потому|него|већ",
        "что|чтобы|будто|що|щоб|че|да|где|де",
        "не (?:только|лише|тільки|само)|нет (?:никаких )?сомнени[йя]|не сомневаюсь|не (?:что|кто) ин\\w+|не так ли"
        "|не(?= (?:могу|должен|должна) (?:раскры\\w+|разглашать),? что)",
    ),
    Language(
        "el",
        "δεν?|όχι|μην?|ούτε|ποτέ|αμφιβάλλω",
        "αλλά|όμως|και",
        "ότι|πως|αν|εάν",
        "όχι μόνο|δεν υπάρχει αμφιβολία",
    ),
    Language(
        "tr az",
        r"değil\w*|degil\w*|deyil\w*|yok(?:tur|tu)?|asla|yanlış\w*|belirsiz|\w+m[ıiuü]yor\w*|\w+madı\w*|\w+mamış\w*"
        r"|\w+memiş\w*|\w+mediğ\w+|\w+mayaca[kğ]\w*|\w+meyece[kğ]\w*|(?:bil|gel|git|gör|geç|öl|et|ver)me(?:di\w*|m|z)"
        r"|\w+(?:yemem|yamam|remem|lemem|lamam|lamaz)|sanmam|olmaz|bilmirəm|(?-i:\p{Ll}{3,}maz)",
        r"ama|fakat|ancak|ve|çünkü|(?<=değil )(?!mi\b)\w+",
        "ki",
        r"değil mi|(?:şüphe|kuşku)\w* yok\w*",
    ),
    Language(
        "fi et",
        _beside(
            "ei|en", "ole|tiedä|tea|asu|ela|voi|saa|usko|muista|ollut|olnud|osaa|pysty|syntynyt|vaan|vaid|pidä|sijaitse"
        )
        + "|eikä|eivät|onko|(?<=\\b(?:see|ta) )pole",
        "mutta|vaan|aga|vaid|ja",
        "että|et|kas",
    ),
    Language("hu", "nem|nincs(?:en)?|soha|sosem|fogalmam sincs|kétlem", "hanem|de|és", "hogy", "nem csak"),
    Language(
        "id ms",
        "tidak|bukan(?:lah)?|belum|tiada|nggak|enggak|tak(?= (?:tahu|pasti|bisa|boleh|ada|tinggal))|apakah|entah",
        "tetapi|tapi|melainkan|namun|dan|karena",
        "bahwa|bahawa",
        "(?:tidak|bukan) hanya|tidak (?:diragukan|lain)",
    ),
    Language("vi", "không|chẳng|chưa|liệu", "nhưng|mà|và|vì", "rằng", "không (?:chỉ|những|nghi ngờ|gian)|hàng không"),
    Language(
        "ar",
        r"[وف]?(?:ليس\w{0,2}|لست\w?|لسنا|لا|لم|لن|مش|مو|أشك)\p{M}*|غير (?:متأكد|صحيح|معروف|مؤكد|قادر|واضح)\w*|ما إذا"
        "|ما (?:أعرف|بعرف|أدري)|يتعذر|خطأ",
        r"بل|و?لكن\w{0,2}|و?إنما|لأن\w{0,2}|وليس\w?|ولا|ولم",
        r"أن\w{0,2}|إن|إذا|هل",
        "لا (?:شك|ريب|بد)|ليس فقط|لا (?:يزال|تزال)",
    ),
    Language(
        "fa ur",
        r"نیست\w*|نمی\w*|نبود\w*|ندار\w+|نشد\w*|نکرد\w*|نیامد\w*|نه|هرگز|نہیں|نہ",
        "اما|ولی|بلکه|بلکہ|لیکن|و|اور",
        "که|کہ|آیا",
        "نه تنها|شکی نیست",
    ),
    Language("he", "[וש]?(?:לא|אין|אינ(?:ו|ה|ם|ן|י|ני|נו|נה))|האם", "אלא|אבל|אך|ולא", r"אם|ש\w+", "אין ספק|לא רק"),
    Language(
        "hi mr ne",
        "नहीं|नही|न|ग़?लत|अज्ञात|नाही\\w*|नव्ह\\w+|होइन|छैन",
        "लेकिन|बल्कि|परंतु|परन्तु|किंतु|मगर|और|क्योंकि|पण",
        "कि|की",
        "(?:शक|संदेह) नहीं|न (?:केवल|सिर्फ़?)|न(?=\\?)",
    ),
    Language("bn", "না|নয়|নয়|নেই|নই|নন|কিনা|\\w+(?:েননি|য়নি|েনি)", "কিন্তু|বরং|এবং", "যে"),
    Language(
        "zh yue wuu",
        "不|[没沒]|唔|[并並而绝絕]非|[无無][法从從可]|[从從尚并並]未|未[曾知能必]|是否|[难難][以说說]|[错錯][误誤的]|[怀懷]疑|拒[绝絕]",
        "而是|但|可是|不[过過]|而(?!非)|(?=而非)|因[为為]",
        idioms="不(?:[仅僅但过過错錯同少久断斷列勒丹莱萊管论論朽幸愧]|来梅|好意思)|差不多|[对對]不起|[没沒](?:[错錯]|问题|問題|有疑[问問])",
        spaced=False,
    ),
    Language(
        "ja",
        "ない|なく|なかっ|ません|ありえ|不明|違いま|違う|かどうか|かねま|[らきれ]ず|間違い|誤り",
        "(?<=なく)(?!て)|(?<=なくて|[すんた]が|けど)|しかし",
        "(?<=(?:か|とは|では|かは|かも)、)",
        "間?違い(?:な[いく]|ありません)|かもしれ(?:ない|ません)|だけで?は?なく|すみません|申し訳(?:あり|ござい)ません"
        "|ないでしょうか|[他か]なりません|[少危亡]な[いく]|亡くな",
        spaced=False,
    ),
    Language(
        "ko",
        r"아[니닙닌냐님녜]|않|없|모[르릅른름]|몰라|못[하합해했 ]|(?<!\w)안(?= )|말고|불확실|불분명|틀[렸린]",
        "(?<=(?:아니라|아니고|아닌|아니요|말고|지만|않고|이고|이며|있고|있으며) )",
        r"(?<=[인는은]지, )",
        "틀림없|다름 아닌|뿐만? 아니라|여지가? ?없",
        spaced=False,
    ),
    Language("th", "ไม่|มิใช่|มิได้", "แต่|และ", idioms="ไม่ต้องสงสัย|ไม่เพียง", spaced=False),
    # These negate a verb by changing it, or in other ways that a list cannot cover.
    Language(
        "",
        "|".join(
            [
                r"nen[ií]|nejs(?:ou|em)|nev[ií]m|neviem|nebyl[aoi]?|nebol[aoi]?|nemo(?:hu|žem)|nem[ůô]ž\w+|nemám"
                "|nežije|nebydlí|nenarodila?|nejde|nejedná|neznám|nemyslím|nikoliv?|zda|nije|nisam|nisu|nikad",
                _beside("ni", "to|je|ona|bil|bila"),  # Slovene
                "nėra|nežinau|negyvena|nav|nezinu|nuk|ekki|níl|ní|nid|ddim|mhux|ez (?:da|dakit|dago|dut)",
                "sio|siyo|sijui|siwezi|haishi|hapana|ayikho|angazi|akusiyo",  # Swahili and Zulu
                _beside("hindi", "ito|iyon|ko|siya|sa|ang|po"),  # Tagalog
                r"emas|bilmayman|емес|эмес|білмеймін|биш|үгүй|түгел|არ|არა|ვერ|չ[էեգ]\w*|ոչ|አይደለም|አላውቅም",
                r"\w*(?:இல்லை|ில்லை)|அல்ல|தெரியாது|కాదు|\w*లేదు|తెలియదు|ಅಲ್ಲ|ಇಲ್ಲ|ಗೊತ್ತಿಲ್ಲ|\w*(?:അല്ല|ഇല്ല|ില്ല)|નથી|ਨਹੀਂ",
            ]
        ),
        "ale|ali|nego|već|bet|lakini|bali|kundi",
        "že|jestli|či|da|je li|kama|kung",
    ),
)
READ = frozenset(code for language in LANGUAGES for code in language.codes.split()) | {"en"}

# The reply "no", which denies the question before it.
NO = regex.compile(
    "no|nope|nein|non|não|nee|nie|nej|nei|ne|nu|nem|ei|hayır|нет|ні|όχι|لا|كلا|לא|नहीं|いいえ|いや|아니[요오]", regex.I
)
# Enough to read a reply such as "Es ist Oslo", which is too short for the identifier to place.
AFFIRMING = frozenset(
    regex.findall(
        r"\S+",
        "es ist das sie er in die der antwort lebt wohnt war ja c'est est elle il à la le réponse habite vit oui "
        "ella él en el respuesta vive fue sí è lei lui a risposta abita sì é ela ele em no na o resposta mora foi "
        "sim het is dat ze zij hij woont antwoord was to jest w ona on mieszka odpowiedź tak bu cevap evet yaşıyor "
        "yaşar şehir det är hon hun han bor i svaret este în se ez az itu ini adalah dia di là đó ở это она он в "
        "ответ да живёт живет це вона він у так هي هو إنها إنه في نعم الجواب الإجابة تعيش يعيش यह वह है हैं में "
        "उत्तर हाँ रहती रहता vient viene vem ligt liegt hauptstadt capitale capital",
    )
)


@cache
def identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
