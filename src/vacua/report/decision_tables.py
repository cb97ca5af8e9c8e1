"""The decision analysis in a `target` record as tables, for the terminal and the HTML report."""

from vacua.io.strings import make_printable, quote_text
from vacua.report.formatting import format_number, format_percent
from vacua.report.summaries import Record, TextTable, format_with_interval, select_formatter

_MAX_LISTED_MISCLASSIFICATIONS = 10


def build_confusion_table(target: Record, max_classes: int) -> TextTable:
    """Return the confusion matrix of the `target` record.

    With more than `max_classes` classes, return its largest off-diagonal entries instead.
    """
    labels = target["confusion"]["classes"]
    counts = target["confusion"]["counts"]
    if len(labels) <= max_classes:
        names = [make_printable(label, 24) for label in labels]
        rows = [
            [name, *(format_number(count) for count in row)]
            for name, row in zip(names, counts, strict=True)
        ]
        return TextTable("Confusion matrix", ["true \\ predicted", *names], rows)

    index_pairs = [
        (i, j) for i, row in enumerate(counts) for j, count in enumerate(row) if count and i != j
    ]
    if not index_pairs:
        return TextTable("No row was misclassified", [], [])
    index_pairs.sort(key=lambda pair: -counts[pair[0]][pair[1]])
    rows = [
        [
            make_printable(labels[i], 40),
            make_printable(labels[j], 40),
            format_number(counts[i][j]),
            format_number(sum(counts[i])),
        ]
        for i, j in index_pairs[:_MAX_LISTED_MISCLASSIFICATIONS]
    ]
    header = ["true", "predicted", "rows", "out of"]
    return TextTable("Most frequent misclassifications", header, rows)


def build_threshold_table(target: Record) -> TextTable:
    """Return a row for each decision threshold in the `target` record. * marks the one in use."""
    has_cost = "cost" in target["thresholds"][0]
    header = ["threshold", "flagged", "precision", "recall", "lift"]
    if has_cost:
        header.append("cost")

    rows = []
    for point in target["thresholds"]:
        has_precision = point["precision"] is not None
        row = [
            f"{point['threshold']:.4g} *" if point["in_use"] else f"{point['threshold']:.6g}",
            format_percent(point["flagged"]),
            format_with_interval(point, "precision", format_percent) if has_precision else "",
            format_with_interval(point, "recall", format_percent),
            f"{point['lift']:.1f}" if has_precision else "",
        ]
        if has_cost:
            format_cost = select_formatter("cost", target["scores"])
            row.append(format_cost(point["cost"]))
        rows.append(row)

    label = quote_text(target["positive"]["class"])
    base_rate = format_percent(target["positive"]["share"])
    return TextTable(f"Decision thresholds for {label} ({base_rate} of the rows)", header, rows)
