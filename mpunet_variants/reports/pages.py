"""Fill in a page's template. Users' text is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mpunet_variants import __version__


def render(template: str, **values: Any) -> bytes:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(version=__version__, **values).encode(errors="backslashreplace")
