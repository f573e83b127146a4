"""Sphinx's settings. `api.md` has the command that builds the site.

The pages are plain Markdown, so that they read well in the repository too. What only Sphinx
understands, the table of contents and the generated reference, is added here as a page is read.
"""

import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
import typing
from pathlib import Path

from sphinx import addnodes
from sphinx.pycode import ModuleAnalyzer
from sphinx.util import logging
from sphinx.util.typing import stringify_annotation

import hercules_trio
import hercules_trio.events

project = html_title = "hercules-trio"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = html_copy_source = False
highlight_language = "none"
# It would turn the two hyphens of a flag into a dash.
smartquotes = False
myst_heading_anchors = 4

# A name in backticks in a docstring becomes a link if the reference has it, and code if not.
default_role = "py:obj"
autodoc_member_order = "bysource"
# Without types, which the signature has already.
napoleon_custom_sections = [("Attributes", "params_style")]
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

DOCS = Path(__file__).parent
# Members that only the runtime uses.
INTERNAL = {
    "CancelScope": "link for_each_request",
    "Fleet": "attach",
    "MCPServer": "attach command_and_folder",
    "ModelError": "is_queued",
    "Store": "attach",
    "Tracing": "is_inline",
    "Workspace": "attach",
}
# Users never call these classes, so their arguments are no part of the API.
NOT_CONSTRUCTED = ("AgentStore", "EventStream", "LoopContext", "Model")
ALIASES = {
    "~hercules_trio.events.Listener": hercules_trio.events.Listener,
    "~hercules_trio.Policy": hercules_trio.Policy,
    "~hercules_trio.Message": hercules_trio.Message,
    "~hercules_trio.StopReason": hercules_trio.StopReason,
}
BUILT_IN_BASES = "object, BaseException, Exception, ValueError, Struct"


def public_modules():
    names = [found.name for found in pkgutil.iter_modules(hercules_trio.__path__)]
    modules = [importlib.import_module(f"hercules_trio.{n}") for n in names if n[0] != "_"]
    return [module for module in (hercules_trio, *modules) if hasattr(module, "__all__")]


def contents(index):
    """The sidebar: for each section of the index, the pages that begin its rows or items."""
    for section in index.split("\n## ")[1:]:
        if pages := re.findall(r"^[|-] \[[^]]+\]\(([^)#]+)\.md\)", section, re.M):
            caption = section.partition("\n")[0]
            yield "\n".join(["```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```"])


def docstring_of_alias(name):
    """An alias has no `__doc__` of its own, so this reads the string under its assignment."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("hercules_trio") and name in vars(module):
            found = ModuleAnalyzer.for_module(module_name).find_attr_docs()
            if lines := found.get(("", name)):
                return "\n".join(lines)
    return ""


def entry(module, name):
    """The reStructuredText that documents one public name."""
    value = getattr(module, name)
    if (module.__name__, name) == ("hercules_trio.sync", "CancelScope"):
        head, body = f".. py:class:: {name}\n", "The same class as `hercules_trio.aio.CancelScope`."
    elif isinstance(value, hercules_trio.Tool):
        arguments = ", ".join(f"`{argument}`" for argument in value.parameters["properties"])
        head = f".. py:data:: {name}\n   :type: Tool\n"
        body = f"The model gives it {arguments}, and reads: {value.description}"
    elif typing.get_origin(value) is not None:
        head = f".. py:type:: {name}\n   :canonical: {stringify_annotation(value, 'smart')}\n"
        body = docstring_of_alias(name)
    elif inspect.isclass(value):
        # A struct's fields are in its signature and its docstring already.
        hidden = [*getattr(value, "__struct_fields__", ()), INTERNAL.get(name, "__init__")]
        kind = "autoexception" if issubclass(value, Exception) else "autoclass"
        head = f".. {kind}:: {name}\n   :members:\n   :undoc-members:\n"
        head += f"   :inherited-members: {BUILT_IN_BASES}\n"
        head += f"   :exclude-members: {', '.join(hidden)}\n"
        body = ""
    else:
        head, body = f".. autofunction:: {name}\n", ""
    return f"{head}\n{textwrap.indent(body, '   ')}\n"


def with_reference(section):
    """A section of `api.md`, followed by the names of the module in its heading."""
    module = importlib.import_module(section.split("`")[1])
    entries = [entry(module, name) for name in module.__all__]
    directives = "\n".join([f".. py:module:: {module.__name__}\n", *entries])
    return f"{section}\n```{{eval-rst}}\n{directives}```\n"


def add_generated_parts(app, page, source):
    if page == "index":
        source[0] = "\n\n".join([source[0], *contents(source[0])])
    elif page == "api":
        introduction, *sections = source[0].split("\n## ")
        source[0] = "\n## ".join([introduction, *map(with_reference, sections)])


def tidy_signature(app, kind, name, value, options, signature, returns):
    if kind == "class" and value.__name__ in NOT_CONSTRUCTED:
        return "", None
    if not signature:
        return None
    # Python has replaced each alias with what it stands for, which is far longer.
    for short, alias in ALIASES.items():
        signature = signature.replace(stringify_annotation(alias, "smart"), short)
    # Sphinx cannot parse msgspec's mark for a default that is made anew, and garbles `...`.
    return signature.replace("<factory>", "...").replace("[[...], ", "[..., "), returns


def unlink_folders(app, doctree):
    """A linked file of the repository is copied into the site. A folder cannot be."""
    folder = (DOCS / app.env.docname).parent
    for link in list(doctree.findall(addnodes.pending_xref)):
        if link["reftype"] == "myst" and (folder / link["reftarget"]).is_dir():
            link.replace_self(link.children)


def check_the_reference(app, env):
    documented = env.domains["py"].objects
    for module in public_modules():
        for name in module.__all__:
            if f"{module.__name__}.{name}" not in documented:
                logging.getLogger(__name__).warning(f"api.md lacks {module.__name__}.{name}")


def setup(app):
    app.connect("source-read", add_generated_parts)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("doctree-read", unlink_folders)
    app.connect("env-check-consistency", check_the_reference)
