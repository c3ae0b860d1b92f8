"""Extract the rows of a table from the syntax of a programming or markup language."""

import re

from flowsim.support.errors import InputError

_NESTED_LIST = re.compile(r"(?s)(?:\[\s*\[|\{\s*\{)(.*?)(?:[\]}][\s,]*[\]}]|\Z)")
_KEY = re.compile(r"""(\w+)["']?\s*[:=]+[\s\w.(]*$""")  # "table": or T = np.array(
_KEY_PATTERNS = ("table", r"(?!char).*(table|cayley|mult).*", ".*")  # in order of preference
_ELEMENTS = re.compile(r"""["'](?:elements|labels|names)["']\s*:\s*\[([^\[\]]*)\]""")
_LATEX_BODY = re.compile(
    r"(?s)\\begin\{(?:(?:tabular|array)\}\s*(?:\[\w\])?\{(?:[^{}]|\{[^{}]*\})*|\w*matrix)\}"
    r"(.*?)\\end"
)
_LATEX_LAYOUT = re.compile(
    r"\\(?:hline|(?:top|mid|bottom)rule|cline\{.*?\}|multicolumn\{1\}\{.*?\}|(?:cell|row)color\{.*?\}"
    r"|(?:text|math)(?:bf|rm|it|sf|tt)|text|boldsymbol|bm|bf|[(),;! ])|[${}\s]"
)


def extract_rows(text: str, source: str) -> tuple[list[str], str]:
    """Return one string per row of `text`, and the unit that messages count: "line" or "row".

    `source` names the text in error messages.
    """
    text = re.sub(r"(?m)^[ \t]*(#+|%+) .*$", "", text)
    text = re.sub(r"<identity>\s+of\s+\.\.\.|<identity \.\.\.>", "<identity>", text)  # GAP's
    if "&" in text and "\\\\" in text:
        return _extract_latex_rows(text), "row"
    if matches := list(_NESTED_LIST.finditer(text)):
        return _extract_nested_rows(text, matches, source), "row"
    if matlab := re.search(r"(?:\A|=)\s*\[([^\[\];\n]*[;\n][^\[\]]*)\]", text):
        body = re.sub(r"%.*|\.\.\..*\n", " ", matlab[1])
        return [row for row in re.split(r"[;\n]", body) if row.strip()], "row"
    # Sage and Magma put each row of a matrix in brackets.
    return re.sub(r"(?m)^[ \t]*\[([^\[\]\n]*)\][,; \t]*$", r"\1", text).splitlines(), "line"


def _extract_latex_rows(text: str) -> list[str]:
    text = re.sub(r"(?<!\\)%.*", "", text)
    rows = re.split(r"\\\\(?:\[.*?\])?", "\\\\".join(_LATEX_BODY.findall(text)) or text)
    return [_LATEX_LAYOUT.sub("", row).replace("&", "\t") for row in rows]


def _extract_nested_rows(text: str, matches: list[re.Match[str]], source: str) -> list[str]:
    """Return the rows of the list named table, or else of the longest, with any header first."""
    keys = [_KEY.search(text[max(0, match.start() - 80) : match.start()]) for match in matches]
    keyed_bodies = [
        (key[1].lower() if key else "", match[1]) for key, match in zip(keys, matches, strict=True)
    ]
    for pattern in _KEY_PATTERNS:
        if bodies := {body for key, body in keyed_bodies if re.fullmatch(pattern, key)}:
            break
    if len(bodies) > 1 and pattern != _KEY_PATTERNS[-1]:
        raise InputError(f"{source} holds several tables; keep one, or call only that one table")
    body = max(sorted(bodies), key=len).replace("\\\n", "")  # GAP breaks lines with a backslash
    rows = re.split(r"[\]}]", body)
    elements = _ELEMENTS.search(text)
    if elements and _find_quoted_names(elements[1]) == _find_quoted_names(rows[0]) != []:
        rows.insert(0, elements[1])
    return [" ".join(row.replace("'", '"').strip("[{,; \t\n").split()) for row in rows]


def _find_quoted_names(row: str) -> list[str]:
    """Return the quoted names in `row`, sorted."""
    return sorted(re.findall(r"""["'](.*?)["']""", row))
