"""Whether a rescue or a stop has saved, and where."""

from __future__ import annotations

import enum
import re

from collsafe.cli.report.record import Record


class Saved(str, enum.Enum):
    """The values of a record's field ``saved``."""

    SAVED = "saved"
    RETURNED = "returned"
    """The user's function has returned, and nobody has checked what it wrote."""
    FAILED = "failed"
    NOTHING_NEW = "nothing new"
    NOTHING_SAVED = "nothing saved"
    UNKNOWN = "unknown"

    @property
    def is_loss(self) -> bool:
        return self in (Saved.FAILED, Saved.NOTHING_SAVED)


# The records of 0.2.0 have only a sentence, which is one of these.
_SENTENCES = {
    Saved.FAILED: re.compile(r"The rescue's save failed"),
    Saved.NOTHING_SAVED: re.compile(r"Nothing was saved"),
    Saved.RETURNED: re.compile(r"The rescue's save was called"),
    Saved.NOTHING_NEW: re.compile(r"(Rank \d+|All ranks) had no new update"),
    Saved.SAVED: re.compile(r"(Rank \d+|All ranks) (saved|found) "),
}
_PATH_IN_SENTENCE = re.compile(
    r"(?:saved the (?:state after \d+ updates|weights) in|saved(?! the state)|found) "
    r"(.+?)(?: written already)?\.(?:$| They are no| An earlier run)"
)
_MAX_SENTENCE_CHARACTERS = 5000


def outcome_of(record: Record) -> Saved:
    if "saved" in record.more:
        return next((saved for saved in Saved if saved == record.text("saved")), Saved.UNKNOWN)
    for saved, sentence in _SENTENCES.items():
        if sentence.match(record.message):
            return saved
    return Saved.UNKNOWN


def path_of(record: Record) -> str:
    """Where the checkpoint is. Empty if there is none, or if the record does not say."""
    if outcome_of(record) is not Saved.SAVED:
        return ""
    if "path" in record.more:
        return record.text("path")
    found = _PATH_IN_SENTENCE.search(record.message[:_MAX_SENTENCE_CHARACTERS])
    return found[1] if found else ""
