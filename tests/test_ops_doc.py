import runpy
from pathlib import Path


def test_the_page_of_ops_is_current():
    script = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "generate_ops_doc.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "run: python scripts/generate_ops_doc.py"
