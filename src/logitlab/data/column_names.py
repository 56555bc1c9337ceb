"""Classify column names, for the cases where the values alone do not determine a column's type.

Every pattern is matched against the output of `to_lowercase_words`.
"""

import re

# How many years after the current one a two-digit year may lie.
_MAX_FUTURE_YEARS = 10
_MAX_FUTURE_YEARS_OF_EXPIRY = 50

_DATE_REGEX = re.compile(
    r"\b(dates?|dt|dob|birthday|born|datetime|timestamp|fecha|data de)\b|\b(at|on)$"
    r"|(?<!up)(?<!candi)(?<!man)(?<!vali)date$|datum$|날짜|일자|일시|년월일|日付|日期"
)
_NOT_DATE_REGEX = re.compile(
    r"to ?date|\b(days?|since|until|diff|amount|balance|count|sum|total)\b"
)
_CODE_REGEX = re.compile(
    r"(?<!un)(zip|zip ?5|postal|plz|fips|sku|mcc|naics|sic|\bid|\bcd|\bkey|code)$"
    r"|^(id|code?)\b|^(product|item|store|shop|region|category|branch|vendor|supplier) ?(id|no)$"
    r"|코드$|우편번호|郵便番号|コード$"
)
_NOT_CODE_REGEX = re.compile(
    r"\b(day|week|month|year|quarter|period|date|time|lines?|per|of|by|in|num|count|mean|avg)\b"
)
_DURATION_REGEX = re.compile(
    r"duration|elapsed|length|spent|wait|runtime|\b(lap|pace|delay|took|taken|dauer)\b|소요"
)
_PROPER_NAME_REGEX = re.compile(r"name$|\b(names|nom|nombre|nome|naam)\b")
_BIRTH_REGEX = re.compile(r"birth|\b(born|dob|bday)\b|geburt|naissance|nacimiento|생년|生年")
_EXPIRY_REGEX = re.compile(r"expir|matur|\b(due|until|end|valid|renewal)\b|만기")

# Entities that rows belong to. A product, shop or manager is an attribute of a row, not its entity.
_PERSON_WORDS = (
    "customer|cust|client|patient|participant|person|individual|respondent|subscriber|borrower"
    "|applicant|policy ?holder|card ?holder|donor|visitor|subject|subj|user|account|acct"
    "|kunden?|cliente|paciente|고객|환자|회원|顧客|患者|客户"
)
# These name an entity only in combination with one of `_KEY_WORDS`.
_KEYED_ENTITY_WORDS = (
    "member|student|passenger|player|household|policy|loan|card|contract|case|계좌"
)
_ENTITY_WORDS = f"{_PERSON_WORDS}|{_KEYED_ENTITY_WORDS}"
_KEY_WORDS = "id|uid|uuid|guid|no|nr|nbr|num|number|nummer|key|ref|hash|번호|番号|编号"
_EMPLOYEE_WORDS = "employee|emp|staff|worker|직원"
_DEFINITE_ID_PATTERN = (
    rf"(.* )?({_ENTITY_WORDS}) ?({_KEY_WORDS})( hash(ed)?)?|id ?({_ENTITY_WORDS})"
    "|id|uid|uuid|pid|mrn|msisdn|u?subjid"
)
_ENTITY_ID_REGEX = re.compile(rf"{_DEFINITE_ID_PATTERN}|({_PERSON_WORDS})( ?name| e?mail)?")
_PERSONAL_ID_REGEX = re.compile(
    rf"{_DEFINITE_ID_PATTERN}"
    rf"|(.* )?({_ENTITY_WORDS}|{_EMPLOYEE_WORDS}) ?({_KEY_WORDS}|code)( hash(ed)?)?"
)


def to_lowercase_words(name: str) -> str:
    """Return `name` as space-separated lowercase words: `OrderDate` becomes `order date`."""
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    return " ".join(re.split(r"[\W_]+", spaced_name)).strip()


def is_date_name(name: str) -> bool:
    words = to_lowercase_words(name)
    return bool(_DATE_REGEX.search(words) and not _NOT_DATE_REGEX.search(words))


def is_code_name(name: str) -> bool:
    """Return whether `name` suggests nominal codes. `week_id` does not: its values are ordered."""
    words = to_lowercase_words(name)
    return bool(_CODE_REGEX.search(words) and not _NOT_CODE_REGEX.search(words))


def is_duration_name(name: str) -> bool:
    return bool(_DURATION_REGEX.search(to_lowercase_words(name)))


def is_entity_id_name(name: str) -> bool:
    return bool(_ENTITY_ID_REGEX.fullmatch(to_lowercase_words(name)))


def is_personal_id_name(name: str) -> bool:
    """Return whether `name` alone implies ids of people: `employee_id` does, `subject` does not."""
    return bool(_PERSONAL_ID_REGEX.fullmatch(to_lowercase_words(name)))


def is_category_code_name(name: str) -> bool:
    """Return whether `name`, such as `zip`, suggests codes that cannot be entity ids."""
    return is_code_name(name) and not re.search(r"\b(id|key)\b", to_lowercase_words(name))


def is_name_column(name: str) -> bool:
    """Return whether `name`, such as `surname`, suggests a column of proper names."""
    return bool(_PROPER_NAME_REGEX.search(to_lowercase_words(name)))


def infer_max_future_years(name: str) -> int:
    """Return how many years into the future the dates of column `name` may extend."""
    words = to_lowercase_words(name)
    if _BIRTH_REGEX.search(words):
        return 0
    return _MAX_FUTURE_YEARS_OF_EXPIRY if _EXPIRY_REGEX.search(words) else _MAX_FUTURE_YEARS
