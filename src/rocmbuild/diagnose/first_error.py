"""Find the first error of a compiler, an installer or a library, among the warnings before it."""

import itertools
import re

from rocmbuild.diagnose.log import OVERLAP, Block, decode, printable

_MOST_LINES = 12
_WIDTH = 240

# Each begins with a literal, which `re` finds fast. A block with none of them has no error.
_MARKS = tuple(
    re.compile(mark)
    for mark in (
        rb"rror(?::(?!:)|(?<=CMake Error) )",
        rb"MIOpen",
        rb" by GPU",
        rb"ERROR: ",
        rb"fatal: ",
        rb"\xc3\x97 ",
        rb"undefined reference to",
        rb"cannot find -l",
    )
)
# The first line of an error. It is matched from the line's start, so that warnings, commands and
# source code that only mention an error don't count. Before Python 3.11.5 a possessive group
# misbehaves, so only single characters are possessive.
_ERROR = re.compile(
    rb"""\n(?![$#]\ )\ *+
    (?! \d*+\ ?\|\ | FAILED: | (?i:warning|note|hint):
      | fatal:\ (?:not\ a\ git\ repository|No\ names\ found|no\ tag\ exactly)
      | ERROR:\ pip's\ dependency\ resolver )
    (?: (?P<cmake> CMake\ Error(?::|\ at\ |\ in\ ) )
        # Installers print these above the output of a failed build, so a better line may follow.
      | (?P<heading> (?:error:|ERROR:|\xc3\x97)\ (?:Failed\ (?:to\ (?:download\ and\ )?)?build
            | subprocess-exited | [^\n]{0,200}did\ not\ run\ successfully) )
      | (?P<compiler> [^\s:"'][^:\n"']{0,500}+ (?::\d++){0,2} (?::\([^)\n]{0,200}+\))? :[ ]
            (?: (?:fatal\ |internal\ compiler\ )?error:\  | undefined\ reference
              | cannot\ find\ -l ) )
      | (?:fatal\ error|error|ERROR|LLVM\ ERROR|fatal):\  | \xc3\x97[ ]
      | MIOpen(?:\(HIP\))?:?\ Error\b | (?:rocBLAS|rocblaslt)\ error:[ ]
      | Memory\ access\ fault\ by\ GPU | HW\ Exception\ by\ GPU
    )[^\n]*+""",
    re.VERBOSE,
)
_UV_GOES_ON = ("│", "├", "╰", "hint: ")
_SOURCE_OR_NOTE = re.compile(r"\s*\d*\s\|(?: |$)|.{0,1000}: note: |>>> ")


class FirstError:
    def __init__(self) -> None:
        self.text = ""
        self.line_number = 0
        self.settled = False

    def feed(self, block: Block) -> None:
        if self.settled or not any(mark.search(block.plain) for mark in _MARKS):
            return
        text = block.bare.replace(b"\r", b"\n")
        # The next block has the last lines too, and with them the context that follows.
        end = len(block.bare.rsplit(b"\n", block.shared_lines)[0])
        for error in _ERROR.finditer(text, 0, end):
            if not (error["heading"] and self.text):
                self.text = _excerpt(error, block.bare[error.end() : error.end() + OVERLAP])
                self.line_number = block.first_line + block.bare.count(b"\n", 1, error.start() + 1)
                self.settled = not error["heading"]
            if self.settled:
                return


def following_lines(block: Block, line_number: int) -> list[str]:
    """Return the indented lines that continue the message at `line_number`."""
    first, *rest = decode(block.bare).split("\n")[line_number - block.first_line + 1 :][
        :_MOST_LINES
    ]
    inside = itertools.takewhile(lambda line: _indent(line) > _indent(first) and line.strip(), rest)
    return [printable(line[_indent(first) :], _WIDTH) for line in inside]


def _excerpt(error: re.Match[bytes], after: bytes) -> str:
    line, following = decode(error[0][1:]), decode(after).splitlines()[1:]
    margin = _indent(line)

    def belongs(other: str) -> bool:
        if error["cmake"]:
            return not other.strip() or _indent(other) > margin or "Call Stack (" in other
        if error["compiler"]:
            return bool(_SOURCE_OR_NOTE.match(other))
        return (
            not other.strip() or _indent(other) > margin or other.lstrip().startswith(_UV_GOES_ON)
        )

    context = [other for other in itertools.takewhile(belongs, following) if other.strip()]
    lines = [printable(line[margin:], _WIDTH, around="error: ")]
    lines += [printable(other[min(margin, _indent(other)) :], _WIDTH) for other in context]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["  …"]
    return "\n".join(lines)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
