"""Lay many sequences out as one, with what they have in common stored once (Apriel Voice, 4.4; the sharing is ours).

Padding wastes work, and so does reading the same system prompt and tool schemas for every example. A pack is
a prefix tree: sequences run together until they differ. A token sees only its ancestors, so each sequence gets
the hidden rows, and gives the gradient, that it would alone. attention.py draws the layout.
"""

from dataclasses import dataclass

from chat import Turn
from model import Token


@dataclass
class Layout:
    tokens: list[Token]
    positions: list[int]
    ends: list[int]
    rows: list[int]  # for each supervised token, in the order added: the row that predicts it


class Tree:
    def __init__(self, turns: list[Turn]) -> None:
        self.children: list[dict[Token, int]] = [{}]  # node 0 is the root, and holds no token
        self.predictors: list[int] = []
        self.add(turns)

    def __len__(self) -> int:
        return len(self.children) - 1

    def add(self, turns: list[Turn]) -> int:
        """Returns how many tokens the tree grew by."""
        before = len(self)
        for turn in turns:
            path = [0]
            for token in turn.tokens[:-1]:  # the last token is only a target
                node = self.children[path[-1]].setdefault(token, len(self.children))
                if node == len(self.children):
                    self.children.append({})
                path.append(node)
            self.predictors += [path[i] for i in turn.supervised]  # path[i] holds token i - 1
        return len(self) - before

    def overlap(self, other: "Tree") -> int:
        """How many of the other tree's tokens are here already."""
        count, pairs = -1, [(0, 0)]
        while pairs:
            ours, theirs = pairs.pop()
            count += 1
            here = self.children[ours]
            pairs += [(here[token], node) for token, node in other.children[theirs].items() if token in here]
        return count

    def layout(self) -> Layout:
        """Depth first, so that a token's descendants follow it in one run, up to its `end`."""
        if not len(self):  # a rank with nothing to do must still join in with the others
            return Layout([0], [0], [1], [])
        sizes = [1] * len(self.children)
        for node in reversed(range(len(sizes))):  # children are numbered after their parents
            sizes[node] += sum(sizes[child] for child in self.children[node].values())
        layout, rows = Layout([], [], [], []), {}
        stack = [(token, node, 0) for token, node in reversed(self.children[0].items())]
        while stack:
            token, node, depth = stack.pop()
            rows[node] = len(layout.tokens)
            layout.tokens.append(token)
            layout.positions.append(depth)
            layout.ends.append(rows[node] + sizes[node])
            stack += [(token, child, depth + 1) for token, child in reversed(self.children[node].items())]
        layout.rows = [rows[node] for node in self.predictors]
        return layout
