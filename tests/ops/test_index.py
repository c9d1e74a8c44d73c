import runpy
import subprocess
import sys
from pathlib import Path

from tensorkiln import ops

SCRIPT = Path(__file__).parents[2] / "scripts" / "generate_ops_doc.py"

IMPORT_EACH_MODULE_ALONE = """
import importlib, sys
for module in sys.argv[1:]:
    for name in [name for name in sys.modules if name.startswith("tensorkiln.ops")]:
        del sys.modules[name]
    importlib.import_module(f"tensorkiln.ops.{module}")
"""


def test_the_page_and_the_index_of_ops_are_current():
    script = runpy.run_path(str(SCRIPT))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "run: python scripts/generate_ops_doc.py"
    assert ops.INDEX.read_text("utf-8") == script["render_index"](), "run: python scripts/generate_ops_doc.py"


def test_no_module_needs_another_to_be_imported_first():
    modules = {module for definition in ops.all_ops().values() for module in definition.modules}
    subprocess.run([sys.executable, "-c", IMPORT_EACH_MODULE_ALONE, *sorted(modules)], check=True, timeout=600)


def test_a_lookup_imports_only_the_modules_of_its_op():
    code = "import sys, tensorkiln.ops as ops; assert ops.lookup('Relu').lower; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True, timeout=600
    ).stdout.split()
    assert "tensorkiln.ops.nn.activations" in modules
    assert "tensorkiln.ops.linalg" not in modules
