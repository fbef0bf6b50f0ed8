"""The descriptions of the parameters that several inference methods accept."""

from daskhoals.docstrings import share_parameters

document_parameters = share_parameters("""
n : int, default 10
    Maximum number of items per user. A list is shorter if there are fewer candidates.
context : dict, optional
    For each context mode, a level as in ``{"action": "buy"}``, a list of levels, or a
    weight for each level as in ``{"action": {"buy": 1, "cart": 0.3}}``. An omitted mode is
    averaged over its levels, weighted by their frequencies.
exclude : {"context", "all"}, dict or None, default "context"
    Which of a user's seen items to exclude: those seen in the requested context, those seen
    in any context, those seen in given levels such as ``{"action": "buy"}``, or none.
banned : scalar, array-like or DataFrame, optional
    Item IDs to exclude for all users, or a DataFrame of user-item pairs to exclude.
items : array-like or DataFrame, optional
    Candidate item IDs, or a DataFrame of user-item pairs with the candidates of each user,
    in which case a user without a pair gets no list. Defaults to all items.
floor : dict, optional
    Minimum score that a candidate must have in other levels, as in ``{"aspect":
    {"decoration": 7}}``.
where : dict, optional
    A condition for each item attribute: a value, a list of values (None matches a missing
    one), or a ``slice`` that includes both bounds, as in ``{"in_stock": True, "price":
    slice(10, 50)}``. A list of tags matches if any tag does.
max_per : dict, optional
    Maximum number of items in a list that share a value or a tag of each attribute, as in
    ``{"brand": 2}``. Items without a value are not limited.
diversity : float, default 0
    From 0 to 1, the weight of a penalty on an item's similarity to the items above it in
    the list. It changes the selection and the order of the items, but not their scores.
only : {"context", "all"} or dict, optional
    Restricts each user's candidates to the seen items that the same value of `exclude` would
    remove, as in ``{"action": "buy"}`` for a list of items to buy again. It overrides `exclude`.
where_not : dict, optional
    Conditions in the form of `where`. An item that meets any of them is excluded.
boost : Series, dict or str, optional
    A positive number for each item ID, or the name of a numeric item attribute. A missing value
    means 1. After the filters, items are ordered by ``rank / boost``, and the better rank wins a
    tie. The scores are unchanged.
temperature : float, optional
    Draws each position from those of the best ``max(100, n)`` items that remain, with probability
    proportional to ``(boost / rank) ** (1 / temperature)``. The column ``propensity`` holds that
    probability. With 0, the list is not random.
seed : int or None, default 0
    With the user's ID, it determines the draws of `temperature`. None gives new draws in each call.
""")
