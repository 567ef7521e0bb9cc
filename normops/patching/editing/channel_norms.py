"""Edit the steps that follow a channel norm, so that they can take its result while it is still pending.

    out = self.bn(x)              out = _normops.then(self.bn, x)
    skip = self.shortcut(y)       skip = _normops.finish(_normops.beside(out, self.shortcut, y))
    out += skip             ->    out = _normops.add(_normops.plus_in_place, out, skip)
    out = self.relu(out)          out = _normops.then(self.relu, out)
                                  out = _normops.finish(out)

A chain ends at its activation. In a method that calls a GroupNorm or an InstanceNorm it goes on to the next layer,
which may spare the norm a copy (see `strides`).

Each chain is also written down as a list of links, from which `fuse` works out what it will gain.
"""

import ast
import copy
from typing import NamedTuple

from .syntax import (
    ChainSites,
    Scope,
    blocks_in,
    bound_after_ifs,
    following,
    helper,
    helper_name,
    is_read,
    load,
    located,
    mentions,
    negated,
    only_argument,
    operands,
    store,
)


class Link(NamedTuple):
    kind: str  # the name of the function in `chains` that takes the step
    callee: ast.expr | None = None
    call: ast.Call | None = None  # for the arguments after the first
    conditions: tuple[ast.expr, ...] = ()  # the link is a part of the chain if all of these hold
    operands: tuple[ast.expr, ...] = ()  # of an add or a modulation, apart from the chain's value


class Chain(NamedTuple):
    """An edited expression whose value may be pending."""

    code: ast.expr
    links: list[Link]


class Edit(NamedTuple):
    """Edited statements, after which the variable `pending` may be pending."""

    code: list[ast.stmt]
    links: list[Link]
    pending: str | None


def _links_of(edits: list[Edit]) -> list[Link]:
    return [link for edit in edits for link in edit.links]


def _finished(pending: str, at: ast.stmt) -> ast.stmt:
    return store(pending, helper("finish", load(pending), at=at), at)


def _link_add(operand: ast.expr) -> Link:
    is_stored_value = isinstance(operand, (ast.Name, ast.Attribute, ast.Subscript))
    return Link("add", operands=(operand,) if is_stored_value else ())


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value == 1


