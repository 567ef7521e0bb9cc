"""A function's syntax tree, checked against the code that is loaded, and a new function from an edited tree."""

import __future__

import ast
import bisect
import dis
import functools
import inspect
import itertools
import linecache
import tokenize
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType

from .report import Unproved

# How Python compiles `a.f()` depends on whether the rest of the file imports `a`. These instructions show only that.
_CALLING_CONVENTION = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


class NoSource(Unproved):
    """The source of a function is missing, or is not what is loaded."""


def syntax_tree(function: FunctionType) -> ast.FunctionDef:
    """The function's definition, with its original line numbers. Callers share it, so copy it before an edit."""
    code = function.__code__
    linecache.lazycache(code.co_filename, function.__globals__)
    return _verified_tree(code, code.co_filename)


@functools.lru_cache(maxsize=1024)
def _verified_tree(code: CodeType, filename: str) -> ast.FunctionDef:
    linecache.checkcache(filename)
    if not (lines := linecache.getlines(filename)):
        raise NoSource(f"the source of {code.co_qualname} is not in a file")
    try:
        for tree in _definitions(code, lines):
            if _instructions(_compiled(tree, code, code.co_freevars)) == _instructions(code):
                return tree
    except (SyntaxError, IndexError, tokenize.TokenError):
        pass
    raise NoSource(f"the source of {code.co_qualname} is not the code that is loaded")


def _definitions(code: CodeType, lines: list[str]) -> Iterator[ast.FunctionDef]:
    """What stands at the code's first line, without the parts that were evaluated when it was defined."""
    found: Sequence[ast.Lambda | ast.FunctionDef]
    if code.co_name == "<lambda>":
        lambdas = [node for node in ast.walk(ast.parse("".join(lines))) if isinstance(node, ast.Lambda)]
        found = [node for node in lambdas if node.lineno == code.co_firstlineno]
    else:
        block = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
        indented = block[:1].isspace()
        parsed = ast.increment_lineno(ast.parse("if 1:\n" * indented + block), code.co_firstlineno - 1 - indented)
        found = [node for node in ast.walk(parsed) if isinstance(node, ast.FunctionDef)][:1]
    for node in found:
        tree = _empty_function(())
        ast.copy_location(tree, node).lineno = code.co_firstlineno
        tree.args = node.args
        tree.body = node.body if isinstance(node.body, list) else [ast.copy_location(ast.Return(node.body), node.body)]
        tree.args.defaults, tree.args.kw_defaults = [], [None] * len(tree.args.kwonlyargs)
        for argument in ast.walk(tree.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        _mangle_private_names(tree, code)
        yield tree


def _empty_function(parameters: Sequence[str]) -> ast.FunctionDef:
    parsed = ast.parse(f"def function({', '.join(parameters)}): pass")
    return next(node for node in parsed.body if isinstance(node, ast.FunctionDef))


def _mangle_private_names(tree: ast.AST, code: CodeType) -> None:
    """Inside a class, `__name` means `_Class__name`."""
    owner = code.co_qualname.rpartition(".")[0].rpartition(".")[2].lstrip("_")
    for node, field in itertools.product(ast.walk(tree), ("attr", "id", "arg")):
        name = getattr(node, field, None) or ""
        if name.startswith("__") and f"_{owner}{name}" in (*code.co_names, *code.co_varnames):
            setattr(node, field, f"_{owner}{name}")


def _compiled(tree: ast.FunctionDef, original: CodeType, free_names: tuple[str, ...]) -> CodeType:
    enclosing = _empty_function(free_names)
    enclosing.body = [tree]
    flags = original.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.Module([enclosing], []), original.co_filename, "exec", flags, dont_inherit=True)
    for _ in "the module", "the enclosing function":
        code = next(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname)


def _instructions(code: CodeType) -> list[object]:
    """The signature and the bytecode, in a form that does not depend on the code around the function."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _CALLING_CONVENTION]
    offsets = [each.offset for each in kept]
    variadic = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    listing: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount, variadic]
    for each in kept:
        if each.opcode in dis.hasjrel:
            operand: object = bisect.bisect_left(offsets, each.argval)
        elif isinstance(each.argval, CodeType):
            operand = _instructions(each.argval)
        else:
            operand = each.argval if isinstance(each.argval, frozenset) else repr(each.argval)
        listing.append((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand))
    return listing


def rebuilt(function: FunctionType, tree: ast.FunctionDef, extra: Mapping[str, object]) -> FunctionType:
    """The function with `tree` as its code, which may use the names in `extra`. Its globals and cells are shared."""
    cells = cells_of(function) | {name: CellType(value) for name, value in extra.items()}
    code = _compiled(ast.fix_missing_locations(tree), function.__code__, tuple(cells))
    return twin(function, code, cells)


def copy_with_own_code(function: Callable[..., object], cls: type) -> FunctionType:
    """Copy `function` for one class: torch.compile caches its graphs, and limits their number, per code object."""
    assert isinstance(function, FunctionType)
    return twin(function, function.__code__.replace(co_name=f"{cls.__name__}.forward"), cells_of(function))


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def twin(function: FunctionType, code: CodeType, cells: Mapping[str, CellType]) -> FunctionType:
    """A function like this one, with other code or other cells."""
    closure = tuple(cells[name] for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    for name in *functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__", "__dict__":
        setattr(result, name, getattr(function, name))
    return result


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # nothing has been assigned to it yet
        return None


def wrapped(function: FunctionType) -> FunctionType | None:
    """The function that a decorator's wrapper holds in its closure and stands for. None if it is not such a wrapper."""
    held = [value for cell in function.__closure__ or () if isinstance(value := contents(cell), FunctionType)]
    return next((each for each in held if each is getattr(function, "__wrapped__", None)), None)


def innermost(function: FunctionType) -> FunctionType:
    return function if (inner := wrapped(function)) is None else innermost(inner)
