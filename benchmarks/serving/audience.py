"""How many of the users that ``likeliest_users`` lists for an item act on it in the next period."""

import daskhoals as dh
from benchmarks.common import MarkdownTable, create_parser
from benchmarks.evaluation.logs import load_period

AUDIENCE_SIZES = {
    "online_retail": 100,
    "deskdrop": 100,
    "movietweetings_100k": 100,
    "rees46_electronics": 1000,
}
ITEM_COUNT = 100


def main():
    directory = create_parser(__doc__).parse_args().data
    table = MarkdownTable("log", "users per item", "use_time", "by score alone", "default")
    for log, size in AUDIENCE_SIZES.items():
        train, later = load_period(directory, log, "test")
        recent = train[train["time"] > train["time"].quantile(0.9)]
        items = recent.groupby("item")["user"].nunique().nlargest(ITEM_COUNT).index
        later_pairs = later[["user", "item"]].drop_duplicates()
        tensor = dh.from_dataframe(train[["user", "item", "time"]], time="time")
        for use_time in True, False:
            model = dh.HOALS(rank=32, use_time=use_time).fit(tensor)
            hit_counts = [
                len(model.likeliest_users(items, size, favor_active=favor).merge(later_pairs))
                for favor in (False, True)
            ]
            table.add_row(log, size, str(use_time), *hit_counts)


if __name__ == "__main__":
    main()
