"""A seeded generator of the item table that matches ``shop_log``."""

from itertools import compress

import numpy as np
import pandas as pd

from daskhoals.data.synthetic import MAX_ITEMS, count_groups, generate_item_ranks
from daskhoals.validation import check_integer

# One row per taste group of the log: its category, median price and product types.
CATEGORIES = [
    ("coffee", 35, ["Coffee Grinder", "Espresso Pot", "Milk Frother", "Drip Kettle"]),
    ("running", 45, ["Running Shoes", "Running Jacket", "Hydration Vest", "Running Shorts"]),
    ("gaming", 60, ["Gaming Mouse", "Game Controller", "Gaming Keyboard", "Gaming Headset"]),
    ("garden", 25, ["Pruning Shears", "Watering Can", "Garden Hose", "Seed Tray"]),
    ("camping", 70, ["Tent", "Sleeping Bag", "Camping Stove", "Headlamp"]),
    ("audio", 90, ["Headphones", "Turntable", "Speaker", "Amplifier"]),
    ("baking", 18, ["Cake Pan", "Rolling Pin", "Mixing Bowl", "Cookie Cutters"]),
    ("cycling", 40, ["Bike Helmet", "Bike Light", "Tire Pump", "Saddle Bag"]),
    ("photography", 110, ["Camera Lens", "Tripod", "Camera Bag", "Flash"]),
    ("baby", 30, ["Baby Carrier", "Baby Bottle", "Crib Sheet", "Baby Monitor"]),
    ("tools", 50, ["Drill", "Socket Set", "Handsaw", "Spirit Level"]),
    ("pets", 22, ["Dog Leash", "Cat Tree", "Pet Bed", "Food Bowl"]),
    ("yoga", 28, ["Yoga Mat", "Yoga Block", "Bolster", "Yoga Strap"]),
    ("office", 55, ["Desk Lamp", "Monitor Stand", "Office Chair", "Desk Organizer"]),
    ("board games", 26, ["Chess Set", "Jigsaw Puzzle", "Card Game", "Dice Set"]),
    ("skin care", 16, ["Face Cream", "Sunscreen", "Cleanser", "Lip Balm"]),
    ("fishing", 32, ["Fishing Rod", "Fishing Reel", "Tackle Box", "Landing Net"]),
    ("guitar", 38, ["Guitar Strings", "Guitar Tuner", "Effects Pedal", "Guitar Stand"]),
    ("travel", 65, ["Suitcase", "Neck Pillow", "Packing Cubes", "Travel Adapter"]),
    ("painting", 20, ["Watercolor Set", "Easel", "Brush Set", "Canvas"]),
    ("bedding", 48, ["Duvet", "Pillow", "Blanket", "Fitted Sheet"]),
    ("swimming", 24, ["Swim Goggles", "Swimsuit", "Swim Fins", "Kickboard"]),
    ("sewing", 19, ["Fabric Scissors", "Thread Set", "Cutting Mat", "Pin Cushion"]),
    ("astronomy", 120, ["Telescope", "Eyepiece", "Star Chart", "Binoculars"]),
]
# A brand is an invented compound of one prefix and one suffix. A category has one brand per suffix.
BRAND_PREFIXES = ["Amber", "Birch", "Cobalt", "Dune", "Ember", "Flint", "Gale", "Hazel"]
BRAND_SUFFIXES = ["loft", "crest", "works", "line", "forge"]
# Each category has a dominant brand, so that a limit per brand changes the lists.
BRAND_PROBABILITIES = [0.4, 0.25, 0.15, 0.1, 0.1]
# From the cheapest items of a category to the most expensive ones.
PRODUCT_LINES = ["Basic", "Compact", "Classic", "Pro"]
TAG_PROBABILITIES = {"sale": 0.2, "eco": 0.15, "gift": 0.25}
IN_STOCK_PROBABILITY = 0.85


def shop_catalog(n_items: int = 500, seed: int = 0) -> pd.DataFrame:
    """Generate the item table of the shop that `shop_log` simulates.

    Each category is one of the item groups that the log's users prefer. Within a category, the
    items that are bought more often per view are cheaper. All names are invented.

    Parameters
    ----------
    n_items : int, default 500
        The number of items, as passed to `shop_log`.
    seed : int, default 0
        The random seed, as passed to `shop_log`.

    Returns
    -------
    pandas.DataFrame
        One row per item, with the columns ``item``, ``title``, ``category``, ``brand``, ``price``,
        ``in_stock`` and ``tags`` (a list with any of ``"sale"``, ``"eco"`` and ``"gift"``).

    Raises
    ------
    InputError
        If a parameter is out of range.

    Examples
    --------
    >>> dh.shop_catalog(30).columns.tolist()
    ['item', 'title', 'category', 'brand', 'price', 'in_stock', 'tags']
    """
    n_items, seed = check_integer("n_items", n_items, 1, MAX_ITEMS), check_integer("seed", seed)
    item_by_rank, conversion_rates = generate_item_ranks(n_items, seed)
    ranks = np.argsort(item_by_rank)
    groups, conversion_rates = ranks % count_groups(n_items), conversion_rates[ranks]
    rng = np.random.default_rng([seed, 2])
    categories, median_prices, product_types = (np.array(column) for column in zip(*CATEGORIES))

    suffixes = rng.choice(len(BRAND_SUFFIXES), n_items, p=BRAND_PROBABILITIES)
    prefixes = (groups + 3 * suffixes) % len(BRAND_PREFIXES)
    brands = np.take(BRAND_PREFIXES, prefixes) + np.take(BRAND_SUFFIXES, suffixes)
    relative_prices = rng.lognormal(0, 0.15, n_items) / conversion_rates
    lines = np.take(PRODUCT_LINES, np.digitize(relative_prices, [0.75, 1, 1.5]))
    products = product_types[groups, rng.integers(product_types.shape[1], size=n_items)]
    model_numbers = rng.integers(10, 100, n_items).astype(str)
    has_tag = rng.random((n_items, len(TAG_PROBABILITIES))) < list(TAG_PROBABILITIES.values())
    return pd.DataFrame(
        {
            "item": np.arange(n_items),
            "title": brands + " " + products + " " + lines + " " + model_numbers,
            "category": categories[groups],
            "brand": brands,
            "price": (np.ceil(median_prices[groups] * relative_prices) - 0.01).round(2),
            "in_stock": rng.random(n_items) < IN_STOCK_PROBABILITY,
            "tags": [list(compress(TAG_PROBABILITIES, row)) for row in has_tag.tolist()],
        }
    )
