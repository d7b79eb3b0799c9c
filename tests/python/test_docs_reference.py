"""The API references list all that is public and nothing else, and no page names what is gone."""

import importlib
import inspect
import re

import pytest

from test_docs import BLOCK, PAGES, ROOT

PROSE = [*PAGES, ROOT / "CHANGELOG.md"]
HEADERS = sorted((ROOT / "include" / "instride").glob("*.hpp"))
KEYWORDS = re.compile(
    "bool|char|class|const|constexpr|default|double|enum|false|float|friend|int|nodiscard|nullptr"
    "|operator|public|return|static|std|struct|using|void"
)


def rows(page, heading):
    """The table rows under a heading that start with code, by that code."""
    section = (ROOT / "docs" / page).read_text().split(f"\n## `{heading}`\n")[1].split("\n## ")[0]
    return {row[1]: row[0] for row in re.finditer(r"^\| `([^`]+)`.*", section, re.M)}


def spelt(name, value):
    """The name, and for a function or a class its parameters and their defaults."""
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or not callable(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + str(inspect.Signature(bare)).replace("'", '"')


@pytest.mark.parametrize("module", ["", ".compat", ".distributed"])
def test_python_reference(module):
    package, public = importlib.import_module(f"instride{module}"), set()
    for name in package.__all__:
        value = getattr(package, name)
        public.add(spelt(name, value))
        if inspect.isclass(value):
            members = inspect.get_annotations(value).keys() | vars(value).keys()
            for member in (m for m in members if not m.startswith("_")):
                public.add(spelt(f"{name}.{member}", getattr(value, member, None)))
    assert set(rows("python-api.md", package.__name__)) == public


def declarations(header):
    """Each name in the namespace, with its members', enumerators' and parameters' names."""
    code = re.sub(r"//.*", "", header.read_text()).split("namespace instride {")[1]
    code = re.sub(r" private:.*?^};", "", code, flags=re.M | re.S)
    found = {}
    for text in re.split(r"\n(?=\w)", code):
        if not text.strip() or text.startswith("template"):
            continue
        kind = re.match(r"(?:enum class|class|struct|using) (?:\[\[\w+\]\] )?(\w+)", text)
        name = (kind or re.search(r"(\w+)\(", text))[1]
        words = re.findall(r"(?<![\w:.])[a-z]\w*(?<!_)\b", text)
        words += re.findall(r"(?:class|struct) (\w+)", text)
        found.setdefault(name, set()).update(w for w in words if not KEYWORDS.fullmatch(w))
    return found


@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_cpp_reference(header):
    listed, public = rows("cpp-api.md", f"<instride/{header.name}>"), declarations(header)
    assert listed.keys() == public.keys()
    for name, words in public.items():
        code = " ".join(re.findall(r"`([^`]+)`", listed[name]))
        assert not words - set(re.findall(r"\w+", code)), name


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PROSE, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", BLOCK.sub("", page.read_text()))
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


@pytest.fixture(scope="module")
def tree():
    """Every path of the sources, a line each. A folder's ends with a slash."""
    tops = [ROOT / top for top in ("cmake", "examples", "include", "python", "src", "tests")]
    paths = [path for top in tops for path in (top, *top.rglob("*"))]
    return "".join(f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}\n" for path in paths)


@pytest.mark.parametrize("page", PROSE, ids=lambda page: page.name)
def test_named_sources_exist(page, tree):
    """A page may name a file or a folder by the end of its path."""
    named = re.findall(r"`([\w./]+(?:/|\.(?:[ch]pp|cuh?|py|cmake)))`", page.read_text())
    assert not [name for name in named if name != "dist/" and f"/{name}\n" not in tree]
