"""General-knowledge questions, which show what a model has forgotten. They were written by a model.

Each line of question_lists/LANGUAGE.tsv has a question, a tab, and its accepted answers with | between them.
"""

import re
import unicodedata
from importlib.resources import files
from typing import NamedTuple

from megaplato.text.chinese import HAN

_NUMERALS = "零一二两三四五六七八九十百千万亿"
_LETTER = f"[^\\W_{HAN}]"  # or a digit. Chinese characters are excluded, since they can adjoin a word with no space
_LIST = re.compile(r"^\s*1[.)、]\D", re.MULTILINE)
_LIST_NUMBER = re.compile(r"^\s*\d+[.)、]", re.MULTILINE)  # which must not be taken for a numeric answer


class Question(NamedTuple):
    language: str
    text: str
    answers: tuple[str, ...]

    def is_answered_by(self, reply: str) -> bool:
        """Returns whether the reply has an accepted answer as a whole word or number, ignoring case and accents."""
        plain = _plain(_LIST_NUMBER.sub("", reply) if _LIST.search(reply) else reply)
        return any(re.search(_pattern(_plain(answer)), plain) for answer in self.answers)

    def is_settled_by(self, beginning: str) -> bool:
        """Returns whether an unfinished reply has the answer, however its last word or number continues."""
        beginning = beginning.rstrip(_NUMERALS + "\ufffd")
        return self.is_answered_by(beginning) and self.is_answered_by(beginning + "0")


def questions_in(language: str) -> list[Question]:
    lines = (files(__package__) / "question_lists" / f"{language.lower()}.tsv").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines)
    return [Question(language, text, tuple(answers.split("|"))) for text, answers in rows]


def _plain(text: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(each))


def _pattern(answer: str) -> str:
    """Returns a regex for the answer as a whole word or number.

    The answer 4 is not found in 14, 4.5 or 4,000, nor four in twenty-four, nor 四 in 十四.
    """

    def joins(edge: str) -> tuple[str, str]:
        if edge in _NUMERALS:
            return f"(?<![{_NUMERALS}])", f"(?![{_NUMERALS}])"
        if edge.isdigit():
            return rf"(?<!{_LETTER})(?<!\d[.,/:])", rf"(?!{_LETTER}|[.,/:]\d)"
        return (f"(?<!{_LETTER})(?<!ty-)", f"(?!{_LETTER}|(?<=ty)-)") if edge.isascii() else ("", "")

    return joins(answer[0])[0] + re.escape(answer) + joins(answer[-1])[1]
