import pytest

from tests.support.known import known_answers


@pytest.fixture(scope="session")
def known(tiny):
    """Seeded requests to the tiny LLaVA, with their answers."""
    return known_answers(tiny("llava"), count=16, tokens=120)
