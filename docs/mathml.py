"""An MkDocs hook that converts TeX to MathML, so that the manual renders without a network."""

import html
import re

from latex2mathml.converter import convert

FORMULA_PATTERN = re.compile(
    r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<tex>.*?)\\[)\]]</(?P=tag)>', re.DOTALL
)


def render_formula(match):
    """Return the MathML element for one `match` of `FORMULA_PATTERN`."""
    is_inline = match["tag"] == "span"
    tag = "span" if is_inline else "p"
    mathml = convert(html.unescape(match["tex"]), display="inline" if is_inline else "block")
    # Browsers space | as a relation, but in this manual it delimits an absolute value.
    mathml = mathml.replace(">&#x0007C;", ' lspace="0" rspace="0">|')
    return f"<{tag}>{mathml}</{tag}>"


def on_page_content(content, **_):
    """Return a page's HTML `content` with each formula converted. MkDocs calls it by this name."""
    return FORMULA_PATTERN.sub(render_formula, content)
