import pytest


@pytest.fixture(autouse=True)
def same_choice_on_every_host(fixed_prices):
    pass
