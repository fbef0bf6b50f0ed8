"""The actions of a log, and the weights of the signals for each kind of request."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from daskhoals.model.contexts import Context, ContextIndex, sum_level_weights

# Each action has its own weights, for itself and for what it says about the others. A shop's funnel
# has fewer steps than this.
MAX_ACTION_COUNT = 8

# What a list predicts: a known user's next period, the next events of a session, or the first items
# of an unknown user.
type Task = Literal["period", "session", "cold"]
# The (action, weight) pairs that a request names. It is empty if the request names no action.
type ActionWeights = tuple[tuple[int, float], ...]


class Actions(NamedTuple):
    """The context mode whose levels are actions, such as view and buy, and its levels in the fit.

    A level that was erased is None.
    """

    mode: str | None = None
    levels: pd.Index = pd.Index([])

    @classmethod
    def from_contexts(cls, contexts: ContextIndex, target: Context | None = None) -> Actions:
        """Choose the first logged mode with few levels, preferring one that `target` names."""
        is_named = list(map(bool, target or contexts.average))
        sizes = list(map(len, contexts.levels))
        for axis in sorted(
            range(len(sizes)), key=lambda axis: (not is_named[axis], sizes[axis] < 2)
        ):
            mode = contexts.modes[axis]
            if mode not in contexts.schema.derived and sizes[axis] <= MAX_ACTION_COUNT:
                return cls(mode, contexts.levels[axis].labels)
        return cls()


class Head(NamedTuple):
    """The weights of the signals for one task and requested action.

    Attributes
    ----------
    weights
        By signal, the weight of each of its features.
    levels
        If given, the weights of the action levels in which the decomposition is scored, instead of
        the requested ones.
    """

    weights: dict[str, np.ndarray]
    levels: pd.Series | None = None


type Heads = dict[tuple[Task, ActionWeights], Head]


class Part(NamedTuple):
    """One action's part of a request, as a signal receives it.

    Attributes
    ----------
    weights
        The weight of each feature of the signal, times the weight of the action in the request.
    context
        The context in which this part is scored.
    scale
        The product of the other modes' total weights. Scores are linear in the level weights, so a
        term that does not depend on `context` must be multiplied by it.
    action
        The index of the requested action, or 0 if there is none.
    requested
        The same as `context`, unless the head has other levels.
    head
        The weights of all signals for this action.
    """

    weights: np.ndarray
    context: Context
    scale: float
    action: int
    requested: Context
    head: Head


def sum_weights(parts: Iterable[Part]) -> Any:
    """Return the weights of the features that depend on neither the context nor the action."""
    return sum(np.float32(part.scale) * part.weights for part in parts)


class ActionIndex:
    """The actions in the codes of `contexts`. A level that an update added has the action -1."""

    def __init__(self, actions: Actions, contexts: ContextIndex) -> None:
        self.contexts, self.levels = contexts, actions.levels
        self.axis = None if actions.mode is None else contexts.get_axis(actions.mode)
        self.count = max(len(actions.levels), 1)

    @cached_property
    def level_actions(self) -> np.ndarray:
        """The action of each level of the action mode."""
        assert self.axis is not None
        levels, actions = self.contexts.levels[self.axis], np.flatnonzero(self.levels.notna())
        level_actions = np.full(len(levels) + 1, -1)
        level_actions[levels.get_codes(self.levels[actions].tolist())] = actions
        return level_actions[:-1]

    @cached_property
    def combination_actions(self) -> np.ndarray:
        """The action of each context combination."""
        if self.axis is None:
            return np.zeros(len(self.contexts.combinations), np.int64)
        return self.level_actions[self.contexts.combinations[:, self.axis]]

    def get_key(self, action: int) -> ActionWeights:
        """Return the key in ``Heads`` of a request for `action` alone."""
        return () if self.axis is None else ((action, 1.0),)

    def get_context(self, action: int) -> Context:
        """Return the context of a request for `action` alone."""
        return self.get_head_context(self.get_key(action))

    def get_head_context(self, key: ActionWeights) -> Context:
        """Return the context of a request with `key` that names no other mode."""
        pairs = (
            (level, weight)
            for action, weight in key
            for level in np.flatnonzero(self.level_actions == action)[:1].tolist()
        )
        return self.replace_levels(self.contexts.average, pairs)

    def replace_levels(self, context: Context, pairs: Iterable[tuple[int, float]]) -> Context:
        """Return `context` with the (level, weight) `pairs` in the action mode."""
        axis = self.axis
        return context if axis is None else (*context[:axis], tuple(pairs), *context[axis + 1 :])

    def select_heads(
        self, heads: Heads, task: Task, context: Context
    ) -> Iterator[tuple[Head, Part]]:
        """Yield each head that a request uses, and its part, whose `weights` are one factor."""
        by_key = {key: head for (other, key), head in heads.items() if other == task}
        sums = sum_level_weights(context)
        scale = math.prod(total for axis, total in enumerate(sums) if axis != self.axis)
        for key, weight, requested in self._list_keys(by_key, context):
            head, scored = by_key[key], requested
            if head.levels is not None and self.axis is not None:
                codes = self.contexts.levels[self.axis].get_codes(head.levels.index).tolist()
                pairs = (pair for pair in zip(codes, head.levels.tolist()) if pair[0] >= 0)
                scored = self.replace_levels(context, pairs)
            action = max(key[0][0], 0) if key else 0
            yield head, Part(np.array(weight, np.float32), scored, scale, action, requested, head)

    def split_request(self, heads: Heads, task: Task, context: Context) -> dict[str, list[Part]]:
        """Return, by signal, the parts of a request. Their terms add up to its scores."""
        parts: dict[str, list[Part]] = {}
        for head, part in self.select_heads(heads, task, context):
            for name, weights in head.weights.items():
                parts.setdefault(name, []).append(part._replace(weights=part.weights * weights))
        return parts

    def _list_keys(
        self, heads: Mapping[ActionWeights, Head], context: Context
    ) -> list[tuple[ActionWeights, float, Context]]:
        """Return the key of each head that `context` uses, with its weight and its context."""
        if self.axis is None:
            return [((), 1.0, context)]
        actions, requested = self.level_actions.tolist(), context[self.axis]
        if (key := tuple(sorted((actions[level], weight) for level, weight in requested))) in heads:
            return [(key, 1.0, context)]
        fractions = self.contexts.level_fractions[self.axis]
        known = [
            (self.get_key(action), float(fraction))
            for action, fraction in zip(actions, fractions)
            if self.get_key(action) in heads
        ]
        total, keys = sum(fraction for _, fraction in known) or 1.0, []
        for level, weight in requested or enumerate(fractions.tolist()):
            level_context, key = (
                self.replace_levels(context, [(level, 1.0)]),
                self.get_key(actions[level]),
            )
            # A level without a head is served by the average of the others.
            for other, fraction in [(key, total)] if key in heads else known:
                keys.append((other, weight * fraction / total, level_context))
        return keys
