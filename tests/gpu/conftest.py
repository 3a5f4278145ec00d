from stand_in import card  # noqa: F401 (a fixture)
