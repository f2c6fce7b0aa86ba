"""The code that a handler's workers run, as they report it, so that a replacement can run the same."""

import uuid
from collections import Counter
from collections.abc import Iterable

from streamproc._protocol import link
from streamproc._router.record import CodeVersion

Modules = dict[str, link.Module]


class Deployment:
    """One version of a handler's code, with every module that any of its workers has imported."""

    def __init__(self, version: CodeVersion, digests: link.CodeDigests, modules: Modules) -> None:
        self.version, self.digests, self.modules = version, digests, dict(modules)

    def changed(self, modules: Modules) -> list[str]:
        """The names of those that differ. Workers import different modules, so only shared ones count."""
        return [name for name, new in modules.items() if self.modules.get(name, new).digest != new.digest]

    def add(self, modules: Modules) -> None:
        self.modules = modules | self.modules


class Deployments:
    """Gives the workers of one handler the same version exactly if they run the same code."""

    def __init__(self) -> None:
        #: The newest deployment, which a worker that `scale` adds is to run.
        self.latest: Deployment | None = None
        self._run = uuid.uuid4().hex[:8]
        self._revisions: Counter[str] = Counter()

    def identify(
        self, digests: link.CodeDigests, modules: Modules, in_use: Iterable[Deployment | None]
    ) -> Deployment:
        for known in filter(None, (*in_use, self.latest)):
            if known.digests.imported == digests.imported and not known.changed(modules):
                known.add(modules)
                return known
        version = CodeVersion(digests.whole, self._run, self._revisions[digests.whole])
        self._revisions[digests.whole] += 1
        return Deployment(version, digests, modules)
