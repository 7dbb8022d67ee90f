"""The manual's site. Its source is the checkout's root, so a relative link holds there and in the site alike."""

project = "Vestige"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "docs/index"
include_patterns = ["docs/**", "notebooks/*.ipynb", "CHANGELOG.md"]
exclude_patterns = [".*", "build", "runs"]

html_theme = "furo"
html_title = "Vestige"
html_extra_path = ["_site"]
html_copy_source = False
html_show_copyright = False
smartquotes = False

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 3
nb_execution_mode = "off"

default_role = "literal"
autoclass_content = "both"
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
