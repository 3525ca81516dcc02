import ast
from collections import Counter

from tests.user import CHECKOUT


def test_no_public_class_name_is_defined_twice():
    modules = (ast.parse(file.read_text()) for file in (CHECKOUT / "src").rglob("*.py"))
    names = Counter(n.name for one in modules for n in one.body if isinstance(n, ast.ClassDef))
    assert names["Pin"] == 1
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
