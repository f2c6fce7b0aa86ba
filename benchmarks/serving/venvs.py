"""A venv under .peers/ for each peer and measuring tool, made on first use."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def python(name: str, requirements: list[str] | None) -> Path:
    """The interpreter that has these requirements. None means the project's own.

    Behind its own packages a venv sees the project's, so every server runs the same build of torch.
    """
    if requirements is None:
        return Path(sys.executable)
    folder = ROOT / ".peers" / name
    interpreter = folder / "bin" / "python"
    stamp = folder / "requirements.txt"
    wanted = "".join(f"{line}\n" for line in requirements)
    link = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)})) / "project.pth"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"setting up {folder.relative_to(ROOT)}", file=sys.stderr)
        venv.create(folder, with_pip=bool(requirements), symlinks=True)
        # With the link in place, pip would settle for the project's packages.
        link.unlink(missing_ok=True)
        if requirements and subprocess.call([interpreter, "-m", "pip", "install", "--quiet", *requirements]):
            sys.exit(f"could not install {' '.join(requirements)}")
        stamp.write_text(wanted)
    link.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    return interpreter