class ChannelNormEditor:
    def __init__(self, scope: Scope, sites: ChainSites) -> None:
        self.scope, self.sites, self.starts = scope, sites, sites.channel_norms
        self.chains: list[tuple[list[Link], ast.AST]] = []  # each with the place where it starts
        self._temporaries = 0
        self._bound: dict[ast.If, frozenset[str]] = {}
        self._optional_starts: dict[ast.stmt, Edit | None] = {}

    def edit(self, function: ast.FunctionDef) -> None:
        self._bound = bound_after_ifs(function)
        function.body = self._block(function.body, []).code

    # Statements.

    def _block(self, block: list[ast.stmt], later: list[ast.stmt], may_stay_pending: bool = False) -> Edit:
        """Edit each chain in a block. If `may_stay_pending`, one that reaches the block's end is left unfinished."""
        edited: list[ast.stmt] = []
        at = 0
        while at < len(block):
            edits = self._longest_chain(block[at:], later)
            code, links = [line for edit in edits for line in edit.code], _links_of(edits)
            pending = edits[-1].pending if edits else None
            if may_stay_pending and pending and at + len(edits) == len(block) and self._goes_on(links):
                return Edit(edited + code, links, pending)
            if len(edits) == 1 and isinstance(block[at], ast.If):
                links = []  # nothing continues the chains in its branches, so they end there
            if len(links) < 2 and not any(link.kind == "loop" for link in links):
                edited.append(self._inside(block[at], [*block[at + 1 :], *later]))
                at += 1
                continue
            self.chains.append((links, block[at]))
            at += len(edits)
            edited += [*code, _finished(pending, block[at - 1])] if pending else code
        return Edit(edited, [], None)

    def _inside(self, statement: ast.stmt, later: list[ast.stmt]) -> ast.stmt:
        """Edit the chains in the blocks of a statement, or those that lie wholly within one of its expressions."""
        statement = copy.copy(statement)
        if any(blocks_in(statement)):
            after = following(statement, later)
            for field in {"body", "orelse"} & set(statement._fields):
                setattr(statement, field, self._block(getattr(statement, field), after).code)
        elif (
            isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr)) and statement.value
        ):
            statement.value = self._within(statement.value)
        return statement

    def _longest_chain(self, block: list[ast.stmt], later: list[ast.stmt]) -> list[Edit]:
        """An edit for each statement of the chain that the first statement starts, if it starts one."""
        start, rest = block[0], [*block[1:], *later]
        if start not in self._optional_starts:  # or each level of nested `if`s would double the work
            self._optional_starts[start] = self._optional_start(start, rest)
        if (first := self._optional_starts[start] or self._continued(start, None, rest)) is None:
            return []
        edits = [first]
        for at, statement in enumerate(block[1:], 1):
            pending, links, afterwards = edits[-1].pending, _links_of(edits), [*block[at + 1 :], *later]
            if pending is None or not self._goes_on(links):
                break
            edit = self._continued(statement, pending, afterwards) or self._consumed(statement, pending, afterwards)
            if edit is None:
                break
            adds = any(link.kind == "add" for link in edit.links)
            if adds and self._is_complete(links):
                break  # a norm in the other term is better off with a chain of its own
            if self._passes_norm(edits[-1].links) and not adds:
                break  # so is that norm, which is not on a shortcut
            edits.append(edit)
        while all(link.kind in ("beside", "finish") for link in edits[-1].links):
            edits.pop()
        return edits

    def _optional_start(self, statement: ast.stmt, later: list[ast.stmt]) -> Edit | None:
        """An `if` with a chain that reaches the end of a branch, as in `if self.bn: x = self.bn(x)`."""
        if not isinstance(statement, ast.If) or not self._calls_norm(statement):
            return None
        if not (self.scope.is_plain_test(test := statement.test) or self.scope.is_fixed_test(test)):
            return None  # `fuse` could not tell which branch is taken without running the model's code
        branches = [self._block(block, later, may_stay_pending=True) for block in (statement.body, statement.orelse)]
        names = {branch.pending for branch in branches if branch.pending}
        if len(names) != 1 or not names <= self._bound.get(statement, frozenset()):
            return None
        links = [
            link._replace(conditions=(holds, *link.conditions))
            for branch, holds in zip(branches, (test, negated(test)))
            for link in branch.links
        ]
        return Edit([located(ast.If(test, *(branch.code for branch in branches)), statement)], links, names.pop())

    def _calls_norm(self, node: ast.AST) -> bool:
        return any(self.scope.child(each) in self.starts for each in ast.walk(node))

    def _called(self, link: Link) -> str | None:
        """The submodule that a link calls on the chain's value."""
        return self.scope.child(link.callee) if link.kind in ("then", "loop") and link.callee else None

    def _since_last_norm(self, links: list[Link]) -> list[Link]:
        return links[max((at + 1 for at, link in enumerate(links) if self._called(link) in self.starts), default=0) :]

    def _is_complete(self, links: list[Link]) -> bool:
        """Whether the kernel of the chain's last norm can take over nothing more."""
        return any(self._has_ended([link]) for link in self._since_last_norm(links))

    def _goes_on(self, links: list[Link]) -> bool:
        """Whether a further step could be of use to the chain."""
        if not self.sites.group_norms:
            return not self._has_ended(links)
        passed = [self._called(link) for link in self._since_last_norm(links) if not link.conditions]
        return self.sites.obstacles.isdisjoint(passed)

    def _may_follow(self, links: list[Link], callee: ast.expr) -> bool:
        child = self.scope.child(callee)
        if not self.sites.group_norms:
            return child not in self.sites.obstacles and not self._has_ended(links)
        return child in self.starts or self._goes_on(links)

    def _has_ended(self, links: list[Link]) -> bool:
        """Whether the last link is an activation, or another function that is not a dropout."""
        if not links or links[-1].conditions or links[-1].kind not in ("then", "method") or not links[-1].callee:
            return False
        child = self.scope.child(links[-1].callee)
        return child in self.sites.activations if child else "drop" not in ast.unparse(links[-1].callee)

    def _passes_norm(self, links: list[Link]) -> bool:
        return bool(links) and any(
            link.kind == "beside" and link.callee and self.scope.child(link.callee) in self.starts
            for link in links[max((at + 1 for at, each in enumerate(links) if each.kind == "add"), default=0) :]
        )

    def _continued(self, statement: ast.stmt, pending: str | None, later: list[ast.stmt]) -> Edit | None:
        """The statement as a step of the chain in the variable `pending`, or as the start of one. None if it is not."""
        target = self.scope.assigned(statement)
        match statement:
            case ast.Return(value) if value and (chain := self._chain(value, pending)):
                return Edit([located(ast.Return(helper("finish", chain.code, at=value)), statement)], chain.links, None)
            case ast.Assign(_, value) if target and (chain := self._chain(value, pending)):
                if pending in (None, target) or not is_read(pending or "", later):
                    return Edit([store(target, chain.code, statement)], chain.links, target)
            case ast.AugAssign(ast.Name(name), ast.Add(), value) if name == pending:
                if chain := self._sum(Chain(load(name), []), helper_name("plus_in_place"), value, pending):
                    return Edit([store(name, chain.code, statement)], chain.links, name)
            case ast.For(ast.Name(callee), callees, [ast.Assign([ast.Name(name)], step)], []):
                passes_on = ast.dump(step) == ast.dump(ast.Call(load(callee), [load(name)], []))
                usable = {name, callee} <= self.scope.locals and name != callee and not is_read(callee, later)
                starts = pending == name or (pending is None and self.scope.child(callees) in self.starts)
                if passes_on and usable and starts and self.scope.child(callees):
                    code = store(name, helper("loop", callees, load(name), at=statement), statement)
                    return Edit([code], [Link("loop", callees)], name)
            case ast.Assign(_, value) if pending and target not in (None, pending):
                if shortcut := self._shortcut(value, pending, pending):
                    return Edit([store(target or "", shortcut.code, statement)], shortcut.links, pending)
            case ast.If(test) if pending and self.scope.is_plain_test(test) and not mentions(test, pending):
                return self._branches(statement, pending, later)
        return None

    def _consumed(self, statement: ast.stmt, pending: str, later: list[ast.stmt]) -> Edit | None:
        """A statement such as `y = self.conv(self.relu(y))`, which ends the chain before it does anything else."""
        if not isinstance(statement, (ast.Assign, ast.Return)) or not (part := statement.value):
            return None
        uses = [node for node in ast.walk(statement) if isinstance(node, ast.Name) and node.id == pending]
        is_last_use = isinstance(statement, ast.Return) or not is_read(pending, later)
        if not (len(uses) == 2 if self.scope.assigned(statement) == pending else len(uses) == 1 and is_last_use):
            return None
        while (chain := self._chain(part, pending)) is None:
            due = [each for each in operands(part) if mentions(each, pending) or not self.scope.is_inert(each)]
            if not due:
                return None
            part = due[0]
        replaced = {id(part): helper("finish", chain.code, at=part)}
        return Edit([self._inside(copy.deepcopy(statement, replaced), later)], chain.links, None)

    def _branches(self, statement: ast.If, pending: str, later: list[ast.stmt]) -> Edit | None:
        """An `if` in the middle of a chain. A branch that leaves the chain finishes it first."""
        branches, links = [], []
        conditions = statement.test, negated(statement.test)
        for block, holds in zip((statement.body, statement.orelse), conditions):
            code: list[ast.stmt] = []
            for at, inner in enumerate(block):
                edit = self._continued(inner, pending, [*block[at + 1 :], *later])
                if edit is None or edit.pending not in (pending, None):
                    if any(map(self._calls_norm, block[at:])):
                        return None
                    code += [_finished(pending, inner), *block[at:]]
                    links.append(Link("finish", conditions=(holds,)))
                    break
                code += edit.code
                links += [link._replace(conditions=(holds, *link.conditions)) for link in edit.links]
            branches.append(code)
        return Edit([located(ast.If(statement.test, *branches), statement)], links, pending)

    # Expressions.

    def _within(self, node: ast.expr) -> ast.expr:
        """The expression with each chain in it edited and finished."""
        if (chain := self._chain(node, None)) and len(chain.links) > 1:
            self.chains.append((chain.links, node))
            return helper("finish", chain.code, at=node)
        parts = [node.body, node.orelse] if isinstance(node, ast.IfExp) else operands(node)
        return copy.deepcopy(node, {id(part): self._within(part) for part in parts}) if parts else node

    def _chain(self, node: ast.expr, pending: str | None) -> Chain | None:
        """The expression as steps that follow the variable `pending`, or, if that is None, as the start of a chain."""

        def is_aside(part: ast.expr) -> bool:
            return self.scope.is_inert(part) and not (pending and mentions(part, pending))

        match node:
            case ast.Name(name) if name == pending:
                return Chain(node, [])
            case ast.BinOp(ast.BinOp(value, ast.Mult(), ast.BinOp(left, ast.Add(), right)), ast.Add(), shift) if (
                self.sites.group_norms
                and (_is_one(left) or _is_one(right))
                and all(map(is_aside, [left, right, shift]))
            ):
                if inner := self._chain(value, pending):
                    code = helper("modulated", inner.code, left, right, shift, at=node)
                    return Chain(
                        code, [*inner.links, Link("modulated", operands=(right if _is_one(left) else left, shift))]
                    )
            case ast.BinOp(left, ast.Add(), right):
                return self._either_sum(helper_name("plus"), left, right, pending)
            case ast.Call(ast.Attribute(ast.Name("torch"), "add") as how, [left, right], []):
                return self._either_sum(how, left, right, pending)
            case ast.Call(ast.Attribute(value, "relu" | "relu_" as name), [], []):
                if inner := self._chain(value, pending):
                    code = helper("method", ast.Constant(name), inner.code, at=node)
                    return Chain(code, [*inner.links, Link("method", ast.Constant(name))])
            case ast.Call(callee, [value, *others], keywords) if not isinstance(value, ast.Starred):
                if self.scope.child(callee) in self.starts and not pending and only_argument(node):
                    return Chain(helper("then", callee, self._within(value), at=node), [Link("then", callee)])
                if (inner := self._chain(value, pending)) is None or not self._may_follow(inner.links, callee):
                    return None
                if all(map(is_aside, [callee, *others, *(each.value for each in keywords)])):
                    code = helper("then" if only_argument(node) else "then_with", callee, inner.code, *others, at=node)
                    code.keywords = keywords
                    return Chain(code, [*inner.links, Link("then", callee, node)])
        return None

    def _either_sum(self, how: ast.expr, left: ast.expr, right: ast.expr, pending: str | None) -> Chain | None:
        if any(isinstance(term, (ast.Starred, ast.Constant)) for term in (left, right)):
            return None
        first = self._chain(left, pending)
        if first and not self._has_ended(first.links) and (chain := self._sum(first, how, right, pending)):
            return chain
        if pending and (mentions(left, pending) or not self.scope.is_inert(left)):
            return None
        if (second := self._chain(right, pending)) is None or self._has_ended(second.links):
            return None
        return Chain(helper("add", how, self._within(left), second.code, at=right), [*second.links, _link_add(left)])

    def _sum(self, first: Chain, how: ast.expr, right: ast.expr, pending: str | None) -> Chain | None:
        """`first + right`, where `right` is evaluated while `first` waits."""
        self._temporaries += 1
        waiting = f"_normops_waiting_{self._temporaries}"
        if (shortcut := self._shortcut(right, waiting, pending)) is None:
            return None
        left = ast.NamedExpr(ast.Name(waiting, ast.Store()), first.code) if shortcut.links else first.code
        return Chain(
            helper("add", how, left, shortcut.code, at=right), [*first.links, *shortcut.links, _link_add(right)]
        )

    def _shortcut(self, node: ast.expr, waiting: str, pending: str | None) -> Chain | None:
        """An expression such as `self.norm(self.conv(x))`, as steps that may run before `waiting` does."""
        if pending and mentions(node, pending):
            return None
        calls: list[ast.Call] = []
        while isinstance(node, ast.Call) and (argument := only_argument(node)) and self.scope.child(node.func):
            calls, node = [node, *calls], argument
        if not self.scope.is_inert(node):
            return None
        for call in calls:
            node = helper("beside", load(waiting), call.func, node, at=call)
        return Chain(helper("finish", node, at=node) if calls else node, [Link("beside", call.func) for call in calls])
