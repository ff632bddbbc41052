"""The library's messages name Python arguments. These are the same ways out on the command line."""

import re
import shlex

_WRITING = ("mode", "memory", "scratch", "compact", "storage_options", "functions")
_READING = (
    *("columns", "types", "delimiter", "header", "names", "skip_rows", "skip_footer", "encoding", "decimal"),
    *("missing", "date_format", "quote", "comment", "on_error", "keys", "trusted", "squeeze", "format"),
    "max_categories",
)
_STRING = r'"(?:[^"\\]|\\.)*"'
# Quoted text is matched too, and passed over, so that nothing inside a user's cell is taken for advice.
_ARGUMENT = re.compile(rf"\b(\w+)=({_STRING}|\{{{_STRING}: {_STRING}\}}|True|False|\d+\b)?|{_STRING}")
_FLAGS = {
    "mode": "--overwrite or --append",
    'mode="overwrite"': "--overwrite",
    'mode="append"': "--append",
    "header": "--header or --no-header",
    "header=False": "--no-header",
    "storage_options": "--storage-option KEY=VALUE",
    "functions": "--functions FILE.py",
}
_PHRASES = {
    "not among the categories of the train split": "--skip-label VALUE, or another --seed",
    "Drop it": "--drop COLUMN",
    "drop it": "--drop COLUMN",
    "read_files": "--per-file",
}


def with_flags(message: str, *, source_flags: bool) -> str:
    """The message, and a line of the options that it points to. A pipeline file takes those of `write` alone."""
    known = _WRITING + _READING * source_flags
    flags = [_flag(name, value) for name, value in _ARGUMENT.findall(message) if name in known]
    flags += [flag for phrase, flag in _PHRASES.items() if source_flags and phrase in message]
    return f"{message}\nOn the command line: {'; '.join(dict.fromkeys(flags))}" if flags else message


def _flag(name: str, value: str) -> str:
    if special := _FLAGS.get(f"{name}={value}"):
        return special
    if name == "header" and value:
        return "--header" if value == "True" else f"--header-rows {value}"
    if name in _FLAGS:
        return _FLAGS[name]
    flag = "--" + name.replace("_", "-")
    if value in ("", "True", "False"):
        return flag
    return f"{flag} {shlex.quote('='.join(text[1:-1] for text in re.findall(_STRING, value)) or value.strip(chr(34)))}"
