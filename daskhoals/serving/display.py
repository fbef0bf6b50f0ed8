"""The HTML representation of an estimator in a notebook."""

from html import escape
from typing import Any

import pandas as pd

from daskhoals.model.fitted_model import FittedModel
from daskhoals.serving.summary import summarize_model, tabulate_weights

# The number of example labels per mode, small enough to fit on one line.
MAX_DISPLAYED_LABELS = 5


def render_html(title: str, model: FittedModel | None, sweeps: list[dict[str, Any]]) -> str:
    """Render a summary of the modes and the training loss, with all user text escaped."""
    heading = f"<strong><code>{escape(title)}</code></strong>"
    if model is None:
        return f"<div>{heading}<br><small>not fitted</small></div>"
    users, items, contexts, *_ = model.shared
    modes = []
    for (dim, labels), factor in zip(model.labels.items(), (users, items, *contexts)):
        displayed_labels = [repr(label)[:30] for label in labels[:MAX_DISPLAYED_LABELS].tolist()]
        displayed_labels += ["..."] * (len(labels) > MAX_DISPLAYED_LABELS)
        modes.append((dim, f"{len(labels):,}", factor.shape[1], ", ".join(displayed_labels)))
    frame = pd.DataFrame(modes, columns=["mode", "size", "rank", "labels"])
    kind = "implicit feedback" if model.schema.implicit else "explicit ratings"
    figures = summarize_model(model)
    summary = [f"{figures['cell_count']:,} cells of {kind}"]
    if figures["latest_event_time"]:
        summary.append(f"latest event at {figures['latest_event_time']:%Y-%m-%d %H:%M} UTC")
    summary.append(f"{figures['update_count']:,} updates since the fit")
    if not model.keeps_history:
        summary.append("history not kept")
    if sweeps and sweeps[-1].get("loss") is not None:
        summary.append(f"loss {sweeps[-1]['loss']:.6g} after {len(sweeps)} sweeps")
    weights = tabulate_weights(model).to_html(border=0, escape=True, float_format="{:.3g}".format)
    details = f"<details><summary>Signal weights</summary>{weights}</details>"
    return (
        f"<div>{heading}{frame.to_html(index=False, border=0, escape=True)}"
        f"<small>{', '.join(summary)}</small>{details}</div>"
    )
