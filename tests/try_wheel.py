"""Build the wheel, install it in a new environment, and run the README's first example there.

The example runs in a folder whose own modules are named like our top-level folders.
"""

import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).parent.parent


def main():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        build = [sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        venv.create(folder / "env", with_pip=True)
        python = folder / "env" / "bin" / "python"
        (wheel,) = (folder / "dist").glob("*.whl")
        subprocess.run([python, "-m", "pip", "install", "--quiet", wheel], check=True)
        for name in ("gradients", "tracing", "backends"):
            (folder / f"{name}.py").write_text("raise ImportError('the user\\'s own module')\n")
        (folder / "example.py").write_text(example)
        subprocess.run([python, "example.py"], cwd=folder, check=True)
    print(f"{wheel.name} installs and runs the README's example")


if __name__ == "__main__":
    main()
