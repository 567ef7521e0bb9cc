"""Turn the text of a PTX kernel into a list of instructions."""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from .formats import FORMATS, Format

_COMMENT_OR_LINE_NUMBER = re.compile(r"//.*|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_LABEL = re.compile(r"[\s{}]*([\w$]+):(?!:)")
_BRANCH_TABLE = re.compile(r"([\w$]+):\s*\.branchtargets([^;]*);")
_STATEMENT = re.compile(r"[\s{}]*((?:@(!?%?\w+)\s+)?([a-z][\w.:]*)(.*))", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,]+")


@dataclass(frozen=True, eq=False)
class Opcode:
    """`ld.global.v4.b32` has the name "ld", the modifiers "global" and "v4", and the format b32."""

    name: str
    modifiers: tuple[str, ...]
    formats: tuple[Format, ...]


class Address(NamedTuple):
    """`[base + offset]`, where the base is a register or a symbol."""

    base: str
    offset: int


class Instruction(NamedTuple):
    guard: str | None  # the predicate that a thread needs to run it, such as "%p1" or "!%p1"
    opcode: Opcode
    operands: tuple[str | tuple[str, ...] | Address, ...]  # registers or literals, vectors of them, and addresses
    text: str


class Program(NamedTuple):
    name: str
    parameters: dict[str, Format]
    threads_per_block: int
    instructions: list[Instruction]
    labels: dict[str, int]  # indices into the instructions
    branch_tables: dict[str, list[str]]  # the labels that a `brx.idx` chooses from


@functools.cache
def _opcode(text):
    name, *suffixes = text.split(".")
    modifiers = tuple(suffix.removesuffix("::cta") for suffix in suffixes if suffix not in FORMATS)
    return Opcode(name, modifiers, tuple(FORMATS[suffix] for suffix in suffixes if suffix in FORMATS))


def _operand(text):
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base, int(offset or "0", 0))
    if text[0] == "{" or "|" in text:
        return tuple(re.split("[,|]", text.strip("{}")))
    return text


@functools.lru_cache(maxsize=64)
def parse(ptx):
    """The one kernel in `ptx`."""
    code = _COMMENT_OR_LINE_NUMBER.sub("", ptx.partition(".section")[0])  # the sections hold debugging data
    header, body = code.split(".entry")[1].split("{", 1)
    instructions, labels = [], {}
    for statement in body.split(";"):
        while label := _LABEL.match(statement):
            labels[label[1]] = len(instructions)
            statement = statement[label.end() :]
        if found := _STATEMENT.match(statement):  # a declaration starts with a dot, and does not match
            text, guard, opcode, operands = found.groups()
            operands = tuple(map(_operand, _OPERAND.findall("".join(operands.split()))))
            instructions.append(Instruction(guard, _opcode(opcode), operands, text))
    parameters = re.findall(r"\.param \.(\w+)[^,)]*? (\w+)\s*[,)]", header)
    return Program(
        name=header.partition("(")[0].strip(),
        parameters={name: FORMATS[suffix] for suffix, name in parameters},
        threads_per_block=int(re.search(r"\.(?:reqntid|maxntid) (\d+)", header)[1]),
        instructions=instructions,
        labels=labels,
        branch_tables={name: re.findall(r"[\w$]+", targets) for name, targets in _BRANCH_TABLE.findall(body)},
    )
