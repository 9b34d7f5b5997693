"""The basis of the network simplex: a spanning tree over target and reference points.

Nodes ``i`` below ``n`` are target points, the others, ``j``, reference points.
Mass flows from the former to the latter, and each node stores the arc to its parent. At most
``m - 1`` target points split their mass; the rest are leaves, which are kept out of the lists of
children and whose prices are derived when needed. A pivot therefore costs O(m), whatever ``n`` is.

The tree stays strongly feasible (an arc without flow always points to the root), which rules out
cycling on degenerate problems.
"""

from typing import NamedTuple

from numpy import ndarray

from ..jit.steps import step

ROUNDING = 4.5e-16  # of one operation in float64, with a margin


class Tree(NamedTuple):
    """Arrays over the nodes; -1 stands for no node."""

    parent: ndarray
    flow: ndarray  # on the arc to the parent
    score: ndarray  # <x, y> on that arc
    price: ndarray  # along every arc of the tree, price[target] = score + price[reference point]
    noise: ndarray  # a bound on the price's rounding error
    depth: ndarray
    child: ndarray  # the first one, leaves aside
    after: ndarray  # siblings, linked both ways
    before: ndarray
    stack: ndarray


@step
def _link(tree: Tree, node: int) -> None:
    first = tree.child[tree.parent[node]]
    tree.after[node], tree.before[node] = first, -1
    if first >= 0:
        tree.before[first] = node
    tree.child[tree.parent[node]] = node


@step
def _unlink(tree: Tree, node: int) -> None:
    after, before = tree.after[node], tree.before[node]
    if after >= 0:
        tree.before[after] = before
    if before >= 0:
        tree.after[before] = after
    else:
        tree.child[tree.parent[node]] = after


@step
def enlist(tree: Tree, node: int) -> None:
    """List a reference point under its parent, which is then no longer a leaf."""
    if tree.child[tree.parent[node]] < 0:
        _link(tree, tree.parent[node])
    _link(tree, node)


@step
def _hang(tree: Tree, n: int, node: int, parent: int) -> None:
    """Give a node another parent."""
    if node >= n:
        _unlink(tree, node)
        if tree.child[tree.parent[node]] < 0:
            _unlink(tree, tree.parent[node])
        tree.parent[node] = parent
        enlist(tree, node)
    elif tree.child[node] >= 0:
        _unlink(tree, node)
        tree.parent[node] = parent
        _link(tree, node)
    else:
        tree.parent[node] = parent


@step
def _inherit(tree: Tree, n: int, node: int) -> None:
    parent, score = tree.parent[node], tree.score[node]
    price = tree.price[parent] + (score if node < n else -score)
    tree.price[node], tree.depth[node] = price, tree.depth[parent] + 1
    tree.noise[node] = tree.noise[parent] + ROUNDING * abs(price)


@step
def reprice(tree: Tree, n: int, top: int) -> None:
    """Derive the prices below ``top`` afresh from its own, so that errors do not pile up."""
    tree.stack[0], height = top, 1
    while height:
        height -= 1
        node = tree.child[tree.stack[height]]
        while node >= 0:
            _inherit(tree, n, node)
            tree.stack[height] = node
            height += tree.child[node] >= 0
            node = tree.after[node]


@step
def gain(tree: Tree, i: int, j: int, score: float) -> float:
    """What a unit of mass gains by moving to this arc."""
    return (score + tree.price[j]) - (tree.score[i] + tree.price[tree.parent[i]])


@step
def doubt(tree: Tree, i: int, j: int, score: float) -> float:
    """The largest gain that rounding alone could show."""
    sums = ROUNDING * (1 + 2 * abs(score + tree.price[j]))
    return tree.noise[j] + tree.noise[tree.parent[i]] + sums


@step
def pivot(tree: Tree, n: int, i: int, j: int, score: float) -> None:
    """Bring an arc into the tree: push mass round its cycle and drop the arc that empties."""
    parent, flow = tree.parent, tree.flow
    _inherit(tree, n, i)
    # Of the arcs that empty together, the last one round the cycle from its apex must leave.
    left, right, left_out, right_out, left_room, right_room = i, j, -1, -1, 2.0, 2.0
    while left != right:
        if tree.depth[left] > tree.depth[right]:
            if left < n and flow[left] < left_room:
                left_out, left_room = left, flow[left]
            left = parent[left]
        else:
            if right >= n and flow[right] <= right_room:
                right_out, right_room = right, flow[right]
            right = parent[right]
    apex, amount = left, min(left_room, right_room)
    if amount > 0:
        for node, push in ((i, -amount), (j, amount)):
            while node != apex:
                flow[node] += push if node < n else -push
                node = parent[node]
    # The part that is cut off turns over, to hang from the new arc.
    top, above, out = (j, i, right_out) if right_room <= left_room else (i, j, left_out)
    node = top
    while above != out:
        following = parent[node]
        _hang(tree, n, node, above)
        flow[node], amount = amount, flow[node]
        tree.score[node], score = score, tree.score[node]
        above, node = node, following
    _inherit(tree, n, top)
    reprice(tree, n, top)
