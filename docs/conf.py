"""Sphinx's settings. `make docs` builds the manual, and needs no network."""

import sys
from pathlib import Path

import fieldcast
from fieldcast.api import plot

sys.path.insert(0, str(Path(__file__).parent))
sys.modules["fieldcast.plot"] = plot  # so that autodoc lists them under their public name

project = html_title = "fieldcast"
release = fieldcast.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "command_reference", "option_reference"]
exclude_patterns = ["_build"]
nitpicky = True
# The types of other libraries could be resolved only over the network. api.md describes fieldcast's type aliases.
nitpick_ignore_regex = [
    ("py:class", r"(collections|datetime|matplotlib|numpy|os|pandas|pd|xarray)\..*|date|timedelta|Figure"),
    ("py:class", r"fieldcast\.\w+\..*|LocationSource"),
]

myst_heading_anchors = 3
smartquotes = False  # it would turn the -- of an option into a dash
default_role = "code"  # docstrings put names between single backticks

autodoc_member_order = "bysource"
autodoc_typehints = "signature"
maximum_signature_line_length = 100  # a longer signature has one parameter per line
autodoc_preserve_defaults = True
napoleon_google_docstring = False
napoleon_use_ivar = python_use_unqualified_type_names = True
napoleon_use_param = napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["manual.css"]
