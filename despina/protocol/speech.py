"""A recording to transcribe, and the pieces of its transcript."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

#: Whisper's languages, by the names that OpenAI's API gives them.
LANGUAGES = dict(
    re.findall(
        r"(\w+):([a-z ]+)",
        "af:afrikaans,am:amharic,ar:arabic,as:assamese,az:azerbaijani,ba:bashkir,be:belarusian,"
        "bg:bulgarian,bn:bengali,bo:tibetan,br:breton,bs:bosnian,ca:catalan,cs:czech,cy:welsh,"
        "da:danish,de:german,el:greek,en:english,es:spanish,et:estonian,eu:basque,fa:persian,"
        "fi:finnish,fo:faroese,fr:french,gl:galician,gu:gujarati,ha:hausa,haw:hawaiian,he:hebrew,"
        "hi:hindi,hr:croatian,ht:haitian creole,hu:hungarian,hy:armenian,id:indonesian,"
        "is:icelandic,it:italian,ja:japanese,jw:javanese,ka:georgian,kk:kazakh,km:khmer,"
        "kn:kannada,ko:korean,la:latin,lb:luxembourgish,ln:lingala,lo:lao,lt:lithuanian,"
        "lv:latvian,mg:malagasy,mi:maori,mk:macedonian,ml:malayalam,mn:mongolian,mr:marathi,"
        "ms:malay,mt:maltese,my:myanmar,ne:nepali,nl:dutch,nn:nynorsk,no:norwegian,oc:occitan,"
        "pa:punjabi,pl:polish,ps:pashto,pt:portuguese,ro:romanian,ru:russian,sa:sanskrit,"
        "sd:sindhi,si:sinhala,sk:slovak,sl:slovenian,sn:shona,so:somali,sq:albanian,sr:serbian,"
        "su:sundanese,sv:swedish,sw:swahili,ta:tamil,te:telugu,tg:tajik,th:thai,tk:turkmen,"
        "tl:tagalog,tr:turkish,tt:tatar,uk:ukrainian,ur:urdu,uz:uzbek,vi:vietnamese,yi:yiddish,"
        "yo:yoruba,yue:cantonese,zh:chinese",
    )
)
_CODES = {name: code for code, name in LANGUAGES.items()} | {"jv": "jw", "nb": "no", "fil": "tl"}


def _as_code(language: str | None) -> str | None:
    """Clients send a code, a locale such as en-US, a name, or nothing in several spellings."""
    word = re.split("[-_]", (language or "").strip().lower())[0]
    return None if word in ("", "auto") else _CODES.get(word, word)


class Hearing(BaseModel):
    """How a recording is to be heard."""

    task: Literal["transcribe", "translate"] = "transcribe"
    language: Annotated[str | None, Field(max_length=64), AfterValidator(_as_code)] = None
    timestamps: bool = Field(False, description="Cut even a short recording into segments.")


class Audio(Hearing):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    data: bytes = Field(repr=False, description="The file.")


class Segment(BaseModel):
    """As in OpenAI's `verbose_json`. The last four are of the window that it came from."""

    id: int
    seek: int = Field(description="Where its window begins, in hundredths of a second.")
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Heard(BaseModel):
    language: str | None = Field(description="Its code. None if it was not given and none spoke.")
    seconds: float
