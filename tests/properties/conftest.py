from tests.simulation.conftest import no_tracebacks  # noqa: F401
