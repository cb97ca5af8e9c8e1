"""Model evaluation, its summaries in text and figures, and the HTML report."""
