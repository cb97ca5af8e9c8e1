"""A fitted model's HTML summary for Jupyter. It has no plots, so it renders at once."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vacua.io.strings import format_count, make_printable
from vacua.report import decision_tables, formatting, inspection, summaries


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("vacua.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_number=formatting.format_number,
        format_percent=formatting.format_percent,
        make_printable=make_printable,
    )
    template_globals: dict[str, Any] = environment.globals
    template_globals.update(
        decision_tables=decision_tables,
        formatting=formatting,
        summaries=summaries,
        format_count=format_count,
    )
    return environment


def render_template(name: str, context: dict[str, Any]) -> str:
    """Return the template `name` rendered with the variables in `context`, which are escaped."""
    return _create_environment().get_template(name).render(context)


def build_summary_context(model: Any) -> dict[str, Any]:
    """Return the template variables on `model` that the summary and the full report share."""
    return {
        "target_names": inspection.get_target_names(model),
        "class_count": len(inspection.get_class_labels(model)),
        "row_count": inspection.count_training_rows(model),
        "has_exposure": inspection.has_exposure(model),
        "column_count": len(model.encoder_.columns),
        "rank": model.rank_,
        "importances": list(inspection.get_selected_importances(model).items()),
        "directions": inspection.extract_readable_directions(model),
        "evaluation": inspection.get_fit_record(model).get("test"),
    }


def render_summary_html(model: Any) -> str:
    """Return an HTML fragment with the feature importance and linear projections of `model`."""
    return render_template("summary.html", build_summary_context(model))
